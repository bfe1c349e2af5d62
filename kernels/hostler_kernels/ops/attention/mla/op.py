# SPDX-License-Identifier: Apache-2.0
"""The routes of dense and sparse MLA, and of their cache write."""

from typing import Any

import torch

from hostler_kernels.ops.attention.mla import reference
from hostler_kernels.ops.attention.mla.reference import (
    MMA_HEADS,
    WGMMA_HEADS,
    DenseMLAProblem,
    MLAProblem,
    MLAWriteProblem,
    PagedContext,
    SlidingWindow,
)
from hostler_kernels.ops.attention.quadpair.plan import Line, quadpair_contract
from hostler_kernels.ops.state_ring.op import random_metadata
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import (
    Implementation,
    Operator,
    Route,
    needs_gpu,
    needs_mma,
    needs_tensor_cores,
    needs_wgmma,
)

_SPREAD_TILES = 128  # of 16 heads: about one for each SM


def _triton_contract(problem: MLAProblem | DenseMLAProblem) -> str | None:
    if problem.entry.latent_dim > 512:
        return "needs a latent size of at most 512"
    return needs_tensor_cores(problem)


def _sparse_pipeline(problem: MLAProblem, tile_heads: int) -> str | None:
    if problem.entry.latent_dim != 512 or problem.entry.rope_dim not in (0, 64) or problem.window:
        return "needs a latent size of 512, a RoPE part of 64 or none, and no window"
    return f"needs a multiple of {tile_heads} heads" if problem.heads % tile_heads else None


def _warpgroup_contract(problem: MLAProblem) -> str | None:
    return _sparse_pipeline(problem, WGMMA_HEADS) or needs_wgmma(problem)


def _mma_contract(problem: MLAProblem) -> str | None:
    if problem.dtype.itemsize > 2:
        return "needs 16-bit activations"
    return _sparse_pipeline(problem, MMA_HEADS) or ("needs sm_80" if problem.device.capability < 80 else None)


def _quantized_contract(problem: MLAProblem) -> str | None:
    if not problem.entry.format:
        return "needs a quantized cache"
    if problem.heads % (2 * MMA_HEADS) == 0:
        return f"gains nothing where {2 * MMA_HEADS} heads can share an entry"
    return _mma_contract(problem)


