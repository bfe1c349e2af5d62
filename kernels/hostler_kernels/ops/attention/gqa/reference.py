# SPDX-License-Identifier: Apache-2.0
"""Causal grouped-query attention (GQA) over the paged KV cache, with an optional sliding window.

Queries and results are [tokens, heads, head_dim].
A layer's cache is [blocks, 2, kv_heads, block_size, entry], keys before values, and contiguous in a block.
An entry is head_dim numbers, or the bytes of formats/kv.py.
`sinks`, [heads] in float32, has each head's score for attending to nothing: a key whose value is zero.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from hostler_kernels.formats.kv import KVFormat
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem, cache_write
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.batch import Batch
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two
from hostler_kernels.runtime.routes import Problem

_QUERIES_AT_ONCE = 256  # bounds the memory for scores


class Expansion(NamedTuple):
    """Scratch memory for the blocks of a quantized cache that a prefill sees."""

    arena: Arena
    blocks: int


@dataclass(frozen=True)
class AttentionProblem(Problem):
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    scale: float  # of the scores
    window: int | None  # a token sees this many, itself included
    max_chunks: int  # in one step
    format: KVFormat | None = None  # of a quantized cache
    has_sinks: bool = False
    draft_depth: int = 0  # in decode, up to this many chunks after a request's first hold its next tokens
    expansion: Expansion | None = None

    def expanding_into(self, arena: Arena, size: int) -> Self:
        """Returns the problem of a prefill that may dequantize its cache into that many bytes."""
        blocks = size // (2 * self.kv_heads * self.block_size * self.head_dim * self.dtype.itemsize)
        return replace(self, expansion=Expansion(arena, blocks)) if self.format and blocks else self

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def write(self) -> CacheWriteProblem:
        """The problem of writing a step's keys and values to this cache."""
        return CacheWriteProblem(
            self.device,
            self.dtype,
            vectors=(2, self.kv_heads),
            head_dim=self.head_dim,
            block_size=self.block_size,
            format=self.format,
        )

    @property
    def max_group(self) -> int:
        """The most heads of one KV head that fit a tile of queries."""
        return 64 if self.head_dim <= 256 else 32

    @property
    def tokens_sharing_keys(self) -> int:
        """How many of a request's tokens fit one tile of queries, which has at most 64 rows and 16 KiB."""
        rows = min(64, 2**14 // (next_power_of_two(self.head_dim) * self.dtype.itemsize))
        return min(1 + self.draft_depth, rows // self.group)


def decode_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    """Fills `out` for the chunks that decode. `queries` and `out` have only their tokens."""
    _attend(problem, queries, out, cache, batch, sinks, chunks=slice(batch.num_decodes))


def write_and_decode(
    problem: AttentionProblem,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    entries: Tensor,
) -> None:
    """Serves a step in which each sequence has one token. It first caches their keys and values.

    `entries` is [tokens, 2, kv_heads, head_dim].
    """
    cache_write(problem.write, entries, cache, batch.slots)
    decode_attention(problem, queries, out, cache, batch, sinks)


def prefill_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    """Fills `out` for the other chunks. `queries` and `out` have all of the step's tokens."""
    _attend(problem, queries, out, cache, batch, sinks, chunks=slice(batch.num_decodes, None))


def _attend(
    problem: AttentionProblem,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    chunks: slice,
) -> None:
    lengths = batch.lengths[chunks].tolist()
    for (request, first, count, _, _), length in zip(batch.plan[chunks].tolist(), lengths, strict=True):
        if request < 0:
            out[first : first + count] = 0
            continue
        blocks = batch.block_table[request, : ceil_div(length, problem.block_size)]
        entries = cache.movedim(0, 2)[:, :, blocks]
        if problem.format:
            entries = problem.format.read(entries, problem.head_dim).to(problem.dtype)
        keys, values = entries.flatten(2, 3)[:, None, :, :length].float()
        for start in range(first, first + count, _QUERIES_AT_ONCE):
            tokens = slice(start, min(start + _QUERIES_AT_ONCE, first + count))
            distances = batch.positions[tokens, None] - torch.arange(length, device=cache.device)
            visible = (distances >= 0) & (distances < (problem.window or length))
            by_head = queries[None, tokens].transpose(1, 2).float()
            out[tokens] = _softmax_attention(by_head, keys, values, visible, problem.scale, sinks)


def _softmax_attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """The vectors are [1, heads or kv_heads, tokens, head_dim], and `visible` is [queries, keys]."""
    mask = visible
    if sinks is not None:
        keys, values = (pad(vectors, (0, 0, 0, 1)) for vectors in (keys, values))
        mask = pad(visible.float().log(), (0, 1)).repeat(len(sinks), 1, 1)
        mask[..., -1] = sinks[:, None]
    result = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)
