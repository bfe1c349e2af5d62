# SPDX-License-Identifier: Apache-2.0
"""Chooses which matrices get one bit more, to meet a fractional target.

With no calibration data, every matrix is taken to matter alike. A bit then does the most for its size in the
smallest. Among equals, such as a layer's experts, it goes to those with the largest weights.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Unit(NamedTuple):
    """What shares a K: a dense matrix, or an expert's three."""

    name: str
    group: str  # groups take turns, so that every layer gets the same tiers, and so the same kernels
    size: int
    energy: float


def choose_bits(units: Sequence[Unit], target: float) -> dict[str, int]:
    """Their mean, by size, is at most `target`."""
    low, turns, taken = math.floor(target), {}, Counter[str]()
    for unit in sorted(units, key=lambda unit: -unit.energy):
        turns[unit.name] = taken[unit.group]
        taken[unit.group] += 1
    left = round((target - low) * sum(unit.size for unit in units))
    bits = {}
    for unit in sorted(units, key=lambda unit: (unit.size, turns[unit.name], -unit.energy)):
        raised = unit.size <= left
        bits[unit.name] = low + raised
        left -= unit.size * raised
    return bits
