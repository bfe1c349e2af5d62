# SPDX-License-Identifier: Apache-2.0
"""GQA decode in Triton, by split-KV: a program takes one split of a sequence's keys for one KV head.

A second kernel merges the splits. Bound by memory. The grid depends on the batch size alone, so a CUDA graph
can hold it: the device sizes the splits from each length, and programs with no keys leave at once.
"""

from typing import NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.gqa.paged_loop import attend_pages, shape_constants
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.merge import SplitsByLength, merge_by_lse, split_keys
from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE, start_from_sinks
from hostler_kernels.runtime.batch import Batch
from hostler_kernels.runtime.batch_triton import read_request_early
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_MERGED_VALUES = 512  # of the splits' results, that one warp merges
_EARLY_KEYS = 64  # of each split, which it asks the L2 cache for while the previous kernel still runs
_PIECE_KEYS = tl.constexpr(16)  # in one such request


def _choose_splits(problem: AttentionProblem, num_tokens: int) -> tuple[int, int]:
    """Returns the most splits for one sequence, and the fewest keys in a split."""
    splits_to_fill = max(1, 2 * problem.device.num_sms // (next_power_of_two(num_tokens) * problem.kv_heads))
    # A batch that fills the device unsplit still splits its long sequences, which would otherwise end last.
    return min(64, max(4, splits_to_fill)), 64 if splits_to_fill >= 4 else 1280 // splits_to_fill


def _choose_stages(problem: AttentionProblem, num_tokens: int) -> int:
    """Five stages keep two tiles in flight. A third tile pays only in a batch that fills the device."""
    fills = next_power_of_two(num_tokens) * problem.kv_heads >= 2 * problem.device.num_sms
    return 7 if fills and problem.head_dim * problem.dtype.itemsize <= 256 else 5


@kernel()
def _prefetch(
    head_cache: tl.tensor,
    blocks: tl.tensor,
    page_stride: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Starts to bring keys `begin` to `end` of a plain cache and their values into the L2 cache.

    L2 sees the entries that the previous kernel still writes, so this need not wait for it. It needs sm_90.
    """
    pieces = tl.arange(0, THREADS)  # Threads would repeat the requests of a smaller tensor.
    keys = begin + pieces // 2 * _PIECE_KEYS
    block_ids = tl.load(blocks + keys // PAGE_SIZE, keys < end, 0, volatile=True).to(tl.int64)
    starts = (
        head_cache + block_ids * page_stride + (pieces % 2 * KV_HEADS * PAGE_SIZE + keys % PAGE_SIZE) * DIM
    )
    sizes = tl.where(keys < end, _PIECE_KEYS * DIM * head_cache.dtype.element_ty.primitive_bitwidth // 8, 0)
    tl.inline_asm_elementwise(
        """{ .reg .pred exists; setp.ne.u32 exists, $2, 0; mov.u32 $0, 0;
        @exists cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=r,l,r",
        [starts, sizes],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@kernel("table_stride")
def _attend_split(
    queries: tl.tensor,
    cache: tl.tensor,
    plan: tl.tensor,
    lengths: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    MIN_SPLIT_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    EARLY_KEYS: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `partials`, [tokens, heads, splits, DIM], and `lse`, on a grid of [KV heads, tokens, splits]."""
    kv_head = tl.program_id(0)
    chunk = tl.program_id(1)
    split = tl.program_id(2)
    tile_rows = tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = (chunk * KV_HEADS + kv_head) * GROUP + tile_rows
    mask = (tile_rows < GROUP)[:, None] & (dims < DIM)
    length = tl.load(lengths + chunk, volatile=True)
    request = read_request_early(plan, chunk)
    origin, size = split_keys(length, length, NUM_SPLITS, WINDOW, MIN_SPLIT_SIZE, BLOCK_KEYS)
    begin = origin + split * size
    head_cache = cache + kv_head * PAGE_SIZE * ENTRY_WIDTH
    blocks = block_table + request * table_stride
    if PDL and EARLY_KEYS and FORMAT is None and PAGE_SIZE % _PIECE_KEYS == 0:
        early_end = tl.minimum(begin + tl.minimum(size, EARLY_KEYS), length)
        _prefetch(head_cache, blocks, page_stride, begin, early_end, KV_HEADS, DIM, PAGE_SIZE, THREADS)
    pdl_wait(PDL)
    if begin >= length:
        return

    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    row_max = tl.full([BLOCK_ROWS], LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # they count once, in the first split
        row_max, row_sum = start_from_sinks(
            sinks + kv_head * GROUP + tile_rows, (tile_rows < GROUP) & (split == 0)
        )
    acc, row_max, row_sum = attend_pages(
        acc, row_max, row_sum,
        tl.load(queries + heads[:, None] * DIM + dims, mask, 0),
        tl.zeros([BLOCK_ROWS], tl.int32) + length - 1,
        head_cache, blocks, page_stride, begin, tl.minimum(begin + size, length),
        False, SCALE, WINDOW, KV_HEADS, DIM, PAGE_SIZE, FORMAT, ENTRY_WIDTH, BLOCK_DIM, BLOCK_KEYS,
    )  # fmt: skip
    result_ids = heads * NUM_SPLITS + split
    tl.store(partials + result_ids[:, None] * DIM + dims, acc / row_sum[:, None], mask)
    tl.store(lse + result_ids, row_max + tl.log2(row_sum), tile_rows < GROUP)


class KeySplits(NamedTuple):
    """How a batch's keys are split, and room for each split's result."""

    num_splits: int
    by_length: SplitsByLength
    partials: Tensor  # [tokens, heads, splits, head_dim]
    lse: Tensor  # [tokens, heads, splits]

    @classmethod
    def of(cls, problem: AttentionProblem, queries: Tensor, batch: Batch, block_keys: int) -> Self:
        num_splits, min_size = _choose_splits(problem, len(queries))
        by_length = SplitsByLength(batch.lengths, problem.window, min_size, block_keys)
        lse = queries.new_empty(len(queries), problem.heads, num_splits, dtype=torch.float32)
        return cls(num_splits, by_length, lse.new_empty(*lse.shape, problem.head_dim), lse)

    def merge(self, problem: AttentionProblem, out: Tensor) -> None:
        dims = min(next_power_of_two(problem.head_dim), _MERGED_VALUES // next_power_of_two(self.num_splits))
        merge_by_lse(
            problem.device,
            self.partials,
            self.lse,
            out,
            block_dim=dims,
            num_warps=1,
            by_length=self.by_length,
        )


def decode_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    num_tokens = queries.shape[0]
    is_wide = problem.head_dim > 256  # Such heads need half the keys in a tile, and twice the warps.
    num_warps = (2 if problem.group <= 16 else 4) * (2 if is_wide else 1)
    splits = KeySplits.of(problem, queries, batch, block_keys=16 if is_wide else 32)
    launch(
        _attend_split,
        (problem.kv_heads, num_tokens, splits.num_splits),
        problem.device,
        queries,
        cache,
        plan=batch.plan,
        lengths=batch.lengths,
        block_table=batch.block_table,
        sinks=sinks,
        partials=splits.partials,
        lse=splits.lse,
        page_stride=cache.stride(0),
        table_stride=batch.block_table.stride(0),
        **shape_constants(problem),
        NUM_SPLITS=splits.num_splits,
        MIN_SPLIT_SIZE=splits.by_length.min_size,
        BLOCK_KEYS=splits.by_length.block_keys,
        BLOCK_ROWS=max(16, next_power_of_two(problem.group)),
        EARLY_KEYS=_EARLY_KEYS,
        THREADS=32 * num_warps,
        num_warps=num_warps,
        num_stages=_choose_stages(problem, num_tokens),
    )
    splits.merge(problem, out)
