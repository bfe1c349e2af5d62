# SPDX-License-Identifier: Apache-2.0
"""Finds the family of a `config.json`, and turns whatever it refuses into one plain error."""

import importlib
import pkgutil
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from hostler_api.errors import HostlerError
from hostler_api.models import families
from hostler_api.models.bounds import MAX_EXPERT_SLICES
from hostler_api.models.config import unsupported_config
from hostler_api.models.quantization_config import read_recipe
from hostler_api.models.spec import ModelSpec
from hostler_api.reasons import Reason

FAMILIES: dict[str, Callable[[Mapping[str, Any]], ModelSpec]] = {
    model_type: family
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    for model_type, family in importlib.import_module(module.name).FAMILIES.items()
}


def describe(config: Mapping[str, Any]) -> ModelSpec:
    """Reads a parsed `config.json`. Raises `HostlerError`, which says why the engine cannot run the model."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        message = (
            f"The architecture {model_type!r:.100} is not supported. "
            f"runtime: VLLM can carry it, if vLLM knows it. The engine's own are: {', '.join(FAMILIES)}."
        )
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
    recipe = read_recipe(config)
    quantization = recipe.main
    _check_generates_text(config.get("architectures"))
    if (weights := config.get("transformers_weights")) not in (None, "model.safetensors"):
        raise unsupported_config(f"transformers_weights is {weights!r:.100}, which the engine does not read")
    try:
        model = FAMILIES[model_type](dict(config))
    except ValidationError as error:
        raise unsupported_config(_first_fault(error)) from None
    except (ArithmeticError, ValueError):
        raise unsupported_config("its rope settings or its scales are out of range") from None
    slices = quantization.slices.count if quantization and quantization.slices else 1
    if model.moe and model.num_layers * model.moe.num_experts * slices > MAX_EXPERT_SLICES:
        raise unsupported_config(f"layers x experts x rank slices is over {MAX_EXPERT_SLICES:,}")
    return replace(model, quantization=quantization, recipe=recipe.renamed(model.canonical_name))


def _first_fault(error: ValidationError) -> str:
    """Names the key and its value. For a rule over a whole object, gives the values that the rule names."""
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    rule, given = fault["msg"].removeprefix("Value error, "), fault["input"]
    if isinstance(given, dict):
        named = dict.fromkeys(re.findall(r"\b\w+_\w+\b(?! is )", rule))
        values = [f"{name} is {_brief(given[name])}" for name in named if name in given]
    else:
        values = [f"it is {_brief(given)}"]
    return "; ".join([f"{key}: {rule}" if key else rule, *values])


def _brief(value: object) -> str:
    text = reprlib.repr(value)
    return f"{text}, of length {len(value)}" if isinstance(value, list) and "..." in text else text


def _check_generates_text(architectures: object) -> None:
    if not isinstance(architectures, list) or not architectures:
        return
    name = architectures[0]
    if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
        message = f"The architecture {name!r:.100} does not generate text. Use a causal language model."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
