# SPDX-License-Identifier: Apache-2.0
"""Block-sparse GQA on Volta's tensor cores. The kernel is `block_sparse_quadpair.cu`."""

from torch import Tensor

from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.attention.quadpair.plan import Line, attention_program, choose_tile, count_splits
from hostler_kernels.ops.attention.splits import Splits
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, aligned_contiguous
from hostler_kernels.runtime.rounding import ceil_div


def block_sparse_attention(
    problem: BlockSparseProblem,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    num_decoding: int,
) -> Tensor:
    device = problem.device
    group = problem.heads // problem.kv_heads
    tile = choose_tile(device, Line.of_gqa(problem.head_dim), group)
    token_tiles = ceil_div(group, tile.rows)
    max_keys = (1 + problem.top_k) * problem.ratio
    num_splits = count_splits(device, len(queries), token_tiles * problem.kv_heads, max_keys)
    splits = Splits.into(queries.new_empty(queries.shape), num_splits)
    program = attention_program(
        "block_sparse/block_sparse_quadpair.cu",
        tile,
        scale=problem.head_dim**-0.5,
        sinks=0,
        out_dtype=splits.partials.dtype,
        Format=FORMAT_TYPES[problem.format.name if problem.format else "plain"],
        KV_HEADS=problem.kv_heads,
        GROUP=group,
        PAGE_SIZE=problem.block_size,
        RATIO=problem.ratio,
        TOP_K=problem.top_k,
    )
    launch_program(
        program,
        (len(queries) * token_tiles, problem.kv_heads, num_splits),
        device,
        aligned_contiguous(queries),
        cache[0],
        groups,
        slots,
        lengths,
        splits.partials,
        splits.lse,
        cache.stride(0) * cache.itemsize,
    )
    return splits.merge(device)
