# SPDX-License-Identifier: Apache-2.0
"""A block takes some heads of a token over a span of its records, and reads each once as key and value.

Few tokens are bound by the latency of scattered reads, so their records are cut into spans that fill the
device. Many are bound by the tensor cores. Scores are in units of log 2.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.attention.online_softmax import NO_SCORE
from hostler_kernels.attention.spans import choose_span, merge_spans
from hostler_kernels.formats.record_codes import read_records, record_constants
from hostler_kernels.jit import await_inputs, ceil_div, kernel, launch
from hostler_kernels.latent import LatentProblem

_HEADS = 16


@kernel()
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    page_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPAN: tl.constexpr,
    ENTRIES: tl.constexpr,
    FORMAT: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    TOGETHER: tl.constexpr,
    SCALES_AT: tl.constexpr,
    TAIL_AT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_BODY: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, span = tl.program_id(0).to(tl.int64), tl.program_id(2)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    in_body, in_tail = tl.arange(0, BLOCK_BODY)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
    own, real = queries + (token * HEADS + heads)[:, None] * (BODY + TAIL), (heads < HEADS)[:, None]
    listed, places = slots + token * CHOSEN + span * SPAN, tl.arange(0, BLOCK_SPAN)
    await_inputs(OVERLAP)
    query = tl.load(own + in_body, real & (in_body < BODY), 0)
    turned = tl.load(own + BODY + in_tail, real & (in_tail < TAIL), 0)
    count = tl.sum(
        (tl.load(listed + places, places < tl.minimum(SPAN, CHOSEN - span * SPAN), -1) >= 0).to(tl.int32)
    )

    mixed = tl.zeros([BLOCK_HEADS, BLOCK_BODY], tl.float32)
    top, total = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    for first in range(0, count, BLOCK_KEYS):
        at = first + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(listed + at, at < count, 0).to(tl.int64)
        body, tail = read_records(
            cache + slot // ENTRIES * page_stride + slot % ENTRIES * WIDTH, at < count,
            FORMAT, BODY, TAIL, TOGETHER, SCALES_AT, TAIL_AT, BLOCK_BODY, BLOCK_TAIL,
        )  # fmt: skip
        body = body.to(query.dtype)
        scores = tl.dot(query, tl.trans(body), input_precision="ieee")
        scores = tl.dot(turned, tl.trans(tail.to(query.dtype)), scores, input_precision="ieee")
        scores = tl.where((at < count)[None, :], scores * SCALE, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), body, mixed * decay[:, None], input_precision="ieee")
        top = new_top

    results, total = (token * HEADS + heads) * tl.num_programs(2) + span, tl.where(total == 0, 1, total)
    tl.store(partials + results[:, None] * BODY + in_body, mixed / total[:, None], real & (in_body < BODY))
    if log_totals is not None:
        tl.store(log_totals + results, top + tl.log2(total), heads < HEADS)


def attend(problem: LatentProblem, queries: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    rows, groups = len(queries), ceil_div(problem.heads, _HEADS)
    span = choose_span(problem.device, rows, groups, problem.chosen)
    spans, out = ceil_div(problem.chosen, span), queries.new_empty(rows, problem.heads, problem.record.body)
    logs = out.new_empty(rows, problem.heads, spans, dtype=torch.float32) if spans > 1 else None
    partials = out if logs is None else logs.new_empty(*logs.shape, problem.record.body)
    launch(
        _attend,
        (rows, groups, spans),
        problem.device,
        *(queries, cache, slots, partials, logs, cache.stride(0)),
        SCALE=problem.scale / math.log(2),
        HEADS=problem.heads,
        CHOSEN=problem.chosen,
        SPAN=span,
        ENTRIES=problem.entries,
        **record_constants(problem.record),
        BLOCK_HEADS=_HEADS,
        BLOCK_KEYS=32 if problem.dtype.itemsize == 2 else 16,
        BLOCK_SPAN=1 << (span - 1).bit_length(),
        num_warps=8 if problem.record.format else 4,
        num_stages=3 if problem.device.shared_memory > 200 * 1024 else 1,
    )
    return out if logs is None else merge_spans(problem.device, partials, logs, out)
