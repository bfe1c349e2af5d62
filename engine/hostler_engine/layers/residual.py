# SPDX-License-Identifier: Apache-2.0
"""The plain pre-norm residual: x += sublayer(RMSNorm(x)).

The add is fused into the next norm. So a `Residual` is two tensors of [tokens, hidden_size]: the stream, and
an update that has yet to be added to it. Under TP a sublayer's update has yet to be all-reduced too.
For a few tokens, both the add and the norm are left to the sublayer's first stage.
"""

from collections.abc import Sequence

from torch import Tensor

from hostler_api.models.components.residual import PreNormSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.fp8_readers import FP8Reader
from hostler_engine.layers.interfaces import (
    Connection,
    Entry,
    Features,
    FeedForward,
    FinalNorm,
    Mixer,
    Residual,
    ResidualStream,
    Start,
    StartsWithStage,
)
from hostler_engine.layers.norm import AddRMSNorm
from hostler_engine.layers.stage import StageInput


class DeferredAddStream(ResidualStream):
    """A stream whose connections add the previous sublayer's output as they norm the next one's input."""

    can_drop_tokens = True
    _ctx: BuildContext

    def start(self, embedding: Embedding) -> Start:
        return embedding.beside_zeros(self._ctx)

    def from_hidden(self, hidden: Tensor, zeros: Tensor) -> Residual:
        return zeros, hidden

    def final_norm(self, name: str) -> FinalNorm:
        connection = self.connection_after_sublayer(name)

        def features(residual: Residual) -> Features:
            normed, _ = connection.pre(residual)
            return Features(for_head=normed, for_draft=normed)

        return features


class PreNormStream(DeferredAddStream):
    takes_partial_sums = True

    def __init__(self, ctx: BuildContext, spec: PreNormSpec, hidden_size: int) -> None:
        self._ctx = ctx
        self._spec = spec
        self._hidden_size = hidden_size

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self._hidden_size,), (self._hidden_size,)]

    def connection(self, name: str, *, follows_embedding: bool = False) -> Connection:
        scale = self._spec.embedding_scale if follows_embedding else self._spec.residual_scale
        return self._connection(name, scale, all_reduce=False)

    def connection_after_sublayer(self, name: str) -> Connection:
        return self._connection(name, self._spec.residual_scale, all_reduce=True)

    def _connection(self, name: str, scale: float, *, all_reduce: bool) -> Connection:
        return _PreNorm(
            AddRMSNorm(
                self._ctx,
                f"{name}_norm",
                eps=self._spec.norm_eps,
                scale=scale,
                zero_centered=self._spec.zero_centered_norms,
                all_reduce=all_reduce,
            )
        )

    def feed(self, connection: Connection, readers: Sequence[FP8Reader]) -> None:
        assert isinstance(connection, _PreNorm)
        connection.add_norm.feed(self._ctx, readers)

    def entry(self, connection: Connection, sublayer: Mixer | FeedForward) -> Entry:
        assert isinstance(connection, _PreNorm)
        if not isinstance(sublayer, StartsWithStage):
            return connection.pre
        stage = sublayer.stage
        connection.add_norm.offer_to(stage)

        def pre(residual: Residual) -> tuple[StageInput, tuple[Tensor, ...]]:
            stream, update = residual
            if not stage.takes_pending_norm(update.shape[0]):
                return connection.pre(residual)
            pending = connection.add_norm.pending(stream, update)
            return pending, (pending.tensors.summed,)

        return pre


class _PreNorm:
    def __init__(self, add_norm: AddRMSNorm) -> None:
        self.add_norm = add_norm

    def pre(self, residual: Residual) -> tuple[Tensor, tuple[Tensor, ...]]:
        stream, update = residual
        return self.add_norm(stream, update), (stream,)

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        return saved[0], out
