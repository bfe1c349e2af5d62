# SPDX-License-Identifier: Apache-2.0
"""Llama and Mistral: GQA and a gated MLP in every layer. Other families of GQA start from `LlamaConfig`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from hostler_api.models.bounds import MAX_HEAD_DIM, Dimension, HeadDim, Positions
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.components.mlp import MLPSpec
from hostler_api.models.components.moe import MoESpec
from hostler_api.models.components.residual import PreNormSpec
from hostler_api.models.config import DecoderConfig, unsupported_config
from hostler_api.models.spec import LayerSpec, ModelSpec


class LlamaConfig(DecoderConfig):
    intermediate_size: Dimension
    head_dim: HeadDim | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types must name every layer")
        return self

    def attention(self) -> GQASpec:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
            raise unsupported_config(
                f"hidden_size over num_attention_heads is {head_dim}, "
                f"but a head's size must be even, and at most {MAX_HEAD_DIM}"
            )
        return GQASpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            rope=self.rope(head_dim),
            softmax_scale=head_dim**-0.5,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def layer(self, attention: GQASpec) -> LayerSpec:
        return LayerSpec(
            mixer=attention,
            ffn=MLPSpec(intermediate_size=self.intermediate_size, bias=self.mlp_bias),
            residual=PreNormSpec(norm_eps=self.rms_norm_eps),
        )

    def windowed_layers(self, attention: GQASpec, window: int | None, first: int = 0) -> list[LayerSpec]:
        """Returns all layers. The window is on those that `layer_types` marks, or else from `first` on."""
        layers = []
        for number in range(self.num_hidden_layers):
            slides = self.layer_types[number] == "sliding_attention" if self.layer_types else number >= first
            layers.append(self.layer(replace(attention, sliding_window=window if slides else None)))
        return layers


class ExpertsConfig(LlamaConfig):
    """The keys of a family that has softmax-routed experts in place of Llama's MLP."""

    num_experts: Dimension | None = Field(
        default=None, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Dimension | None = None

    def moe(self, intermediate_size: int | None, *, renormalize: bool) -> MoESpec:
        top_k = self.num_experts_per_tok
        if not (self.num_experts and intermediate_size and top_k and top_k <= self.num_experts):
            raise unsupported_config(
                f"it has {self.num_experts} experts of width {intermediate_size}, and num_experts_per_tok "
                f"is {top_k}, but all must be set, and the last within the first"
            )
        return MoESpec(
            num_experts=self.num_experts,
            top_k=top_k,
            intermediate_size=intermediate_size,
            renormalize=renormalize,
        )


class _MistralConfig(LlamaConfig):
    num_key_value_heads: Dimension | None = 8
    sliding_window: Positions | None = 4096


def llama(given: Mapping[str, Any]) -> ModelSpec:
    config = LlamaConfig.model_validate(given)
    return config.spec([config.layer(config.attention())] * config.num_hidden_layers)


def mistral(given: Mapping[str, Any]) -> ModelSpec:
    config = _MistralConfig.model_validate(given)
    return config.spec(config.windowed_layers(config.attention(), config.sliding_window))


FAMILIES = {"llama": llama, "mistral": mistral}
