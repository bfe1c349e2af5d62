# SPDX-License-Identifier: Apache-2.0
"""How the engine starts its other Python processes."""

import os
import sys

from hostler_api.api_keys import KEY_VARIABLE, TOKEN_VARIABLE

FINGERPRINT_VARIABLE = "HOSTLER_FINGERPRINT_SECRET"
_SECRET_VARIABLES = (
    KEY_VARIABLE,
    TOKEN_VARIABLE,
    FINGERPRINT_VARIABLE,
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
)


def module_command(module: str) -> list[str]:
    """Returns the command that runs a module. `-P` keeps the working folder off the import path."""
    return [sys.executable, "-P", "-m", module]


def environment_without_key() -> dict[str, str]:
    """Returns the environment for a process that acts on a model's files, which must not see the API key."""
    return {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}
