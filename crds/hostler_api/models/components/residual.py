# SPDX-License-Identifier: Apache-2.0
"""How a sublayer reads the residual stream and adds to it: through a pre-norm, or by hyper-connections."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from hostler_api.models.weight import Scope, Weight


@dataclass(frozen=True, kw_only=True)
class ResidualSpec(ABC):
    norm_eps: float
    num_streams: int = 1

    def first_weights(self, scope: Scope) -> Iterable[Weight]:
        """Returns the weights, beside the embedding, that start the stream."""
        return ()

    @abstractmethod
    def layer_weights(
        self, scope: Scope, *, mixer: Iterable[Weight], ffn: Iterable[Weight]
    ) -> Iterable[Weight]:
        """Returns all of a layer's weights: its own, and those of the two sublayers that it surrounds."""

    @abstractmethod
    def final_weights(self, scope: Scope) -> Iterable[Weight]:
        """Returns the weights that turn the last layer's residual into the input of the head."""

    def activations_per_token(self, hidden_size: int) -> int:
        """Returns about how many numbers it holds for a token, beyond what a plain residual does."""
        return 8 * self.num_streams * hidden_size


@dataclass(frozen=True, kw_only=True)
class PreNormSpec(ResidualSpec):
    """x += residual_scale * sublayer(RMSNorm(x)), where x starts as embedding_scale times the embedding."""

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    zero_centered_norms: bool = False  # A norm multiplies by 1 + weight.

    def layer_weights(
        self, scope: Scope, *, mixer: Iterable[Weight], ffn: Iterable[Weight]
    ) -> Iterator[Weight]:
        yield self._norm(scope, "attention_norm", "input_layernorm")
        yield from mixer
        yield self._norm(scope, "feed_forward_norm", "post_attention_layernorm")
        yield from ffn

    def final_weights(self, scope: Scope) -> Iterator[Weight]:
        yield self._norm(scope, "final_norm", "norm")

    def activations_per_token(self, hidden_size: int) -> int:
        return 0

    def _norm(self, scope: Scope, name: str, module: str) -> Weight:
        return scope.norm(name, module, scope.hidden_size, zero_centered=self.zero_centered_norms)


@dataclass(frozen=True, kw_only=True)
class MHCSpec(ResidualSpec):
    """DeepSeek's manifold-constrained hyper-connections (mHC). A doubly stochastic matrix mixes streams."""

    sinkhorn_iters: int
    hc_eps: float
    norm_modules: tuple[str, str] = (
        "attn_norm",
        "ffn_norm",
    )  # Before the two sublayers.
    ends_in_mean: bool = False  # The head reads the streams' mean, and not a learned mix.

    def layer_weights(
        self, scope: Scope, *, mixer: Iterable[Weight], ffn: Iterable[Weight]
    ) -> Iterator[Weight]:
        yield from self._connection(scope, "attention", "hc_attn", self.norm_modules[0], writes=True)
        yield from self._connection(scope, "feed_forward", "hc_ffn", self.norm_modules[1], writes=True)
        yield from mixer
        yield from ffn

    def final_weights(self, scope: Scope) -> Iterable[Weight]:
        if self.ends_in_mean:
            return [scope.norm("final_norm", "norm", scope.hidden_size)]
        return self._connection(scope, "final", "hc_head", "norm", writes=False)

    def _connection(self, scope: Scope, name: str, stem: str, norm: str, *, writes: bool) -> Iterator[Weight]:
        """Each stream has a score for reading. For writing it has another, and one for each stream's mix."""
        num_scores = self.num_streams * (2 + self.num_streams) if writes else self.num_streams
        yield scope.float32(
            f"{name}_scores", f"{stem}_fn", (num_scores, self.num_streams * scope.hidden_size)
        )
        yield scope.float32(f"{name}_bases", f"{stem}_base", (num_scores,))
        yield scope.float32(f"{name}_scales", f"{stem}_scale", (3 if writes else 1,))
        yield scope.norm(f"{name}_norm", norm, scope.hidden_size)


@dataclass(frozen=True, kw_only=True)
class GatedHCSpec(ResidualSpec):
    """Qwen's hyper-connections. A low-rank gate weighs each value of each stream, and streams never mix."""

    gate_lora_rank: int

    def layer_weights(
        self, scope: Scope, *, mixer: Iterable[Weight], ffn: Iterable[Weight]
    ) -> Iterator[Weight]:
        yield from self._connection(scope.inside("attn_hyper_connection", prefix="attention_"), writes=True)
        yield from mixer
        yield from self._connection(scope.inside("mlp_hyper_connection", prefix="feed_forward_"), writes=True)
        yield from ffn

    def final_weights(self, scope: Scope) -> Iterator[Weight]:
        return self._connection(scope.inside("hyper_connection_mixer", prefix="final_"), writes=False)

    def _connection(self, scope: Scope, *, writes: bool) -> Iterator[Weight]:
        width = self.num_streams * scope.hidden_size
        yield scope.norm("norm", "hc_norm", width, zero_centered=True)
        yield scope.replicated("mix_down", "input_mix_weight_down", self.gate_lora_rank, width)
        up = scope.replicated("mix_up", "input_mix_weight_up", width, self.gate_lora_rank)
        yield replace(up, held_as="plain")
        if writes:
            feed = scope.replicated("feed", "block_inject_weight", self.num_streams, width)
            yield feed.fused_after(self.gate_lora_rank)
