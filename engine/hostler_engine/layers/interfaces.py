# SPDX-License-Identifier: Apache-2.0
"""What a decoder layer asks of its parts: the mixer, the feed-forward network and the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.fp8_readers import FP8Reader
from hostler_engine.layers.stage import Stage

# The residual stream between two sublayers, in the form that its `ResidualStream` chooses.
Residual = tuple[Tensor, ...]


class MixerOutput(NamedTuple):
    out: Tensor  # [tokens, hidden_size]
    topk_indices: Tensor | None = None  # [tokens, topk]: the slots that it read, if later layers can too.
    is_summed: bool = False  # It has all-reduced `out`, although the stream takes partial sums.


class Mixer(Protocol):
    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        """`topk_indices` is an earlier layer's choice of slots, for a mixer that is to reuse it."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor: ...


class StartsWithStage:
    """A mixer or feed-forward network whose `x` may be any `StageInput`."""

    stage: Stage


# `Connection.pre`, but the input is in whichever form its sublayer takes.
Entry = Callable[[Residual], tuple[Any, tuple[Tensor, ...]]]


class Connection(Protocol):
    """The residual connection around one sublayer."""

    def pre(self, residual: Residual) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the sublayer's normed input, and what `post` needs."""

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        """Returns the residual stream with the sublayer's output in it."""


class Features(NamedTuple):
    for_head: Tensor  # [tokens, hidden_size]
    for_draft: Tensor  # The hidden state that the draft layer starts from.


Start = Callable[[Tensor], Residual]  # It takes the ids of [tokens].


class FinalNorm(Protocol):
    def __call__(self, residual: Residual) -> Features: ...


class ResidualStream(ABC):
    """One kind of residual stream. It says what a `Residual` holds, and builds the layers that read it."""

    # The last layer may go on with only the tokens whose logits are wanted, once its mixer has run.
    can_drop_tokens: ClassVar[bool] = False
    # A layer registers its mixer's weights before those of the connection around it.
    registers_mixer_first: ClassVar[bool] = False
    # Under TP the sublayers return partial sums, which the next `connection_after_sublayer` all-reduces.
    takes_partial_sums: ClassVar[bool] = False

    @property
    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]:
        """One token's shape in each tensor of a `Residual`."""

    @abstractmethod
    def start(self, embedding: Embedding) -> Start:
        """Builds what makes the first layer's `Residual`."""

    @abstractmethod
    def from_hidden(self, hidden: Tensor, zeros: Tensor) -> Residual:
        """Starts the stream from a tensor like `Features.for_draft`. `zeros` is [tokens, hidden_size]."""

    def settled(self, residual: Residual) -> Residual:
        """Returns it in the form of `shapes`, for a reader that is not the next connection."""
        return residual

    @abstractmethod
    def connection(self, name: str, *, follows_embedding: bool = False) -> Connection: ...

    def connection_after_sublayer(self, name: str) -> Connection:
        """Builds a connection that is not the first since `start` or `from_hidden`."""
        return self.connection(name)

    def feed(self, connection: Connection, readers: Sequence[FP8Reader]) -> None:
        """Tells a connection which products read its result. Unless it rounds to FP8 for them, they do."""
        return

    def entry(self, connection: Connection, sublayer: Mixer | FeedForward) -> Entry:
        """Returns what a layer calls in place of `connection.pre`, for that sublayer."""
        return connection.pre

    @abstractmethod
    def final_norm(self, name: str) -> FinalNorm: ...
