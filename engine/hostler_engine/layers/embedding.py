# SPDX-License-Identifier: Apache-2.0
"""The two ends of a model: the embedding and the head. TP splits both by vocabulary where it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hostler_api import logit_candidates
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.linear import Linear
from hostler_kernels.ops.stages.op import EMBED, LOGITS
from hostler_kernels.ops.stages.reference import EmbedProblem, StageProblem
from hostler_kernels.runtime.kernel import Kernel


def _index_select(ids: Tensor, table: Tensor) -> Tensor:
    return table.index_select(0, ids)


class Embedding:
    """Looks up rows of a table. If ranks divide it, each gives its own, and an all-reduce joins them."""

    def __init__(
        self, ctx: BuildContext, *names: str, lookup: Callable[[Tensor, Tensor], Tensor] = _index_select
    ) -> None:
        self._table = ctx.parameters.register(*names)
        self._lookup = lookup
        weight = self._table.parts[0]
        is_divided = weight.split_axis is not None or weight.member is not None
        self._tp_group = ctx.tp_group if is_divided and ctx.tp_group.world_size > 1 else None

    def __call__(self, ids: Tensor) -> Tensor:
        """[...] -> [..., width]"""
        if not self._tp_group:
            return self._lookup(ids, self._table.value)
        rows_per_rank = self._table.shape[0]
        rows = self._lookup(ids % rows_per_rank, self._table.value)
        is_elsewhere = ids // rows_per_rank != self._tp_group.rank
        return self._tp_group.all_reduce(rows.masked_fill_(is_elsewhere[..., None], 0))

    def beside_zeros(self, ctx: BuildContext) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """Builds the stage that turns [tokens] ids into an empty residual and their rows."""
        problem = EmbedProblem(ctx.device, ctx.dtype, width=self._table.shape[1])
        fused = None if self._tp_group else ctx.library.bind(EMBED, problem, ctx.max_tokens)

        def embed(ids: Tensor) -> tuple[Tensor, Tensor]:
            if fused and fused.has_route(ids.shape[0]):
                return fused(ids, self._table.value)
            rows = self(ids)
            return torch.zeros_like(rows), rows

        return embed


class LMHead:
    """Every rank gets the same bits for every token of the vocabulary, so that all sample alike."""

    def __init__(self, ctx: BuildContext, name: str, *, vocab_size: int, max_rows: int) -> None:
        self._linear = Linear(ctx, name, out_dtype=torch.float32, max_rows=max_rows)
        self.weight = ctx.parameters.register(name)
        self._tp_group = ctx.tp_group
        self._vocab_size = vocab_size
        self._is_replicated = self._linear.out_features == vocab_size
        self._allows_candidates = ctx.exchanges_candidates and not self._is_replicated
        self._into: Kernel[Any, ..., None] | None = None
        if (linear := self._linear.problem) and ctx.tp_group.world_size == 1:
            stage = StageProblem(ctx.device, ctx.dtype, linear, norm=None)
            self._into = ctx.library.bind(LOGITS, stage, max_rows)

    def __call__(self, x: Tensor, linear: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[tokens, hidden_size] -> float32 [tokens, vocab_size]. `linear` stands in for this rank's part."""
        logits = self.shard(x, linear)
        if self._tp_group.world_size == 1:
            return logits
        if self._is_replicated:  # This all-reduce broadcasts rank 0's logits.
            return self._tp_group.all_reduce(logits.zero_() if self._tp_group.rank else logits)
        return self._tp_group.all_gather_columns(logits)

    def fill(self, x: Tensor, out: Tensor) -> None:
        """Writes the logits of [tokens, hidden_size] into a contiguous float32 [tokens, vocab_size]."""
        if self._into and self._into.has_route(x.shape[0]):
            self._into(x, *self._linear.operands, out)
        else:
            torch.mul(self(x), 1, out=out)  # a kernel, where `copy_` would be a graph's memcpy node

    def candidates_pay(self, rows: int) -> bool:
        """Whether `gather_best` is worth using for that many rows."""
        world_size = self._tp_group.world_size
        return self._allows_candidates and logit_candidates.candidates_pay(rows, self._vocab_size, world_size)

    def shard(self, x: Tensor, linear: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[tokens, hidden_size] -> float32 [tokens, this rank's part of the vocabulary]"""
        return (linear or self._linear)(x)

    def gather_best(self, shard: Tensor, out: Tensor) -> Tensor:
        """Fills [tokens, vocab_size] with every rank's best logits, and the rest with -inf.

        A NaN counts as the best, so a broken row stays broken. `out` may overlap `shard`.
        """
        best = shard.topk(logit_candidates.NUM_CANDIDATES, sorted=False)
        message = torch.cat([best.values.view(torch.int32), best.indices.int()], 1)
        by_rank = (len(shard), self._tp_group.world_size, -1)
        bits, tokens = self._tp_group.all_gather_columns(message).view(by_rank).chunk(2, 2)
        indices = tokens.long().clamp_(min=0)  # a collective that gave up leaves negative ones
        out.fill_(-torch.inf).view(by_rank).scatter_(2, indices, bits.view(torch.float32))
        return out