def _mma_max_rows(problem: MLAProblem) -> int | None:
    """Its small tiles spread a few tokens over more SMs. For more, the two routes after it are faster."""
    tiles = max(1, problem.heads // MMA_HEADS)
    if not _warpgroup_contract(problem):
        # Under DCP a token has fewer entries, so a tile's start and end weigh more.
        return max(1, (_SPREAD_TILES if problem.returns_lse else _SPREAD_TILES // 2) // tiles)
    return None if _quantized_contract(problem) else max(1, _SPREAD_TILES // tiles)


def _dense_pipeline(problem: DenseMLAProblem) -> str | None:
    if problem.entry.latent_dim != 512 or problem.entry.rope_dim not in (0, 64):
        return "needs a latent size of 512, and a RoPE part of 64 or none"
    return None


def _dense_warpgroup_contract(problem: DenseMLAProblem) -> str | None:
    return _dense_pipeline(problem) or needs_wgmma(problem)


def _dense_mma_contract(problem: DenseMLAProblem) -> str | None:
    return _dense_pipeline(problem) or needs_mma(problem)


def _quadpair_contract(problem: MLAProblem | DenseMLAProblem) -> str | None:
    if problem.entry.latent_dim % 8:
        return "needs a latent size that is a multiple of 8"
    return quadpair_contract(problem, Line(problem.entry.size, problem.value_size))


def _write_example(problem: MLAWriteProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    num_blocks = tokens // problem.page_size + 2
    size = problem.entry.size
    slots = rng.permutation(num_blocks * problem.page_size)[:tokens]
    slots[2::5] = -1
    values = rng.normal(tokens, size) * rng.normal(size).exp()
    values[3::7] = 0
    return values, problem.entry.encode(rng.normal(num_blocks, problem.page_size, size)), slots


def _attention_example(problem: MLAProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Block 0 holds NaN and is never chosen."""
    entry = problem.entry
    num_blocks = 2 * problem.top_k // problem.page_size + 2
    values = rng.normal(num_blocks, problem.page_size, entry.size)
    values[0] = torch.nan
    slots = rng.integers(problem.page_size, num_blocks * problem.page_size, tokens, problem.top_k)
    counts = rng.integers(0, problem.top_k + 1, tokens, 1)
    counts[0] = problem.top_k
    counts[2::9] = 0
    counts.clamp_(min=int(problem.returns_lse))  # beside EMPTY_LSE, no error in another LSE would show
    slots.masked_fill_(torch.arange(problem.top_k, device=slots.device) >= counts, -1)
    # Scores spread over a few units, so that a key read from the wrong slot shows.
    queries = rng.normal(tokens, problem.heads, entry.size, scale=2 / (problem.scale * entry.size**0.5))
    chosen = (entry.encode(values), slots) if problem.top_k else (None, None)
    if not problem.window:
        return queries, *chosen
    metadata, plan = random_metadata(tokens, 3 * problem.window, rng)
    window = SlidingWindow(
        new_entries=entry.encode(rng.normal(tokens, entry.size)),
        ring=entry.encode(rng.normal(len(plan), problem.ring_length, entry.size)),
        metadata=metadata,
        sinks=rng.normal(problem.heads, scale=4, dtype=torch.float32),
    )
    return queries, *chosen, window


def _dense_example(problem: DenseMLAProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Draws chunks after prefixes, of which one is empty and one is long. Unwritten entries hold NaN."""
    entry = problem.entry
    longest_chunk = 4 if problem.decodes else 1 + tokens // 2
    counts: list[int] = []
    while (left := tokens - sum(counts)) > 0:
        counts.append(
            min(left, int(rng.integers(1 if problem.decodes else 1 + tokens // 4, longest_chunk + 1)))
        )
    prefixes = [333, 0, *rng.integers(0, 150, len(counts)).tolist()][: len(counts)]
    num_blocks = ceil_div(prefixes[0] + longest_chunk, problem.page_size)
    block_table = rng.permutation(len(counts) * num_blocks).view(-1, num_blocks)
    values = rng.normal(block_table.numel(), problem.page_size, entry.size)
    columns = []
    for chunk, (prefix, count) in enumerate(zip(prefixes, counts, strict=True)):
        request = len(counts) - 1 - chunk
        unwritten = torch.arange(prefix + count, num_blocks * problem.page_size, device=values.device)
        values[block_table[request, unwritten // problem.page_size], unwritten % problem.page_size] = (
            torch.nan
        )
        columns += [(request, prefix + index + 1, index, count - 1 - index) for index in range(count)]
    context = PagedContext(block_table, *block_table.new_tensor(list(zip(*columns, strict=True))))
    # Scores spread over a few units, so that a key read from the wrong slot shows.
    queries = rng.normal(tokens, problem.heads, entry.size, scale=2 / (problem.scale * entry.size**0.5))
    return queries, entry.encode(values), context


def _load_dense_warpgroup() -> Implementation:
    from hostler_kernels.ops.attention.mla.warpgroup import dense_mla

    return dense_mla


def _load_dense_mma() -> Implementation:
    from hostler_kernels.ops.attention.mla.warpgroup import dense_mla_by_warp

    return dense_mla_by_warp


def _load_dense() -> Implementation:
    from hostler_kernels.ops.attention.mla.dense import dense_mla

    return dense_mla


def _load_cache_write() -> Implementation:
    from hostler_kernels.ops.attention.mla.cache_write import mla_cache_write

    return mla_cache_write


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.attention.mla.warpgroup import sparse_mla

    return sparse_mla


def _load_mma() -> Implementation:
    from hostler_kernels.ops.attention.mla.warpgroup import sparse_mla_by_warp

    return sparse_mla_by_warp


def _load_quantized() -> Implementation:
    from hostler_kernels.ops.attention.mla.quantized import sparse_mla

    return sparse_mla


def _load_split_kv() -> Implementation:
    from hostler_kernels.ops.attention.mla.split_kv import sparse_mla

    return sparse_mla


def _load_dense_quadpair() -> Implementation:
    from hostler_kernels.ops.attention.mla.quadpair import dense_mla

    return dense_mla


def _load_quadpair() -> Implementation:
    from hostler_kernels.ops.attention.mla.quadpair import sparse_mla

    return sparse_mla


MLA_CACHE_WRITE = Operator(
    "record_write",
    reference.mla_cache_write,
    routes=(Route[MLAWriteProblem]("cache.record", _load_cache_write, needs_gpu, batch_invariant=True),),
    example=_write_example,
    writes=(1,),
    reference_captures=False,
)
DENSE_MLA = Operator(
    "dense_mla",
    reference.dense_mla,
    routes=(
        Route("attention.mla-warpgroup", _load_dense_warpgroup, _dense_warpgroup_contract),
        Route("attention.mla-mma", _load_dense_mma, _dense_mma_contract),
        Route[DenseMLAProblem]("attention.mla", _load_dense, _triton_contract),
        Route[DenseMLAProblem]("attention.qpn-mla", _load_dense_quadpair, _quadpair_contract),
    ),
    example=_dense_example,
    reference_captures=False,
)
SPARSE_MLA = Operator(
    "latent_attention",
    reference.sparse_mla,
    routes=(
        Route("attention.latent-mma", _load_mma, _mma_contract, _mma_max_rows),
        Route("attention.latent-warpgroup", _load_warpgroup, _warpgroup_contract),
        Route("attention.latent-quantized", _load_quantized, _quantized_contract),
        Route[MLAProblem]("attention.latent", _load_split_kv, _triton_contract),
        Route[MLAProblem]("attention.qpn-latent", _load_quadpair, _quadpair_contract),
    ),
    example=_attention_example,
    reference_captures=False,
)
