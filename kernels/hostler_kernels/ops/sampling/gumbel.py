# SPDX-License-Identifier: Apache-2.0
"""Sampling in Triton, with no sort.

Four kernels find the scores, their threshold, each tile's best token and the best of those.
A tile is BLOCK tokens of the vocabulary. A greedy request is bound by two passes over memory.

Where `threshold.py` leaves top-p open, the last kernel applies it by rejection. The best noisy score among
some tokens is also the best among any part of them that has it, so the token is that of the reference.
"""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.sampling import reference
from hostler_kernels.ops.sampling.threshold import GROUP, SCAN_BLOCK, find_thresholds, truncates
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime import batch
from hostler_kernels.runtime.batch import RequestTable
from hostler_kernels.runtime.batch_triton import PLAN_STRIDE, YIELDS_COLUMN, is_masked, read_chunk
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_BLOCK = 2048

# A kernel can read a global only if it is a constexpr.
_FLOAT_PARAMS_WIDTH = tl.constexpr(batch.FLOAT_PARAMS_WIDTH)
_TEMPERATURE = tl.constexpr(batch.TEMPERATURE)
_PRESENCE = tl.constexpr(batch.PRESENCE)
_FREQUENCY = tl.constexpr(batch.FREQUENCY)
_REPETITION = tl.constexpr(batch.REPETITION)
_INT_PARAMS_WIDTH = tl.constexpr(batch.INT_PARAMS_WIDTH)
_SEED = tl.constexpr(batch.SEED)
_EARLIEST_STOP = tl.constexpr(batch.EARLIEST_STOP)
_TABLES = tl.constexpr(batch.TABLES)
_IN_PROMPT = tl.constexpr(batch.IN_PROMPT)
_STOPS = tl.constexpr(batch.STOPS)
_GENERATED = tl.constexpr(batch.GENERATED)
_NO_TOKEN = tl.constexpr(batch.NO_TOKEN)
_SCORE_LIMIT = tl.constexpr(reference.SCORE_LIMIT)
_STRIDE = tl.constexpr(reference.STRIDE)
_FIRST_MIX = tl.constexpr(reference.FIRST_MIX)
_SECOND_MIX = tl.constexpr(reference.SECOND_MIX)


