# SPDX-License-Identifier: Apache-2.0
"""Reads the JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one where there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise HostlerError(Reason.MODEL_ACCESS_DENIED, f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        message = f"{path} is not valid JSON ({error}). Download the model again."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message) from None
    if not isinstance(document, dict):
        raise HostlerError(Reason.UNSUPPORTED_MODEL, f"{path} must hold a JSON object.")
    return document
