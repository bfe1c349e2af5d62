# SPDX-License-Identifier: Apache-2.0
"""The routes of GQA prefill and decode."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.attention.gqa import reference
from hostler_kernels.ops.attention.gqa.pipeline_plan import HEAD_DIMS
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.gqa.wide_groups import for_any_group
from hostler_kernels.ops.attention.quadpair.plan import Line, quadpair_contract
from hostler_kernels.ops.step.op import random_step
from hostler_kernels.ops.step.reference import StepProblem, gather
from hostler_kernels.runtime.batch import COUNT, FIRST, REQUEST
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import (
    Implementation,
    Operator,
    Route,
    needs_mma,
    needs_tensor_cores,
    needs_wgmma,
)

# That kernel reads the cache again for each draft, so with more it loses to `attention.drafts`.
_QUANTIZED_MAX_DRAFTS = 3


def _triton_contract(problem: AttentionProblem) -> str | None:
    if not 16 <= problem.head_dim <= 512:
        return "needs a head size from 16 to 512"
    return needs_tensor_cores(problem)


def _drafts_contract(problem: AttentionProblem) -> str | None:
    if not problem.draft_depth:
        return "needs drafts"
    if problem.head_dim > 256 or problem.tokens_sharing_keys < 2:
        return "needs a head size up to 256, and room for two tokens' heads in a tile"
    return _triton_contract(problem)


def _quantized_contract(problem: AttentionProblem) -> str | None:
    if not problem.format or problem.dtype.itemsize > 2:
        return "needs a quantized cache and 16-bit activations"
    if problem.head_dim not in (64, 128, 256) or problem.block_size % 16:
        return "needs a head size of 64, 128 or 256, and a block size that is a multiple of 16"
    if problem.draft_depth > _QUANTIZED_MAX_DRAFTS:
        return f"needs at most {_QUANTIZED_MAX_DRAFTS} drafts"
    max_group = 8 if problem.head_dim == 256 else 16
    if problem.group > max_group:
        return f"needs at most {max_group} heads for each KV head"
    return "needs sm_80" if problem.device.capability < 80 else None


def _pipeline_contract(problem: AttentionProblem) -> str | None:
    if problem.head_dim not in HEAD_DIMS:
        return "needs a head size of 64, 128, 256 or 512"
    if problem.block_size < 8 or problem.block_size.bit_count() > 1:
        return "needs a block size that is a power of two, from 8 on"
    return (
        f"needs at most {problem.max_group} heads for each KV head"
        if problem.group > problem.max_group
        else None
    )


def _warpgroup_contract(problem: AttentionProblem) -> str | None:
    return _pipeline_contract(problem) or needs_wgmma(problem)


def _mma_contract(problem: AttentionProblem) -> str | None:
    if problem.head_dim not in (64, 128, 256):  # A warp's registers hold no larger head's queries and sums.
        return "needs a head size of 64, 128 or 256"
    return _pipeline_contract(problem) or needs_mma(problem)


def _quadpair_contract(problem: AttentionProblem) -> str | None:
    return quadpair_contract(problem, Line.of_gqa(problem.head_dim))


def _random_batch(
    problem: AttentionProblem, counts: Sequence[int], computed: Sequence[int], rng: RandomInputs
) -> tuple[Any, ...]:
    """Draws chunks of `counts` tokens that follow `computed` ones. Unwritten cache entries hold NaN."""
    block_size = problem.block_size
    step = StepProblem(problem.device, problem.dtype, block_size, vocab_size=1)
    batch = gather(step, *random_step(step, counts, computed, rng))
    cache = rng.normal(int(batch.block_table.max()) + 1, 2, problem.kv_heads, block_size, problem.head_dim)
    for request, length in zip(batch.plan[:, REQUEST].tolist(), batch.lengths.tolist(), strict=True):
        if length % block_size:
            last_block = int(batch.block_table[request, length // block_size])
            cache[last_block, :, :, length % block_size :] = torch.nan
    cache = problem.format.paged(cache) if problem.format else cache
    # Scores spread over a few units, so that a key read from the wrong slot shows.
    deviation = 2 / (problem.scale * problem.head_dim**0.5)
    queries = rng.normal(sum(counts), problem.heads, problem.head_dim, scale=deviation)
    # These rival the sum over a few hundred keys.
    sinks = rng.normal(problem.heads, scale=2, dtype=torch.float32) + 5 if problem.has_sinks else None
    return queries, torch.ones_like(queries), cache, batch, sinks


def _decode_example(problem: AttentionProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    longest = max(2200, (problem.window or 0) + 200)
    full = 1 + problem.draft_depth
    lengths = itertools.cycle([full, min(2, full), 1, full])
    counts: list[int] = []
    while (left := tokens - sum(counts)) > 0:
        counts.append(min(next(lengths), left))
    computed = [longest, *rng.integers(0, 300, len(counts) - 1).tolist()]
    queries, out, cache, batch, sinks = _random_batch(problem, counts, computed, rng)
    if problem.draft_depth:
        plan = batch.plan.repeat_interleave(batch.plan[:, COUNT].long(), 0, output_size=tokens)
        plan[:, FIRST] = torch.arange(tokens, device=plan.device)
        plan[:, COUNT] = 1
        batch = batch._replace(
            plan=plan, num_decodes=tokens, lengths=(batch.positions + 1) * (batch.slots >= 0)
        )
    return queries, out, cache, batch, sinks


def _write_example(problem: AttentionProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Magnitudes over many octaves reach the subnormal codes, and one vector has no scale at all."""
    entries = rng.normal(tokens, 2, problem.kv_heads, problem.head_dim)
    entries *= (-4 * rng.normal(problem.head_dim).abs()).exp()
    entries[1::7, 0] = 0
    return *_decode_example(problem, tokens, rng), entries


