# SPDX-License-Identifier: Apache-2.0
"""The description of a decoder with grouped-query attention and gated feed-forward layers or experts."""

from collections.abc import Iterator
from dataclasses import dataclass

from hostler_api.kv_cache_settings import KVDType
from hostler_api.models.quantization import Quantization
from hostler_api.models.rotary import Rotary
from hostler_api.models.weight import Role, Stored, Weight


@dataclass(frozen=True, kw_only=True)
class Mixture:
    experts: int
    top_k: int
    width: int
    renormalize: bool  # the chosen experts' shares add up to 1
    layers: frozenset[int]
    stacked: bool  # the checkpoint has Granite's two tensors a layer, rather than three an expert


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a page table. An entry holds one token's keys and values; ranks split the heads."""

    layers: int
    kv_heads: int
    head_dim: int

    def block_shape(self, block_size: int, ranks: int = 1, dtype: KVDType = "auto") -> tuple[int, ...]:
        """In numbers, or where `dtype` names a format, in bytes."""
        size = self.head_dim
        entry = {"auto": size, "fp8": size + 4, "nvfp4": size // 2 + size // 16 + 4}[dtype]
        return (self.layers, 2, self.kv_heads // ranks, block_size, entry)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    family: str
    stored_dtype: str | None
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    width: int  # of a dense feed-forward layer
    norm_epsilon: float
    rotary: Rotary
    tied_head: bool
    attention_scale: float
    windows: tuple[int | None, ...]  # tokens that each layer looks back over, its own included
    biased: frozenset[str] = frozenset()  # projections, such as "q"
    qk_norm: bool = False
    mixture: Mixture | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    quantization: Quantization | None = None

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return (CacheGroup(self.layers, self.kv_heads, self.head_dim),)

    def mixture_at(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    def usual_quantization(self, weight: Weight) -> Quantization | None:
        """With no tensors to ask."""
        if self.quantization and self.quantization.slices and not weight.stored.slices:
            return None
        return self.quantization if weight.is_layer_product else None

    def weights(self) -> Iterator[Weight]:
        table = (self.vocab_size, self.hidden_size)
        yield _whole("embedding", "model.embed_tokens.weight", table, "embedding")
        for layer in range(self.layers):
            yield from self._attention(layer)
            yield from self._feed_forward(layer)
        yield _whole("final_norm", "model.norm.weight", (self.hidden_size,), "norm")
        if not self.tied_head:
            yield _whole("head", "lm_head.weight", table, "projection")

    def _attention(self, layer: int) -> Iterator[Weight]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield _norm(layer, "attention_norm", "input_layernorm", hidden)
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield from self._projection(layer, "self_attn", part, (rows, hidden), "projection")
        yield from self._projection(layer, "self_attn", "o", (hidden, queries), "output")
        if self.qk_norm:
            yield _norm(layer, "q_norm", "self_attn.q_norm", self.head_dim)
            yield _norm(layer, "k_norm", "self_attn.k_norm", self.head_dim)

    def _feed_forward(self, layer: int) -> Iterator[Weight]:
        yield _norm(layer, "feed_forward_norm", "post_attention_layernorm", self.hidden_size)
        if mixture := self.mixture_at(layer):
            yield from _experts(layer, mixture, self.hidden_size, self.quantization)
            return
        for part in ("gate", "up"):
            yield from self._projection(layer, "mlp", part, (self.width, self.hidden_size), "projection")
        yield from self._projection(layer, "mlp", "down", (self.hidden_size, self.width), "output")

    def _projection(
        self, layer: int, module: str, part: str, shape: tuple[int, int], role: Role
    ) -> Iterator[Weight]:
        stem = f"model.layers.{layer}.{module}.{part}_proj"
        yield _whole(f"{layer}.{part}", f"{stem}.weight", shape, role, -1 if role == "output" else -2)
        if part in self.biased:
            split = None if role == "output" else -1
            yield _whole(f"{layer}.{part}.bias", f"{stem}.bias", shape[:1], "bias", split)


def _whole(name: str, stored: str, shape: tuple[int, ...], role: Role, split: int | None = None) -> Weight:
    return Weight(name, shape, role, Stored(stored, shape), split)


def _norm(layer: int, name: str, module: str, size: int) -> Weight:
    return _whole(f"{layer}.{name}", f"model.layers.{layer}.{module}.weight", (size,), "norm")


def _experts(
    layer: int, mixture: Mixture, hidden: int, quantization: Quantization | None
) -> Iterator[Weight]:
    count, width = mixture.experts, mixture.width
    stem = f"model.layers.{layer}.{'block_sparse_moe' if mixture.stacked else 'mlp'}"
    router = f"{stem}.router.layer.weight" if mixture.stacked else f"{stem}.gate.weight"
    if mixture.stacked and not (
        quantization and quantization.format == "exl3"
    ):  # a trellis cannot be stacked
        gate, up = (
            Stored(f"{stem}.input_linear.weight", (count, 2 * width, hidden), at) for at in (0, width)
        )
        down = Stored(f"{stem}.output_linear.weight", (count, hidden, width))
    else:
        sliced = quantization.slices if quantization else None
        slices = sliced.count if sliced and sliced.covers(layer) else 0
        gate, up, down = (
            Stored(f"{stem}.experts.{{expert}}.{part}_proj.weight", shape, slices=slices)
            for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width)))
        )
    yield _whole(f"{layer}.router", router, (count, hidden), "projection")
    yield Weight(f"{layer}.gate", (count, width, hidden), "projection", gate, -2)
    yield Weight(f"{layer}.up", (count, width, hidden), "projection", up, -2)
    yield Weight(f"{layer}.down", (count, hidden, width), "output", down, -1)
