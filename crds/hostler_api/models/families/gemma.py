# SPDX-License-Identifier: Apache-2.0
"""Gemma 3 and 4: windowed and full GQA, each with its own RoPE, and a norm on both sides of every sublayer.

Gemma 4 adds wider heads for full attention, a factor on each layer's output and, by size, experts or
per-layer embeddings with layers that share a KV cache. A multimodal checkpoint serves as its text model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from hostler_api.models.bounds import MAX_LAYERS, Dimension, HeadDim, Positions
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.components.mlp import MLPSpec
from hostler_api.models.components.moe import MoENames
from hostler_api.models.components.parallel_moe import ParallelMoESpec
from hostler_api.models.components.sandwich_norm import PLESpec, SandwichNormSpec
from hostler_api.models.config import text_config, unsupported_config
from hostler_api.models.families.llama import LlamaConfig
from hostler_api.models.quantization_config import declared_quantization
from hostler_api.models.rope import RopeConfig
from hostler_api.models.spec import CheckpointSpec, LayerSpec, ModelSpec
from hostler_kernels.activation import GELU_TANH, SILU, Activation

_FULL, _SLIDING = "full_attention", "sliding_attention"
_TOWERS = (
    "vision_tower",
    "multi_modal_projector",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
)
_CHECKPOINT = CheckpointSpec(
    renames=(
        (r"^language_model\.(?=model\.|lm_head\.)", ""),
        (r"^(model\.)?language_model\.", "model."),
        (r"\.moe\.experts\.", ".experts."),
        (r"(\.experts\.(?:gate_up|down)_proj)$", r"\1.weight"),
    ),
    ignored_prefixes=tuple(f"{parent}{tower}." for parent in ("", "model.") for tower in _TOWERS),
)
_MOE_NAMES = MoENames(
    module="",
    router="router.proj",
    expert_scales="router.per_expert_scale",
    stacked=("experts.gate_up_proj.weight", "experts.down_proj.weight"),
)
_MOE_INPUT_NORMS = ("pre_feedforward_layernorm.weight", "pre_feedforward_layernorm_2.weight", "router.scale")
_GEMMA4_ROPES: dict[str, dict[str, Any]] = {
    _SLIDING: {"rope_theta": 10_000},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}


class _Config(LlamaConfig):
    """`rope_parameters` is for the layers of full attention."""

    default_partial_rotary_factor: ClassVar[float | None] = 1.0

    hidden_size: Dimension = 2304
    intermediate_size: Dimension = 9216
    num_attention_heads: Dimension = 8
    num_key_value_heads: Dimension = 4
    head_dim: HeadDim = 256
    max_position_embeddings: Positions
    hidden_activation: Literal["gelu_pytorch_tanh", "gelu_new", "silu", "swish"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: Positions | None
    sliding_window_pattern: Dimension = 6
    sliding_rope_parameters: RopeConfig

    @field_validator("dtype")
    @classmethod
    def _as_trained(cls, dtype: str | None) -> str | None:
        """A quantizer may have saved it in float16, which has too little range to be the default."""
        return "bfloat16" if dtype == "float16" else dtype

    @property
    def activation(self) -> Activation:
        return GELU_TANH if self.hidden_activation.startswith("gelu") else SILU

    def layer_type(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer]
        return _SLIDING if (layer + 1) % self.sliding_window_pattern else _FULL

    def typed_attention(self, layer_type: str, head_dim: int, softmax_scale: float) -> GQASpec:
        is_sliding = layer_type == _SLIDING
        return GQASpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=head_dim,
            rope=(self.sliding_rope_parameters if is_sliding else self.rope_parameters).spec(head_dim),
            softmax_scale=softmax_scale,
            sliding_window=self.sliding_window if is_sliding else None,
            qk_norm_eps=self.rms_norm_eps,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )


class _Gemma3Config(_Config):
    vocab_size: Dimension = 262_208
    num_hidden_layers: int = Field(default=26, ge=1, le=MAX_LAYERS)
    sliding_window: Positions | None = 4096
    query_pre_attn_scalar: PositiveFloat = 256
    use_bidirectional_attention: Literal[False] | None = False


class _HeadSizes(BaseModel):
    """What `per_layer_config` may say of a layer."""

    model_config = ConfigDict(extra="forbid")

    head_dim: HeadDim | None = None
    num_key_value_heads: Dimension | None = None


class _Gemma4Config(_Config):
    vocab_size: Dimension = 262_144
    num_hidden_layers: int = Field(default=30, ge=1, le=MAX_LAYERS)
    sliding_window: Positions | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None

    # The heads of full attention, as they are published, or else as `transformers` saves them.
    global_head_dim: HeadDim = 512
    num_global_key_value_heads: Dimension | None = None
    per_layer_config: dict[int, _HeadSizes] | None = None
    attention_k_eq_v: bool = False

    num_kv_shared_layers: int = Field(default=0, ge=0)
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int | None = Field(default=256, ge=0, le=2**16)
    vocab_size_per_layer_input: int | None = Field(default=262_144, ge=0, le=2**24)

    enable_moe_block: bool = False
    num_experts: Dimension | None = None
    top_k_experts: Dimension | None = None
    moe_intermediate_size: Dimension | None = None

    @model_validator(mode="after")
    def _check_shared_layers(self) -> Self:
        if self.num_kv_shared_layers >= self.num_hidden_layers:
            raise ValueError(f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves no cache")
        return self

    def layer_type(self, layer: int) -> str:
        return _FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def own_attention(self, layer: int) -> GQASpec:
        layer_type = self.layer_type(layer)
        values_from_keys = self.attention_k_eq_v and layer_type == _FULL
        sizes = (self.per_layer_config or {}).get(layer, _HeadSizes())
        if "per_layer_config" not in self.model_fields_set and layer_type == _FULL:
            num_kv_heads = self.num_global_key_value_heads if values_from_keys else None
            sizes = _HeadSizes(head_dim=self.global_head_dim, num_key_value_heads=num_kv_heads)
        num_kv_heads = sizes.num_key_value_heads or self.num_key_value_heads
        if self.num_attention_heads % num_kv_heads:
            raise unsupported_config(
                f"layer {layer} has {num_kv_heads} KV heads, which must divide num_attention_heads"
            )
        return replace(
            self.typed_attention(layer_type, sizes.head_dim or self.head_dim, softmax_scale=1),
            num_kv_heads=num_kv_heads,
            norms_values=True,
            values_from_keys=values_from_keys,
        )

    def attentions(self) -> list[GQASpec]:
        """Each of the last `num_kv_shared_layers` reads the cache of the last other layer of its type."""
        num_own = self.num_hidden_layers - self.num_kv_shared_layers
        attentions = [self.own_attention(layer) for layer in range(num_own)]
        sources = {self.layer_type(layer): layer for layer in range(num_own)}
        for layer in range(num_own, self.num_hidden_layers):
            source = sources.get(self.layer_type(layer))
            if source is None or attentions[source] != self.own_attention(layer):
                raise unsupported_config(
                    f"num_kv_shared_layers is {self.num_kv_shared_layers}, "
                    f"but no layer before those has the type and the heads of layer {layer}"
                )
            attentions.append(replace(attentions[source], kv_source=source))
        return attentions

    def ple(self) -> PLESpec | None:
        if not self.hidden_size_per_layer_input:
            return None
        vocab_size = self.vocab_size_per_layer_input or 0
        if vocab_size < self.vocab_size:
            raise unsupported_config(f"vocab_size_per_layer_input is {vocab_size}, which is below vocab_size")
        return PLESpec(
            vocab_size=vocab_size,
            num_layers=self.num_hidden_layers,
            size=self.hidden_size_per_layer_input,
            activation=self.activation,
        )

    def experts_beside(self, mlp: MLPSpec, *, is_padded: bool) -> ParallelMoESpec:
        top_k = self.top_k_experts
        if not (self.num_experts and self.moe_intermediate_size and top_k and top_k <= self.num_experts):
            raise unsupported_config(
                "enable_moe_block needs num_experts, moe_intermediate_size, and top_k_experts within the "
                f"first, but they are {self.num_experts}, {self.moe_intermediate_size} and {top_k}"
            )
        return ParallelMoESpec(
            num_experts=self.num_experts,
            top_k=top_k,
            intermediate_size=self.moe_intermediate_size,
            renormalize=True,
            score_scale=self.hidden_size**-0.5,
            scales_experts=True,
            activation=self.activation,
            names=_MOE_NAMES,
            is_padded=is_padded,
            dense=mlp,
            norm_eps=self.rms_norm_eps,
        )


def _text_keys(given: Mapping[str, Any], default_ropes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the text model's keys, with the RoPE of each layer type under the name that `_Config` reads."""
    keys: dict[str, Any] = {"max_position_embeddings": 131_072} | text_config(given)
    keys.pop("hidden_act", None)  # Gemma reads `hidden_activation`.
    if "text_config" in given:  # The head belongs to the outer model.
        keys["tie_word_embeddings"] = given.get("tie_word_embeddings") is not False
    by_type = keys.get("rope_parameters") or default_ropes
    if not isinstance(by_type, Mapping) or not by_type.keys() & {_FULL, _SLIDING}:
        raise unsupported_config(
            f"rope_parameters is {by_type!r:.100}, but must have a key for each layer type"
        )
    full, sliding, scaling = (
        by_type.get(_FULL) or {},
        by_type.get(_SLIDING) or {},
        keys.get("rope_scaling") or {},
    )
    for own in (full, sliding, scaling):
        if not isinstance(own, Mapping):
            raise unsupported_config(f"a layer type's rope settings are {own!r:.100}, but must be an object")

    def rope(theta: object, settings: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"rope_theta": theta, "original_max_position_embeddings": keys["max_position_embeddings"]}
        return defaults | {key: value for key, value in settings.items() if value is not None}

    if "type" in scaling and "rope_type" not in scaling:  # `transformers` would silently scale nothing.
        raise unsupported_config(f"rope_scaling has the type {scaling['type']!r:.100}, but no rope_type")
    return keys | {
        "rope_scaling": None,
        "rope_parameters": rope(keys.get("rope_theta") or 1_000_000, {**full, **scaling}),
        "sliding_rope_parameters": rope(keys.get("rope_local_base_freq") or 10_000, sliding),
    }


def gemma3(given: Mapping[str, Any]) -> ModelSpec:
    config = _Gemma3Config.model_validate(_text_keys(given, {_FULL: {}}))
    mlp = MLPSpec(intermediate_size=config.intermediate_size, activation=config.activation)
    layers = []
    for number in range(config.num_hidden_layers):
        scale = config.query_pre_attn_scalar**-0.5
        attention = config.typed_attention(config.layer_type(number), config.head_dim, scale)
        residual = SandwichNormSpec(
            layer=number,
            norm_eps=config.rms_norm_eps,
            embedding_scale=config.hidden_size**0.5,
            zero_centered_norms=True,
        )
        layers.append(
            LayerSpec(mixer=replace(attention, zero_centered_norms=True), ffn=mlp, residual=residual)
        )
    return replace(
        config.spec(layers, checkpoint=_CHECKPOINT),
        # In `transformers` only the text model's head has the cap.
        logit_cap=None if "text_config" in given else config.final_logit_softcapping,
        overflows_float16=True,
    )


def gemma4(given: Mapping[str, Any]) -> ModelSpec:
    if given["model_type"].startswith("gemma4_unified"):
        keys = {"sliding_window": 1024, "max_position_embeddings": 262_144} | dict(given)
        keys = _text_keys(keys, _GEMMA4_ROPES) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    else:
        keys = _text_keys(given, _GEMMA4_ROPES)
    config = _Gemma4Config.model_validate(keys | {"sliding_window_pattern": 6})
    quantization = declared_quantization(given)
    # The published experts are 704 wide, which is no whole number of a quantized format's tiles.
    pads_experts = quantization is not None and quantization.format != "exl3"
    residual = SandwichNormSpec(
        layer=0,
        norm_eps=config.rms_norm_eps,
        embedding_scale=config.hidden_size**0.5,
        has_layer_scalar=True,
        ple=config.ple(),
    )
    if config.enable_moe_block:
        residual = replace(residual, ffn_norms=_MOE_INPUT_NORMS)
    layers = []
    unread: list[str] = []  # Published checkpoints keep the keys' and values' weights of every layer.
    for number, attention in enumerate(config.attentions()):
        shares_kv = attention.kv_source is not None
        width = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        mlp = MLPSpec(intermediate_size=width, activation=config.activation)
        ffn = config.experts_beside(mlp, is_padded=pads_experts) if config.enable_moe_block else mlp
        layers.append(LayerSpec(mixer=attention, ffn=ffn, residual=replace(residual, layer=number)))
        if shares_kv:
            unread += (f"model.layers.{number}.self_attn.{side}_" for side in "kv")
    checkpoint = replace(_CHECKPOINT, ignored_prefixes=(*_CHECKPOINT.ignored_prefixes, *unread))
    return replace(config.spec(layers, checkpoint=checkpoint), logit_cap=config.final_logit_softcapping)


FAMILIES = {
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "gemma4_unified": gemma4,
    "gemma4_unified_text": gemma4,
}
