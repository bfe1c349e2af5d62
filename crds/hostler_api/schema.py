# SPDX-License-Identifier: Apache-2.0
"""The base of every document that crosses a process boundary as JSON or YAML."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Schema(BaseModel):
    """Keys are camelCase, unknown keys are refused, and a field's docstring is its description."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )
