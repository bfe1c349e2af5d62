# SPDX-License-Identifier: Apache-2.0
"""Rules that tie fields together, each stated twice: in Python for the CLI and in CEL for the API server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import GetJsonSchemaHandler, model_validator
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError

from hostler_api.schema import Schema


@dataclass(frozen=True)
class Rule:
    field: str
    """The field to blame, as a dotted path from the object that has the rule."""
    message: str
    cel: str
    holds: Callable[[Any], bool]


class RuledSchema(Schema):
    """A schema whose `rules` are checked after its fields."""

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise PydanticCustomError("rule", "{message}", {"field": rule.field, "message": rule.message})
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core)
        handler.resolve_ref_schema(schema)["x-kubernetes-validations"] = [
            {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in cls.rules
        ]
        return schema
