# SPDX-License-Identifier: Apache-2.0
"""The streams' stages in Triton. A program holds one stream of one token in registers.

Bound by memory, and for a few tokens by the launch.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.stream_stages.reference import FeedNormProblem, NGramGateProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


@kernel()
def _normed(
    values: tl.tensor, weight: tl.tensor, HIDDEN_SIZE: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    """The result is rounded to the type of `values`, which are zero past HIDDEN_SIZE."""
    wide = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / HIDDEN_SIZE + EPSILON)
    return (wide * scale * (weight.to(tl.float32) + 1)).to(values.dtype)


@kernel("logits", "logit_stride")
def _feed_norm(
    streams: tl.tensor,
    update: tl.tensor,
    logits: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    logit_stride: tl.tensor,
    MAX_WEIGHT: tl.constexpr,
    LOGIT_SCALE: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // STREAMS).to(tl.int64)
    stream = tl.program_id(0) % STREAMS
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN_SIZE
    offsets = (token * STREAMS + stream) * HIDDEN_SIZE + columns
    gains = tl.load(weight + stream * HIDDEN_SIZE + columns, mask, 0)
    pdl_wait(PDL)
    total = MAX_WEIGHT * tl.load(update + token * HIDDEN_SIZE + columns, mask, 0).to(tl.float32)
    old = tl.load(streams + offsets, mask, 0)
    total *= tl.sigmoid(LOGIT_SCALE * tl.load(logits + token * logit_stride + stream))
    new = (total + old.to(tl.float32)).to(old.dtype)
    tl.store(out + offsets, new, mask)
    tl.store(normed + offsets, _normed(new, gains, HIDDEN_SIZE, EPSILON), mask)


@kernel()
def _ngram_gate(
    streams: tl.tensor,
    key_value: tl.tensor,
    key_weight: tl.tensor,
    query_weight: tl.tensor,
    value_weight: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    SCORE_SCALE: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // STREAMS).to(tl.int64)
    stream = tl.program_id(0) % STREAMS
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN_SIZE
    own = stream * HIDDEN_SIZE + columns
    offsets = token * (STREAMS * HIDDEN_SIZE) + own
    key_gains = tl.load(key_weight + own, mask, 0)
    query_gains = tl.load(query_weight + own, mask, 0)
    value_gains = tl.load(value_weight + own, mask, 0)
    pdl_wait(PDL)
    projected = key_value + token * ((STREAMS + 1) * HIDDEN_SIZE)
    old = tl.load(streams + offsets, mask, 0)
    key = tl.load(projected + own, mask, 0)
    value = tl.load(projected + STREAMS * HIDDEN_SIZE + columns, mask, 0)
    normed_key = _normed(key, key_gains, HIDDEN_SIZE, EPSILON).to(tl.float32)
    query = _normed(old, query_gains, HIDDEN_SIZE, EPSILON).to(tl.float32)
    score = tl.sum(normed_key * query) * SCORE_SCALE
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score))).to(old.dtype)
    values = (gate.to(tl.float32) * value.to(tl.float32)).to(old.dtype)
    tl.store(out + offsets, old.to(tl.float32) + values.to(tl.float32), mask)
    tl.store(normed + offsets, _normed(values, value_gains, HIDDEN_SIZE, EPSILON), mask)


def _shape_constants(streams: Tensor, epsilon: float) -> dict[str, float]:
    _, num_streams, hidden_size = streams.shape
    block = next_power_of_two(hidden_size)
    sizes = {"STREAMS": num_streams, "HIDDEN_SIZE": hidden_size, "BLOCK": block}
    return {**sizes, "EPSILON": epsilon, "num_warps": min(16, max(1, block // 512))}


def feed_norm(
    problem: FeedNormProblem, streams: Tensor, update: Tensor, logits: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    out = streams.new_empty(streams.shape)
    normed = streams.new_empty(streams.shape)
    launch(
        _feed_norm,
        (len(streams) * problem.post.streams,),
        problem.device,
        streams,
        update,
        logits,
        weight,
        out,
        normed,
        logit_stride=logits.stride(0),
        MAX_WEIGHT=problem.post.max_weight,
        LOGIT_SCALE=problem.post.logit_scale,
        **_shape_constants(streams, problem.epsilon),
    )
    return out, normed


def ngram_gate(
    problem: NGramGateProblem,
    streams: Tensor,
    key_value: Tensor,
    key_weight: Tensor,
    query_weight: Tensor,
    value_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    out = streams.new_empty(streams.shape)
    normed = streams.new_empty(streams.shape)
    launch(
        _ngram_gate,
        (len(streams) * problem.streams,),
        problem.device,
        streams,
        key_value,
        key_weight,
        query_weight,
        value_weight,
        out,
        normed,
        SCORE_SCALE=problem.hidden_size**-0.5,
        **_shape_constants(streams, problem.epsilon),
    )
    return out, normed
