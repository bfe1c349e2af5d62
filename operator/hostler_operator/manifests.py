# SPDX-License-Identifier: Apache-2.0
"""Reading users' YAML as strictly as the API server does, with errors that name the field."""

import difflib
import json
import sys
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hostler_api.crd import JsonSchema, structural_schema
from hostler_api.defaults import Defaults
from hostler_api.deployment import KIND, InferenceDeployment
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

Model = TypeVar("Model", bound=BaseModel)
_READABLE_PATTERN = 70
_METADATA_KEYS = {
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *("uid", "generation", "resourceVersion", "selfLink", "managedFields", "creationTimestamp"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
}


def read_deployments(path: Path) -> list[InferenceDeployment]:
    """The InferenceDeployments in a file, or in standard input for `-`. Other kinds are passed over."""
    documents = [item for item in _read_yaml(path) if isinstance(item, dict) and item.get("kind") == KIND]
    if not documents:
        raise HostlerError(Reason.INVALID_CONFIG, f"{path} holds no document with `kind: {KIND}`.")
    deployments = [parse(InferenceDeployment, document, str(path)) for document in documents]
    # The model lets unknown metadata pass, since a later API server may add to what the operator reads.
    if unknown := {str(key) for document in documents for key in document["metadata"]} - _METADATA_KEYS:
        raise HostlerError(
            Reason.INVALID_CONFIG, f"{path} is invalid:\n  metadata.{min(unknown)}: unknown field"
        )
    return deployments


def read_defaults(path: Path | None) -> Defaults:
    documents = _read_yaml(path) if path else []
    return parse(Defaults, documents[0] if documents else {}, str(path))


def parse(model: type[Model], document: object, origin: str) -> Model:
    try:
        text = json.dumps(_without_nulls(document), default=str)
        return model.model_validate_json(text, strict=True, by_alias=True, by_name=False)
    except RecursionError:
        raise HostlerError(Reason.INVALID_CONFIG, f"{origin} is invalid: it contains itself.") from None
    except ValidationError as error:
        schema = structural_schema(model)
        faults = "".join(f"\n  {_explain(fault, schema)}" for fault in error.errors())
        raise HostlerError(Reason.INVALID_CONFIG, f"{origin} is invalid:{faults}") from None


class _LoaderWithUniqueKeys(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> list[object]:
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        return [item for item in yaml.load_all(content, _LoaderWithUniqueKeys) if item is not None]
    except OSError as error:
        raise HostlerError(Reason.INVALID_CONFIG, f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise HostlerError(Reason.INVALID_CONFIG, f"{path} is not valid YAML: {error}") from None


def _without_nulls(value: object) -> object:
    """To the API server, a null field is one that was not set."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _explain(fault: ErrorDetails, schema: JsonSchema) -> str:
    path, parent = "", schema
    for step in fault["loc"]:
        path += f"[{step}]" if isinstance(step, int) else f".{step}"
        parent, schema = schema, schema.get("items") or schema.get("properties", {}).get(step, {})
    message = fault["msg"].removeprefix("Value error, ")
    match fault["type"]:
        case "rule":
            path += f".{fault['ctx']['field']}"
        case "extra_forbidden":
            near = difflib.get_close_matches(str(fault["loc"][-1]), parent.get("properties", {}), n=1)
            message = f"unknown field; did you mean {near[0]}?" if near else "unknown field"
        case "string_pattern_mismatch":
            pattern = fault["ctx"]["pattern"]
            form = f" It must match {pattern}" if len(pattern) < _READABLE_PATTERN else ""
            message = f"{fault['input']!r} is not valid. {schema.get('description', '')}{form}"
    return f"{path.removeprefix('.') or 'the document'}: {message}"
