# SPDX-License-Identifier: Apache-2.0
"""Lengths of time as Kubernetes writes them: `90s`, `1h30m`."""

import re
from typing import Annotated

from pydantic import Field

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_PART = r"([0-9]+)(ms|s|m|h)"

Duration = Annotated[str, Field(pattern=rf"^({_PART})+$", max_length=32)]
PositiveDuration = Annotated[
    str, Field(pattern=r"^([1-9][0-9]*(ms|s|m|h))([0-9]+(ms|s|m|h))*$", max_length=32)
]


def seconds(duration: str) -> float:
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(_PART, duration))