@kernel("token_stride")
def _score_tile(
    logits: tl.tensor,
    all_scores: tl.tensor,
    all_maxima: tl.tensor,
    plan: tl.tensor,
    computed: tl.tensor,
    all_float_params: tl.tensor,
    all_int_params: tl.tensor,
    all_marks: tl.tensor,
    bias: tl.tensor,
    masks: tl.tensor,
    request_tokens: tl.tensor,
    token_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the bias, penalties, temperature and mask to one tile of one chunk's logits.

    `request_tokens` is None unless the chunks have drafts.
    """
    chunk = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tokens < VOCAB
    pdl_wait(PDL)
    request, first, count = read_chunk(plan, chunk)
    if request < 0:
        return
    float_params = all_float_params + request * _FLOAT_PARAMS_WIDTH
    int_params = all_int_params + request * _INT_PARAMS_WIDTH
    scores = tl.load(logits + chunk * VOCAB + tokens, mask, 0)
    is_valid = scores < float("inf")  # NaN fails it too
    too_early = tokens < 0
    if tl.load(int_params + _TABLES) != 0:
        marks = tl.load(all_marks + request * VOCAB + tokens, mask, 0)
        generated = marks // _GENERATED
        if request_tokens is not None:
            last = request_tokens + request * token_stride + tl.load(computed + request) + count - 1
            for back in range(tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN) - 1):
                generated += (tokens == tl.load(last - back)).to(tl.int32)
        scores += tl.load(bias + request * VOCAB + tokens, mask, 0)
        repetition = tl.load(float_params + _REPETITION)
        repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where((generated > 0) | (marks & _IN_PROMPT != 0), repeated, scores)
        scores -= tl.load(float_params + _FREQUENCY) * generated + tl.where(
            generated > 0, tl.load(float_params + _PRESENCE), 0
        )
        too_early = (marks & _STOPS != 0) & (
            tl.load(computed + request) + count < tl.load(int_params + _EARLIEST_STOP)
        )
    temperature = tl.load(float_params + _TEMPERATURE)
    if temperature > 0:
        scores /= temperature
    scores = tl.where((scores > -_SCORE_LIMIT) & ~too_early, tl.minimum(scores, _SCORE_LIMIT), -_SCORE_LIMIT)
    scores = tl.where(is_valid, scores, float("inf"))
    if is_masked(plan, chunk):
        mask_row = request if request_tokens is None else first
        words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + tokens // 32, mask, 0)
        scores = tl.where((words >> (tokens % 32)) & 1 != 0, scores, float("-inf"))
    tl.store(all_scores + chunk * VOCAB + tokens, scores, mask)
    if truncates(float_params, int_params):
        GROUPS: tl.constexpr = BLOCK // GROUP
        maxima = tl.max(tl.reshape(tl.where(mask, scores, float("-inf")), [GROUPS, GROUP]), 1)
        tile = chunk * tl.num_programs(0) + tl.program_id(0)
        tl.store(all_maxima + tile * GROUPS + tl.arange(0, GROUPS), maxima)


@kernel()
def _mix(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 30)) * _FIRST_MIX
    state = (state ^ (state >> 27)) * _SECOND_MIX
    return state ^ (state >> 31)


@kernel()
def _noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    counters = (position.to(tl.uint64) << 32) + tokens.to(tl.uint64)
    bits = (_mix(_mix(seed.to(tl.uint64, bitcast=True)) + counters * _STRIDE) >> 33).to(tl.int32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@kernel()
def _best(scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the best score, and the first token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, VOCAB - 1))


@kernel()
def _draw_tile(
    all_scores: tl.tensor,
    thresholds: tl.tensor,
    plan: tl.tensor,
    computed: tl.tensor,
    all_float_params: tl.tensor,
    all_int_params: tl.tensor,
    tile_scores: tl.tensor,
    tile_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the Gumbel noise to one tile's kept scores, and stores its best score and token."""
    chunk = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    request, _, count = read_chunk(plan, chunk)
    scores = tl.load(all_scores + chunk * VOCAB + tokens, (tokens < VOCAB) & (request >= 0), float("-inf"))
    if tl.load(all_float_params + request * _FLOAT_PARAMS_WIDTH + _TEMPERATURE, request >= 0, 0) > 0:
        seed = tl.load(all_int_params + request * _INT_PARAMS_WIDTH + _SEED)
        noisy = scores + _noise(seed, tl.load(computed + request) + count, tokens)
        scores = tl.where(scores >= tl.load(thresholds + chunk), noisy, float("-inf"))
    best, token = _best(scores, tokens, VOCAB)
    result = chunk * tl.num_programs(0) + tl.program_id(0)
    tl.store(tile_scores + result, best)
    tl.store(tile_tokens + result, token)


@kernel()
def _masses(
    scores: tl.tensor, threshold: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the mass of the scores over `pivot` and of those from `threshold` up, where its own is 1."""
    better = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = first + tl.arange(0, BLOCK)
        values = tl.load(scores + tokens, tokens < VOCAB, float("-inf"))
        masses = tl.exp(values - pivot)
        better += tl.where(values > pivot, masses, 0)
        total += tl.where(values >= threshold, masses, 0)
    return tl.sum(better), tl.sum(total)


@kernel()
def _pick(
    all_scores: tl.tensor,
    thresholds: tl.tensor,
    open_top_ps: tl.tensor,
    plan: tl.tensor,
    computed: tl.tensor,
    all_int_params: tl.tensor,
    tile_scores: tl.tensor,
    tile_tokens: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_BLOCK: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Picks the best of a chunk's tiles.

    One pass over the scores says whether an open top-p keeps that token, which it does with a probability of
    at least top-p. If not, no score up to the token's is kept, and a tile that offers one draws again.
    """
    TILES: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    chunk = tl.program_id(0).to(tl.int64)
    tiles = tl.minimum(tl.arange(0, BLOCK_TILES), TILES - 1)
    pdl_wait(PDL)
    top_p = tl.load(open_top_ps + chunk)
    offers = tl.load(tile_scores + chunk * TILES + tiles)
    offered = tl.load(tile_tokens + chunk * TILES + tiles)
    best, token = _best(offers, offered, VOCAB)
    if (top_p < 1) & (tl.abs(best) < float("inf")):
        request, _, count = read_chunk(plan, chunk)
        seed = tl.load(all_int_params + request * _INT_PARAMS_WIDTH + _SEED)
        position = tl.load(computed + request) + count
        scores = all_scores + chunk * VOCAB
        threshold = tl.load(thresholds + chunk)
        rejected = tl.full([], float("-inf"), tl.float32)
        is_open = top_p < 1
        while is_open:
            score = tl.load(scores + token)
            if score > rejected:
                better, total = _masses(scores, threshold, score, VOCAB, SCAN_BLOCK)
                is_open = (better > 0) & (better >= top_p * total)
                rejected = score
            if is_open:
                tokens = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
                values = tl.load(scores + tokens, tokens < VOCAB, float("-inf"))
                noisy = tl.where(values > rejected, values + _noise(seed, position, tokens), float("-inf"))
                offer, own = _best(noisy, tokens, VOCAB)
                offers = tl.where(tiles == token // BLOCK, offer, offers)
                offered = tl.where(tiles == token // BLOCK, own, offered)
                best, token = _best(offers, offered, VOCAB)
    tl.store(sampled + chunk, tl.where(best < float("inf"), token, _NO_TOKEN))


def sample(problem: StepProblem, logits: Tensor, plan: Tensor, table: RequestTable) -> Tensor:
    device = problem.device
    chunks = logits.shape[0]
    vocab = problem.vocab_size
    tiles = ceil_div(vocab, _BLOCK)
    scores = torch.empty_like(logits)
    maxima = logits.new_empty(chunks, tiles * _BLOCK // GROUP.value)
    sampled = plan.new_empty(chunks)
    tile_scores = logits.new_empty(chunks, tiles)
    tile_tokens = plan.new_empty(chunks, tiles)
    launch(
        _score_tile,
        (tiles, chunks),
        device,
        logits,
        all_scores=scores,
        all_maxima=maxima,
        plan=plan,
        computed=table.computed,
        all_float_params=table.float_params,
        all_int_params=table.int_params,
        all_marks=table.marks,
        bias=table.bias,
        masks=table.masks,
        request_tokens=table.tokens if problem.draft_depth else None,
        token_stride=table.tokens.stride(0) if problem.draft_depth else None,
        VOCAB=vocab,
        BLOCK=_BLOCK,
    )
    thresholds, open_top_ps = find_thresholds(device, scores, maxima, plan, table)
    launch(
        _draw_tile,
        (tiles, chunks),
        device,
        all_scores=scores,
        thresholds=thresholds,
        plan=plan,
        computed=table.computed,
        all_float_params=table.float_params,
        all_int_params=table.int_params,
        tile_scores=tile_scores,
        tile_tokens=tile_tokens,
        VOCAB=vocab,
        BLOCK=_BLOCK,
    )
    launch(
        _pick,
        (chunks,),
        device,
        all_scores=scores,
        thresholds=thresholds,
        open_top_ps=open_top_ps,
        plan=plan,
        computed=table.computed,
        all_int_params=table.int_params,
        tile_scores=tile_scores,
        tile_tokens=tile_tokens,
        sampled=sampled,
        VOCAB=vocab,
        BLOCK=_BLOCK,
        SCAN_BLOCK=SCAN_BLOCK,
        BLOCK_TILES=next_power_of_two(tiles),
        num_warps=16,
    )
    return sampled
