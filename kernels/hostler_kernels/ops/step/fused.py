# SPDX-License-Identifier: Apache-2.0
"""A step's gather, commit and verify in Triton, which need nothing from the host. Bound by the launch."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime.batch import GENERATED, NOT_YIELDED, Batch, RequestTable, StepShape
from hostler_kernels.runtime.batch_triton import PLAN_STRIDE, YIELDS_COLUMN, read_chunk
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_BLOCK = 256
_GENERATED = tl.constexpr(GENERATED)
_NOT_YIELDED = tl.constexpr(NOT_YIELDED)


@kernel("token_stride", "table_stride")
def _gather(
    plan: tl.tensor,
    request_tokens: tl.tensor,
    computed: tl.tensor,
    block_table: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    last: tl.tensor,
    token_stride: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK tokens of one chunk."""
    chunk = tl.program_id(0)
    pdl_wait(PDL)
    request, first, count = read_chunk(plan, chunk)
    is_real = request >= 0
    before = tl.load(computed + request, is_real, 0)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    chunk_positions = before + offsets
    blocks = tl.load(block_table + request * table_stride + chunk_positions // PAGE_SIZE, mask & is_real, 0)
    tl.store(
        tokens + first + offsets,
        tl.load(request_tokens + request * token_stride + chunk_positions, mask & is_real, 0),
        mask,
    )
    tl.store(positions + first + offsets, tl.where(is_real, chunk_positions, 0), mask)
    tl.store(
        slots + first + offsets, tl.where(is_real, blocks * PAGE_SIZE + chunk_positions % PAGE_SIZE, -1), mask
    )
    if tl.program_id(1) == 0:
        tl.store(lengths + chunk, tl.where(is_real, before + count, 0))
        tl.store(last + chunk, first + count - 1)


def gather(problem: StepProblem, plan: Tensor, table: RequestTable, shape: StepShape) -> Batch:
    chunks = plan.shape[0]
    batch = Batch(
        plan,
        table.block_table,
        shape.num_decodes,
        tokens=plan.new_empty(shape.tokens),
        positions=plan.new_empty(shape.tokens),
        slots=plan.new_empty(shape.tokens),
        lengths=plan.new_empty(chunks),
        last=plan.new_empty(chunks),
    )
    launch(
        _gather,
        (chunks, ceil_div(shape.longest, _BLOCK)),
        problem.device,
        plan,
        request_tokens=table.tokens,
        computed=table.computed,
        block_table=table.block_table,
        tokens=batch.tokens,
        positions=batch.positions,
        slots=batch.slots,
        lengths=batch.lengths,
        last=batch.last,
        token_stride=table.tokens.stride(0),
        table_stride=table.block_table.stride(0),
        PAGE_SIZE=problem.block_size,
        BLOCK=_BLOCK,
    )
    return batch


@kernel("token_stride")
def _commit(
    plan: tl.tensor,
    sampled: tl.tensor,
    request_tokens: tl.tensor,
    computed: tl.tensor,
    marks: tl.tensor,
    token_stride: tl.tensor,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0)
    pdl_wait(PDL)
    request, _, count = read_chunk(plan, chunk)
    if request >= 0:
        length = tl.load(computed + request) + count
        tl.store(computed + request, length)
        if tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN) != 0:
            token = tl.maximum(tl.load(sampled + chunk), 0)
            tl.store(request_tokens + request * token_stride + length, token)
            mark = marks + request * VOCAB + token
            tl.store(mark, tl.load(mark) + _GENERATED)


def commit(problem: StepProblem, plan: Tensor, table: RequestTable, sampled: Tensor) -> None:
    # With more than one warp, a slow one could read a length that a fast one has advanced.
    launch(
        _commit,
        (plan.shape[0],),
        problem.device,
        plan,
        sampled,
        request_tokens=table.tokens,
        computed=table.computed,
        marks=table.marks,
        token_stride=table.tokens.stride(0),
        VOCAB=problem.vocab_size,
        num_warps=1,
    )


@kernel("token_stride", "out_stride", "accepted_stride", "num_rounds")
def _verify(
    plan: tl.tensor,
    sampled: tl.tensor,
    request_tokens: tl.tensor,
    computed: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    accepted: tl.tensor,
    last_accepted: tl.tensor,
    token_stride: tl.tensor,
    out_stride: tl.tensor,
    accepted_stride: tl.tensor,
    num_rounds: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_ROUNDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0)
    rounds = tl.arange(0, BLOCK_ROUNDS)
    pdl_wait(PDL)
    request, first, count = read_chunk(plan, chunk)
    yields = tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN, request >= 0, 0)
    before = tl.load(computed + request, request >= 0, 0) + count - yields
    new_tokens = request_tokens + request * token_stride + before + 1 + rounds
    tokens = tl.load(sampled + chunk * num_rounds + rounds, rounds < yields, 0)
    is_draft = rounds < yields - 1
    is_accepted = is_draft & (tokens == tl.load(new_tokens, is_draft, 0))
    num_yielded = tl.minimum(tl.min(tl.where(is_accepted, BLOCK_ROUNDS, rounds)) + 1, yields)
    counts = rounds < num_yielded
    tl.store(computed + request, before + num_yielded, request >= 0)
    tl.store(new_tokens, tl.maximum(tokens, 0), counts)
    tl.atomic_add(marks + request * VOCAB + tl.maximum(tokens, 0), _GENERATED, counts)  # a token may recur
    tl.store(out + chunk * out_stride + rounds, tl.where(counts, tokens, _NOT_YIELDED), rounds < num_rounds)
    tl.store(accepted + request * accepted_stride, tl.maximum(num_yielded - 1, 0), request >= 0)
    tl.store(last_accepted + chunk, first + count - 1 - (yields - num_yielded))


def verify(
    problem: StepProblem, plan: Tensor, table: RequestTable, sampled: Tensor, out: Tensor, accepted: Tensor
) -> Tensor:
    last_accepted = plan.new_empty(len(plan))
    launch(
        _verify,
        (len(plan),),
        problem.device,
        plan,
        sampled,
        request_tokens=table.tokens,
        computed=table.computed,
        marks=table.marks,
        out=out,
        accepted=accepted,
        last_accepted=last_accepted,
        token_stride=table.tokens.stride(0),
        out_stride=out.stride(0),
        accepted_stride=accepted.stride(0),
        num_rounds=sampled.shape[1],
        VOCAB=problem.vocab_size,
        BLOCK_ROUNDS=max(32, next_power_of_two(1 + problem.draft_depth)),
        num_warps=1,  # as in `commit`
    )
    return last_accepted
