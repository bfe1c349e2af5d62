# SPDX-License-Identifier: Apache-2.0
"""A block keeps some columns of one head's state in registers, through all of a chunk.

Decoding goes a token at a time, and is bound by reading and writing the state. Prefill goes in tiles of 16
tokens, whose updates are solved together, so that the tensor cores do the work.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.delta_rule import DeltaProblem, DeltaStep
from hostler_kernels.jit import await_inputs, ceil_div, kernel, launch, next_power_of_two, softplus
from hostler_kernels.step.device_side import read_chunk, read_drafts

_COLUMNS = 32


@kernel()
def _read(
    starts: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    rate: tl.tensor,
    time_bias: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each token's query, key and value; and its beta and log decay, which are 0 if it is not live."""
    dims = tl.arange(0, BLOCK_KEY)[None, :]
    own, in_key = starts[:, None] + head // (HEADS // KEY_HEADS) * KEY + dims, live[:, None] & (dims < KEY)
    query, key = (
        tl.load(own, in_key, 0).to(tl.float32),
        tl.load(own + KEY_HEADS * KEY, in_key, 0).to(tl.float32),
    )
    query *= tl.rsqrt(tl.sum(query * query, 1) + 1e-6)[:, None] * KEY**-0.5
    key *= tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]
    values = starts + 2 * KEY_HEADS * KEY
    value = tl.load((values + head * VALUE)[:, None] + columns, live[:, None] & (columns < VALUE), 0).to(
        tl.float32
    )
    beta = tl.sigmoid(tl.load(values + HEADS * VALUE + head, live, 0).to(tl.float32))
    decay = -rate * softplus(
        tl.load(values + HEADS * VALUE + HEADS + head, live, 0).to(tl.float32) + time_bias
    )
    return query, key, value, tl.where(live, beta, 0), tl.where(live, decay, 0)


@kernel()
def _run_tile(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    TILE: tl.constexpr = beta.shape[0]
    later, earlier = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    # Each span of decays is summed by itself, since a difference of two long sums would lose the short ones.
    spans = tl.cumsum(tl.where(later > earlier, decay[:, None], 0), 0)
    between, since_start = tl.where(later >= earlier, tl.exp(spans), 0), tl.exp(tl.cumsum(decay))[:, None]
    coupling = tl.dot(key, tl.trans(key), input_precision=PRECISION) * between * beta[:, None]
    updates = beta[:, None] * (value - since_start * tl.dot(key, state, input_precision=PRECISION))
    for token in tl.static_range(TILE - 1):
        known = tl.sum(tl.where(later == token, updates, 0), 0)[None, :]
        updates -= tl.sum(tl.where((earlier == token) & (later > token), coupling, 0), 1)[:, None] * known
    seen = tl.dot(query, tl.trans(key), input_precision=PRECISION) * between
    result = tl.dot(
        seen,
        updates,
        since_start * tl.dot(query, state, input_precision=PRECISION),
        input_precision=PRECISION,
    )
    until_end = tl.sum(tl.where(later == TILE - 1, between, 0), 0)[:, None]
    return tl.dot(
        tl.trans(key * until_end), updates, state * tl.exp(tl.sum(decay)), input_precision=PRECISION
    ), result


@kernel("first_chunk")
def _run(
    inputs: tl.tensor,
    states: tl.tensor,
    plan: tl.tensor,
    positions: tl.tensor,
    ring: tl.tensor,
    lags: tl.tensor,
    log_rates: tl.tensor,
    time_biases: tl.tensor,
    out: tl.tensor,
    state_stride: tl.tensor,
    ring_stride: tl.tensor,
    lag_stride: tl.tensor,
    first_chunk: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    LENGTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * (VALUE + 2)
    chunk, head, dims = first_chunk + tl.program_id(2), tl.program_id(1), tl.arange(0, BLOCK_KEY)[:, None]
    columns = (tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    await_inputs(OVERLAP)
    row, first, count = read_chunk(plan, chunk)
    own = states + row * state_stride + (head * KEY + dims) * VALUE + columns
    in_state = (dims < KEY) & (columns < VALUE) & (row >= 0)
    state, start = tl.load(own, in_state, 0), tl.load(positions + first)
    rate, time_bias = tl.exp(tl.load(log_rates + head)), tl.load(time_biases + head)
    last_kept = count - 1 - read_drafts(plan, chunk)
    for step in range(-tl.load(lags + row * lag_stride, row >= 0, 0), count, TILE):
        at = step + tl.arange(0, TILE)
        tokens = (first + at).to(tl.int64)
        starts = inputs + tokens * WIDTH
        if TILE == 1:
            starts = tl.where(at < 0, ring + row * ring_stride + (start + at) % LENGTH * WIDTH, starts)
        query, key, value, beta, decay = _read(
            starts,
            (at < count) & (row >= 0),
            head,
            columns,
            rate,
            time_bias,
            KEY_HEADS,
            HEADS,
            KEY,
            VALUE,
            BLOCK_KEY,
        )
        if TILE == 1:
            state *= tl.exp(decay)[:, None]
            state += tl.trans(key) * (beta[:, None] * (value - tl.sum(tl.trans(key) * state, 0)[None, :]))
            result = tl.sum(tl.trans(query) * state, 0)[None, :]
            tl.store(own, state, in_state & (step == last_kept))
        else:
            state, result = _run_tile(state, query, key, value, beta, decay, PRECISION)
        stored = ((at >= 0) & (at < count))[:, None] & (columns < VALUE)
        tl.store(out + (tokens[:, None] * HEADS + head) * VALUE + columns, result, stored)
    if TILE > 1:
        tl.store(own, state, in_state)


def run(problem: DeltaProblem, inputs: Tensor, states: Tensor, step: DeltaStep, *rates: Tensor) -> Tensor:
    out = inputs.new_empty(len(inputs), problem.heads, problem.value_dim)
    for tile, first, count in ((1, 0, step.singles), (16, step.singles, len(step.plan) - step.singles)):
        if count:
            launch(
                _run,
                (ceil_div(problem.value_dim, _COLUMNS), problem.heads, count),
                problem.device,
                *(inputs, states, step.plan, step.positions, step.ring, step.lag, *rates, out),
                *(states.stride(0), step.ring.stride(0), step.lag.stride(0), first),
                KEY_HEADS=problem.key_heads,
                HEADS=problem.heads,
                KEY=problem.key_dim,
                VALUE=problem.value_dim,
                LENGTH=problem.draft_depth + 1,
                TILE=tile,
                PRECISION="ieee" if problem.dtype.itemsize > 2 else "tf32x3",
                BLOCK_KEY=max(16, next_power_of_two(problem.key_dim)),
                BLOCK_COLUMNS=_COLUMNS,
                num_stages=1,
            )
    return out
