# SPDX-License-Identifier: Apache-2.0
"""Reads the engine's config file."""

from pathlib import Path

from pydantic import ValidationError

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason


def load_config(path: Path) -> EngineConfig:
    try:
        config = EngineConfig.model_validate_json(path.read_bytes())
    except OSError as error:
        raise HostlerError(
            Reason.INVALID_CONFIG, f"Cannot read the config {path}: {error.strerror}."
        ) from None
    except ValidationError as error:
        raise HostlerError(Reason.INVALID_CONFIG, f"The config {path} is invalid. {_faults(error)}") from None
    if not config.model.names:
        raise HostlerError(Reason.INVALID_CONFIG, f"The config {path} needs at least one of model.names.")
    return config


def _faults(error: ValidationError) -> str:
    sentences = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            sentences.append(f"Unknown key {key}: check its spelling, or use a newer engine image.")
        else:
            sentences.append(f"{key}: {fault['msg']}." if key else f"{fault['msg']}.")
    return " ".join(sentences)
