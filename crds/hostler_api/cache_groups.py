# SPDX-License-Identifier: Apache-2.0
"""Divides a model's layers into cache groups, so that a sliding window's old blocks can be freed.

A block holds its tokens' keys and values for the layers of one group. All layers of a group have the same
window, or none, and share a block table. Blocks of every group have one size and come from one pool, so
groups hold about equally many bytes, and the last group of a window may be padded. With five windowed layers
to each full one of the same size, for example, there are five groups of windows and one of full attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hostler_api.models.region import Region
from hostler_kernels.runtime.rounding import ceil_div

# Padding costs memory even for a short sequence. Smaller groups need less, but each costs a block table.
_MAX_PADDING_SHARE = 1 / 6


class GroupLayout(NamedTuple):
    """What a block of one cache group holds."""

    window: int | None
    regions_by_stage: list[list[Region]]


def divide_into_groups(regions_by_stage: Sequence[list[Region]], max_length: int) -> list[GroupLayout]:
    """Returns the groups, with those of full attention first. All pipeline stages have the same ones.

    A model stays one group of full attention if no sequence outgrows its windows, or if its stages hold such
    different kinds of layers that groups would be mostly padding.
    """

    def window_of(region: Region) -> int | None:
        return region.window if region.window and region.window < max_length else None

    undivided = [GroupLayout(None, list(regions_by_stage))]
    regions = [region for of_stage in regions_by_stage for region in of_stage]
    windows = sorted({window_of(region) for region in regions}, key=lambda window: window or 0)
    if not any(windows):
        return undivided

    by_window = {
        window: [[each for each in of_stage if window_of(each) == window] for of_stage in regions_by_stage]
        for window in windows
    }
    shapes = {(window_of(region), region.shape, region.itemsize) for region in regions}
    # Only GQA reads another block table than the first, and other mixers' regions have other axes.
    is_all_gqa = len(shapes) == len(windows) and len({len(region.shape) for region in regions}) == 1
    # Groups are sized in units of the largest region.
    largest = max(region.bytes(1) for region in regions)
    per_unit = {window_of(each): round(largest / each.bytes(1)) if is_all_gqa else 1 for each in regions}
    units_by_stage = {
        window: [ceil_div(len(of_stage), per_unit[window]) for of_stage in by_stage]
        for window, by_stage in by_window.items()
    }
    counts = {window: max(units) for window, units in units_by_stage.items()}
    size = _choose_group_size(
        counts,
        undivided_size=max(map(sum, zip(*units_by_stage.values(), strict=True))),
        may_split_full=is_all_gqa,
    )
    if size is None:
        return undivided
    groups = []
    for window, by_stage in by_window.items():
        length = size * per_unit[window]
        for first in range(0, max(map(len, by_stage)), length):
            groups.append(GroupLayout(window, [of_stage[first : first + length] for of_stage in by_stage]))
    return groups


def _choose_group_size(
    counts: dict[int | None, int], *, undivided_size: int, may_split_full: bool
) -> int | None:
    """Returns the most units for a group that pad little, given how many there are of each window."""
    num_full = counts.get(None, 0)
    for size in range(max(counts.values()), 0, -1):
        # Full attention is never padded, since its blocks grow with the sequence.
        if num_full % size or (num_full > size and not may_split_full):
            continue
        padded_size = sum(count + -count % size for count in counts.values())
        if padded_size <= (1 + _MAX_PADDING_SHARE) * undivided_size:
            return size
    return None
