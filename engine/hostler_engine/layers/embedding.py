# SPDX-License-Identifier: Apache-2.0
"""The two ends of a model: the embedding and the head. TP splits both by vocabulary where it can."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hostler_api import logit_candidates
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.linear import Linear
from hostler_kernels.ops.attention.indexer.op import INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import TopKProblem
from hostler_kernels.ops.model_ends.op import OFFER_LOGITS, PLACE_LOGITS, SPREAD_LOGITS
from hostler_kernels.ops.model_ends.reference import BestLogitsProblem, LogitsProblem
from hostler_kernels.ops.stages.op import EMBED, LOGITS
from hostler_kernels.ops.stages.reference import EmbedProblem, StageProblem, embed
from hostler_kernels.runtime.kernel import Kernel


class RowLookup:
    """Rows of a table in device memory, through the stage if it has a route."""

    def __init__(self, ctx: BuildContext, problem: EmbedProblem) -> None:
        self._fused = ctx.library.bind(EMBED, problem, ctx.max_tokens)

    def __call__(
        self, ids: Tensor, table: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        if self._fused.has_route(len(ids)):
            return self._fused(ids, table, positions)
        return embed(self._fused.problem, ids, table, positions)


class Embedding:
    """Looks up rows of a table. If ranks divide it, each gives its own, and an all-reduce joins them."""

    def __init__(self, ctx: BuildContext, *names: str) -> None:
        self._table = ctx.parameters.register(*names)
        num_rows, width = self._table.shape
        weight = self._table.parts[0]
        is_divided = weight.split_axis is not None or weight.member is not None
        self._tp_group = ctx.tp_group if is_divided else ProcessGroup()
        first = self._tp_group.rank * num_rows
        shard = range(first, first + num_rows) if self._tp_group.world_size > 1 else None
        self._problem = EmbedProblem(ctx.device, ctx.dtype, width, shard, with_zeros=False)

    def through(self, lookup: Callable[[Tensor, Tensor], Tensor], ids: Tensor) -> Tensor:
        """[...] -> [..., width], by another operator's `lookup` of this rank's ids in its table."""
        if self._problem.shard is None:
            return lookup(ids, self._table.value)
        rows_per_rank = self._table.shape[0]
        rows = lookup(ids % rows_per_rank, self._table.value)
        is_elsewhere = ids // rows_per_rank != self._tp_group.rank
        return self._tp_group.all_reduce(rows.masked_fill_(is_elsewhere[..., None], 0))

    def beside_zeros(
        self, ctx: BuildContext, *, masks_first_token: bool = False
    ) -> Callable[..., tuple[Tensor, Tensor]]:
        """Builds what turns [tokens] ids and positions into an empty residual, and the ids' rows."""
        lookup = RowLookup(ctx, replace(self._problem, with_zeros=True, masks_first_token=masks_first_token))

        def embed_beside_zeros(ids: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
            zeros, rows = lookup(ids, self._table.value, positions if masks_first_token else None)
            assert zeros is not None
            return zeros, self._tp_group.all_reduce(rows)

        return embed_beside_zeros

    def in_copies(self, ctx: BuildContext, copies: int) -> Callable[[Tensor], Tensor]:
        """Builds what turns [tokens] ids into [tokens, copies, width]."""
        if self._problem.shard is None:
            lookup = RowLookup(ctx, replace(self._problem, copies=copies))
            return lambda ids: lookup(ids, self._table.value)[1].unflatten(1, (copies, -1))
        # The ranks exchange one copy, in which the tokens then look themselves up.
        own_rows = RowLookup(ctx, self._problem)
        repeat = RowLookup(ctx, replace(self._problem, shard=None, copies=copies))
        indices = torch.arange(ctx.max_tokens, dtype=torch.int32, device=ctx.device.torch_device)

        def embed_in_copies(ids: Tensor) -> Tensor:
            rows = self._tp_group.all_reduce(own_rows(ids, self._table.value)[1])
            return repeat(indices[: len(ids)], rows)[1].view(len(ids), copies, -1)

        return embed_in_copies


class BestLogits:
    """The exchange of each rank's best logits. A NaN counts as the best, so a broken row stays broken."""

    def __init__(self, ctx: BuildContext, *, width: int, max_rows: int) -> None:
        self._tp_group = ctx.tp_group
        count = logit_candidates.NUM_CANDIDATES
        # An indexer's top-k finds them. In one request whose only page is the shard, a slot is an index.
        top_k = TopKProblem(ctx.device, ctx.dtype, top_k=count, page_size=width)
        self._top_k = ctx.library.bind(INDEX_TOPK, top_k, max_rows)
        self._zeros = torch.zeros(max_rows, dtype=torch.int32, device=ctx.device.torch_device)
        self._widths = torch.full_like(self._zeros, width)
        problem = BestLogitsProblem(ctx.device, ctx.dtype, ctx.tp_group.world_size, width, count)
        self._offer = ctx.library.bind(OFFER_LOGITS, problem, max_rows)
        self._spread = ctx.library.bind(SPREAD_LOGITS, problem, max_rows)

    def __call__(self, shard: Tensor, out: Tensor) -> Tensor:
        """Takes [tokens, width], and fills [tokens, vocab_size], which may overlap it."""
        rows = len(shard)
        best = self._top_k(shard, self._zeros[None, :1], self._zeros[:rows], self._widths[:rows])
        self._spread(self._tp_group.all_gather(self._offer(shard, best)).transpose(0, 1), out)
        return out


class LMHead:
    """Every rank gets the same bits for every token of the vocabulary, so that all sample alike.

    Its logits are float32, and have their `scale` and `cap`. An `out` is contiguous.
    """

    def __init__(
        self, ctx: BuildContext, name: str, *, vocab_size: int, max_rows: int, scale: float, cap: float | None
    ) -> None:
        self._linear = Linear(ctx, name, out_dtype=torch.float32, max_rows=max_rows)
        self.weight = ctx.parameters.register(name)
        self._tp_group = ctx.tp_group
        self._vocab_size = vocab_size
        self.shard_size = self._linear.out_features
        self._is_replicated = self.shard_size == vocab_size
        self._allows_candidates = ctx.exchanges_candidates and not self._is_replicated
        self._is_scaled = scale != 1 or bool(cap)
        self._into: Kernel[Any, ..., None] | None = None
        if (linear := self._linear.problem) and not self._is_scaled:
            stage = StageProblem(ctx.device, ctx.dtype, linear, norm=None)
            self._into = ctx.library.bind(LOGITS, stage, max_rows)
        own = LogitsProblem(ctx.device, ctx.dtype, ranks=1, width=self.shard_size, scale=scale, cap=cap)
        self._scale = ctx.library.bind(PLACE_LOGITS, own, max_rows)
        if not self._is_replicated:
            gathered = LogitsProblem(ctx.device, ctx.dtype, ctx.tp_group.world_size, self.shard_size)
            self._place = ctx.library.bind(PLACE_LOGITS, gathered, max_rows)
        if self.candidates_pay(max_rows):
            self._best = BestLogits(ctx, width=self.shard_size, max_rows=max_rows)

    def __call__(
        self, x: Tensor, out: Tensor | None = None, linear: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """[tokens, hidden_size] -> [tokens, vocab_size]. `linear` stands in for this rank's part."""
        if self._tp_group.world_size == 1:
            return self.shard(x, out, linear)
        if self._is_replicated:  # This all-reduce broadcasts rank 0's logits.
            logits = (linear or self._linear)(x)
            return self._scaled(
                self._tp_group.all_reduce(logits.zero_() if self._tp_group.rank else logits), out
            )
        shard = self.shard(x, None, linear)
        return self.gather_all(shard, shard.new_empty(len(x), self._vocab_size) if out is None else out)

    def shard(
        self, x: Tensor, out: Tensor | None = None, linear: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """[tokens, hidden_size] -> [tokens, this rank's part of the vocabulary]"""
        if out is not None and linear is None and self._into and self._into.has_route(len(x)):
            self._into(x, *self._linear.operands, out)
            return out
        return self._scaled((linear or self._linear)(x), out)

    def _scaled(self, logits: Tensor, out: Tensor | None) -> Tensor:
        if out is None and not self._is_scaled:
            return logits
        out = logits if out is None else out
        self._scale(logits[:, None], out)
        return out

    def gather_all(self, shard: Tensor, out: Tensor) -> Tensor:
        """Fills [tokens, vocab_size] with every rank's logits. `out` may overlap `shard`."""
        self._place(self._tp_group.all_gather(shard).transpose(0, 1), out)
        return out

    def candidates_pay(self, rows: int) -> bool:
        """Whether `gather_best` is worth using for that many rows."""
        world_size = self._tp_group.world_size
        return self._allows_candidates and logit_candidates.candidates_pay(rows, self._vocab_size, world_size)

    def gather_best(self, shard: Tensor, out: Tensor) -> Tensor:
        """Fills [tokens, vocab_size] with every rank's best logits, and the rest with -inf."""
        return self._best(shard, out)