def _prefill_example(problem: AttentionProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """The batch has a decoding token, a prompt's start and a chunk after a prefix, if they all fit."""
    all_fit = tokens >= 6 and problem.max_chunks >= 3
    counts = [1, tokens // 3, tokens - tokens // 3 - 1] if all_fit else [tokens]
    return _random_batch(problem, counts, [5, 0, (problem.window or 0) + 203][-len(counts) :], rng)


def _compare_both_ways(
    attend: Implementation, problem: AttentionProblem, queries: Tensor, out: Tensor, *others: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """The example's prompts fit an expansion's scratch memory, so the route also runs with too little."""
    expected = out.clone()
    reference.prefill_attention(problem, queries, expected, *others)
    problems = [problem]
    if problem.expansion:
        problems.append(replace(problem, expansion=problem.expansion._replace(blocks=1)))
    for each in problems:
        actual = out.clone()
        attend(each, queries, actual, *others)
        yield actual, expected


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.attention.gqa.expanded import with_expanded_cache
    from hostler_kernels.ops.attention.gqa.warpgroup import prefill_attention

    return with_expanded_cache(prefill_attention)


def _load_mma() -> Implementation:
    from hostler_kernels.ops.attention.gqa.expanded import with_expanded_cache
    from hostler_kernels.ops.attention.gqa.warpgroup import prefill_attention_by_warp

    return with_expanded_cache(prefill_attention_by_warp)


def _load_prefill() -> Implementation:
    from hostler_kernels.ops.attention.gqa.expanded import with_expanded_cache
    from hostler_kernels.ops.attention.gqa.prefill import prefill_attention

    return with_expanded_cache(for_any_group(prefill_attention))


def _load_drafts() -> Implementation:
    from hostler_kernels.ops.attention.gqa.drafts import decode_attention

    return decode_attention


def _load_quantized() -> Implementation:
    from hostler_kernels.ops.attention.gqa.quantized_decode import decode_attention

    return decode_attention


def _load_write_and_decode() -> Implementation:
    from hostler_kernels.ops.attention.gqa.quantized_decode import write_and_decode

    return write_and_decode


def _load_split_kv() -> Implementation:
    from hostler_kernels.ops.attention.gqa.split_kv import decode_attention

    return for_any_group(decode_attention)


def _load_quadpair_prefill() -> Implementation:
    from hostler_kernels.ops.attention.gqa.quadpair import prefill_attention

    return prefill_attention


def _load_quadpair_decode() -> Implementation:
    from hostler_kernels.ops.attention.gqa.quadpair import decode_attention

    return decode_attention


PREFILL_ATTENTION = Operator(
    "prefill_attention",
    reference.prefill_attention,
    routes=(
        Route("attention.warpgroup", _load_warpgroup, _warpgroup_contract, compare=_compare_both_ways),
        Route("attention.mma", _load_mma, _mma_contract, compare=_compare_both_ways),
        Route("attention.prefill", _load_prefill, _triton_contract, compare=_compare_both_ways),
        Route("attention.qpn-prefill", _load_quadpair_prefill, _quadpair_contract),
    ),
    example=_prefill_example,
    writes=(1,),
    reference_captures=False,
)
DECODE_ATTENTION = Operator(
    "decode_attention",
    reference.decode_attention,
    routes=(
        Route("attention.quantized", _load_quantized, _quantized_contract),
        Route("attention.drafts", _load_drafts, _drafts_contract),
        Route("attention.split-kv", _load_split_kv, _triton_contract),
        Route("attention.qpn-decode", _load_quadpair_decode, _quadpair_contract),
    ),
    example=_decode_example,
    writes=(1,),
    reference_captures=False,
)
WRITE_AND_DECODE = Operator(
    "write_and_decode",
    reference.write_and_decode,
    routes=(
        Route(
            "stage.cache-write",
            _load_write_and_decode,
            _quantized_contract,
            max_rows=32,
            builds_on=("attention.quantized",),
        ),
    ),
    example=_write_example,
    writes=(1, 2),
    is_stage=True,
)
