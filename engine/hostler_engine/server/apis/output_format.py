# SPDX-License-Identifier: Apache-2.0
"""From `response_format` and `structured_outputs` to a grammar."""

from typing import Any

from hostler_engine.server.apis.options import Options
from hostler_engine.server.errors import invalid
from hostler_engine.server.grammars import GrammarBuilder
from hostler_engine.server.json_bounds import check_size
from hostler_engine.server.parsing.arguments import strict_json


def asks_for_format(options: Options) -> bool:
    plain = options.response_format is None or options.response_format.type == "text"
    return not plain or options.structured_outputs is not None


def allow_format(options: Options, builder: GrammarBuilder) -> None:
    """Adds the request's `response_format` or `structured_outputs`, if it has one."""
    wanted, outputs = options.response_format, options.structured_outputs
    if wanted is not None and wanted.type != "text":
        if outputs is not None:
            raise invalid("structured_outputs", "Give response_format or structured_outputs, not both.")
        schema = wanted.json_schema.schema if wanted.json_schema else None
        builder.allow_json({"type": "object"} if wanted.type == "json_object" else schema, "response_format")
    elif outputs is not None:
        given = [outputs.json, outputs.json_object or None, outputs.regex, outputs.choice]
        if sum(value is not None for value in given) != 1:
            raise invalid(
                "structured_outputs", "structured_outputs takes one of json, json_object, regex, choice."
            )
        if outputs.regex is not None:
            builder.allow_regex(outputs.regex, "structured_outputs.regex")
        elif outputs.choice is not None:
            builder.allow_one_of(outputs.choice, "structured_outputs.choice")
        else:
            builder.allow_json(_schema(outputs.json), "structured_outputs.json")


def _schema(given: dict[str, Any] | str | None) -> Any:
    if not isinstance(given, str):
        return {"type": "object"} if given is None else given
    check_size([given.encode()], "structured_outputs.json")
    try:
        return strict_json(given)
    except ValueError as error:
        raise invalid("structured_outputs.json", f"structured_outputs.json is not JSON: {error}.") from None
