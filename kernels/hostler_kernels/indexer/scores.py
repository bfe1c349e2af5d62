# SPDX-License-Identifier: Apache-2.0
"""Each token's heads meet its keys in tiles, which its blocks take in turn. Bound by memory."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.kv_codes import read_entries
from hostler_kernels.indexer import ScoringProblem
from hostler_kernels.jit import await_inputs, kernel, launch, next_power_of_two


@kernel("out_stride", "table_stride")
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    visible: tl.tensor,
    page_stride: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    await_inputs(OVERLAP)
    length, pages = tl.load(visible + token), page_table + tl.load(rows + token).to(tl.int64) * table_stride
    query = tl.load(
        queries + (token * HEADS + heads)[:, None] * DIM + dims, (heads < HEADS)[:, None] & (dims < DIM), 0
    )
    weight = tl.load(weights + token * HEADS + heads, heads < HEADS, 0).to(tl.float32)
    for first in range(tl.program_id(1) * BLOCK_KEYS, length, tl.num_programs(1) * BLOCK_KEYS):
        at = first + tl.arange(0, BLOCK_KEYS)
        slabs = cache + tl.load(pages + at // PAGE, at < length, 0).to(tl.int64) * page_stride
        keys = read_entries(slabs, at % PAGE, at < length, FORMAT, DIM, PAGE, BLOCK_DIM).to(query.dtype)
        products = tl.maximum(tl.dot(keys, tl.trans(query), input_precision="ieee"), 0)
        tl.store(out + token * out_stride + at, tl.sum(products * weight[None, :], 1), at < length)


def score(
    problem: ScoringProblem, queries: Tensor, weights: Tensor, out: Tensor, cache: Tensor, *table: Tensor
) -> None:
    tokens = len(queries)
    blocks = 2 if problem.device.interpreted else max(1, 4 * problem.device.processors // tokens)
    launch(
        _score,
        (tokens, blocks),
        problem.device,
        *(queries, weights, out, cache, *table, cache.stride(0), out.stride(0), table[0].stride(0)),
        HEADS=problem.heads,
        DIM=problem.head_dim,
        PAGE=problem.entries,
        FORMAT=problem.format and problem.format.name,
        BLOCK_HEADS=max(16, next_power_of_two(problem.heads)),
        BLOCK_DIM=max(16, next_power_of_two(problem.head_dim)),
        BLOCK_KEYS=64,
    )
