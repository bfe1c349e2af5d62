# SPDX-License-Identifier: Apache-2.0
"""Cuts a token's chosen keys into spans that fill the device, and merges their results."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.attention.online_softmax import NO_SCORE
from hostler_kernels.device import Device
from hostler_kernels.jit import await_inputs, ceil_div, kernel, launch, next_power_of_two

_SHORTEST = 64


def choose_span(device: Device, rows: int, blocks_per_row: int, keys: int) -> int:
    spans = min(32, max(1, 2 * device.processors // (next_power_of_two(rows) * blocks_per_row)))
    return ceil_div(ceil_div(keys, spans), _SHORTEST) * _SHORTEST


@kernel()
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    SPANS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, spans = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPANS)
    dims = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    await_inputs(OVERLAP)
    logs = tl.load(log_totals + head * SPANS + spans, spans < SPANS, NO_SCORE)
    live = (spans < SPANS)[:, None] & (dims < DIM)[None, :]
    parts = tl.load(partials + (head * SPANS + spans)[:, None] * DIM + dims[None, :], live, 0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dims < DIM)


def merge_spans(device: Device, partials: Tensor, log_totals: Tensor, out: Tensor) -> Tensor:
    """`partials` is [tokens, heads, spans, size]. An empty span holds zeros."""
    tokens, heads, spans, size = partials.shape
    sizes = {"SPANS": spans, "DIM": size, "BLOCK_SPANS": next_power_of_two(spans), "BLOCK_DIM": 128}
    launch(_merge, (tokens * heads, ceil_div(size, 128)), device, partials, log_totals, out, **sizes)
    return out
