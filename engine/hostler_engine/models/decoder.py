# SPDX-License-Identifier: Apache-2.0
"""A decoder-only model: embed, run the layers, norm, and project to logits."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hostler_api.models.spec import ModelSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding, LMHead
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.interfaces import Features
from hostler_engine.models.decoder_layer import DecoderLayer, HiddenStates, residual_stream
from hostler_engine.models.mtp import MTPLayer

LOGIT_ROWS = 256  # The head takes this many tokens at once, or a step's decodes and drafts if those are more.


class Decoder:
    """A range of a model's layers, built from one TP rank's shard of the spec.

    Only the first range can `embed`. Only the last has `features`, `logits` and `mtp`.
    """

    def __init__(self, ctx: BuildContext, spec: ModelSpec, layers: range) -> None:
        self._spec = spec
        self._dtype = ctx.dtype
        self._stream = residual_stream(ctx, spec.layers[-1].residual, spec.hidden_size)
        self._is_last = layers.stop == spec.num_layers
        mtp = spec.active_mtp if self._is_last else None
        if layers.start == 0 or mtp:
            self._embedding = Embedding(ctx, "embedding")
        if layers.start == 0:
            self._start = self._stream.start(self._embedding)
        if self._is_last:
            self.head = LMHead(
                ctx,
                "embedding" if spec.tied_head else "head",
                vocab_size=spec.vocab_size,
                max_rows=max(LOGIT_ROWS, ctx.max_logit_rows),
                scale=spec.logit_scale,
                cap=spec.logit_cap,
            )
        self._layers = [DecoderLayer(ctx, spec, number) for number in layers]
        if self._is_last:
            self._final_norm = self._stream.final_norm("final")
        if mtp:
            self.mtp = MTPLayer(ctx, spec, mtp, self._embedding)

    def embed(self, token_ids: Tensor) -> HiddenStates:
        return HiddenStates(self._start(token_ids))

    def __call__(self, hidden: HiddenStates, batch: ForwardBatch) -> HiddenStates:
        for layer in self._layers:
            hidden = layer(hidden, batch)
        return hidden if self._is_last else hidden._replace(residual=self._stream.settled(hidden.residual))

    def features(self, hidden: HiddenStates) -> Features:
        return self._final_norm(hidden.residual)

    def logits(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, hidden_size] -> float32 [tokens, vocab_size], or the same numbers in the shape of `out`"""
        if out is None:
            return self.head(features)
        self.head(features, out.view(len(features), -1))
        return out

    def start_logits(self, features: Tensor, out: Tensor) -> Tensor | None:
        """Fills `out` as `logits` does, unless the ranks could exchange only their best logits.

        It then returns this rank's shard, which lies in `out`, and leaves the choice to `end_logits`.
        """
        if not self.head.candidates_pay(len(features)):
            self.logits(features, out)
            return None
        shape = (len(features), self.head.shard_size)
        return self.head.shard(features, out.view(-1)[: math.prod(shape)].view(shape))

    def end_logits(self, shard: Tensor, out: Tensor, *, best_only: bool) -> None:
        if best_only:
            self.head.gather_best(shard, out)
            return
        # A row of `out` covers only the shard's later rows, so the last go first.
        for first in reversed(range(0, len(shard), LOGIT_ROWS)):
            rows = slice(first, first + LOGIT_ROWS)
            self.head.gather_all(shard[rows], out[rows])

    def draft_logits(self, features: Tensor, linear: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Returns `logits`, or only each rank's best of them, since any token will do as a draft."""
        if not self.head.candidates_pay(len(features)):
            return self.head(features, linear=linear)
        shard = self.head.shard(features, linear=linear)
        return self.head.gather_best(shard, shard.new_empty(len(shard), self._spec.vocab_size))

    def input_specs(self, layer: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Returns one token's shape, and the dtype, of each tensor of the hidden states before a layer."""
        specs = [(shape, self._dtype) for shape in self._stream.shapes]
        topk = self._spec.topk_after(layer - 1) if layer else 0
        return [*specs, ((topk,), torch.int32)] if topk else specs

    def hidden_from(self, tensors: Sequence[Tensor]) -> HiddenStates:
        """The inverse of `HiddenStates.tensors`, for what an earlier pipeline stage sent."""
        count = len(self._stream.shapes)
        return HiddenStates(tuple(tensors[:count]), *tensors[count:])
