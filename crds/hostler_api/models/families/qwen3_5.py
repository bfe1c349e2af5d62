# SPDX-License-Identifier: Apache-2.0
"""Qwen3.5, 3.6 and 3.8-27B: Gated DeltaNet between layers of gated GQA, with an MLP or experts, and MTP.

Only the text model runs. For text, the three axes of its M-RoPE are one. Qwen4 builds on these configs.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from hostler_api.models.bounds import Dimension, HeadDim
from hostler_api.models.components.base import FeedForwardSpec
from hostler_api.models.components.delta_net import GatedDeltaNetSpec
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.components.mlp import MLPSpec
from hostler_api.models.components.moe import STACKED_EXPERTS, STACKED_RENAME, MoENames, MoESpec
from hostler_api.models.components.residual import PreNormSpec
from hostler_api.models.config import DecoderConfig, text_config
from hostler_api.models.spec import CheckpointSpec, LayerSpec, ModelSpec, MTPModules, MTPSpec

_AttentionType = Literal["full_attention", "indexed_attention", "qwen_sparse_attention"]

# They make a multimodal checkpoint's names those of its text model, and give stacked experts a suffix.
TEXT_RENAMES = ((r"model\.language_model\.", "model."), STACKED_RENAME)
MTP_MODULES = MTPModules(
    layer="mtp.layers.0",
    final="mtp",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projections=("mtp.fc",),
)


class HybridConfig(DecoderConfig):
    """The keys of a Qwen model whose layers are Gated DeltaNet or attention."""

    head_dim: HeadDim = 256
    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", _AttentionType]] | None = None
    full_attention_interval: Dimension = 4
    linear_conv_kernel_dim: int = Field(default=4, ge=1, le=16)
    linear_key_head_dim: Dimension = 128
    linear_value_head_dim: Dimension = 128
    linear_num_key_heads: Dimension = 16
    linear_num_value_heads: Dimension = 32
    output_gate_type: Literal["sigmoid", "silu", "swish"] | None = None
    mtp_num_hidden_layers: int | None = Field(
        default=0, ge=0, le=16, validation_alias=AliasChoices("mtp_num_hidden_layers", "num_mtp_layers")
    )
    mtp_layer_types: list[_AttentionType] | None = None
    mtp_use_dedicated_embeddings: Literal[False] = False

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def delta_net(self) -> GatedDeltaNetSpec:
        return GatedDeltaNetSpec(
            num_k_heads=self.linear_num_key_heads,
            num_v_heads=self.linear_num_value_heads,
            k_head_dim=self.linear_key_head_dim,
            v_head_dim=self.linear_value_head_dim,
            conv_kernel_size=self.linear_conv_kernel_dim,
            norm_eps=self.rms_norm_eps,
            output_gate="sigmoid" if self.output_gate_type == "sigmoid" else "silu",
            pairs_projections=True,
        )

    def checkpoint(self, ffn: FeedForwardSpec) -> CheckpointSpec:
        """Returns the tensors' names. The first draft layer makes every draft, so later ones are ignored."""
        later_drafts = (f"mtp.layers.{number}." for number in range(1, self.mtp_num_hidden_layers or 0))
        return CheckpointSpec(
            renames=TEXT_RENAMES,
            ignored_prefixes=("model.visual.", *later_drafts),
            draft_prefixes=("mtp.",),
            nvfp4_is_experts_only=isinstance(ffn, MoESpec),
        )

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types names {len(self.layer_types)} layers, but must name every layer")
        if all(map(self.is_linear, range(self.num_hidden_layers))):
            raise ValueError("layer_types must have a layer of attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_key_heads is {self.linear_num_key_heads}, but must divide linear_num_value_heads"
            )
        return self


class DenseKeys(DecoderConfig):
    num_key_value_heads: Dimension = 4
    intermediate_size: Dimension = 12288

    def feed_forward(self) -> MLPSpec:
        return MLPSpec(intermediate_size=self.intermediate_size)


class ExpertKeys(DecoderConfig):
    num_key_value_heads: Dimension = 2
    num_experts: Dimension
    num_experts_per_tok: Dimension
    moe_intermediate_size: Dimension = 512
    shared_expert_intermediate_size: Dimension = 512
    norm_topk_prob: bool = True

    def feed_forward(self) -> MoESpec:
        return MoESpec(
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            shared_intermediate_size=self.shared_expert_intermediate_size,
            gates_shared_expert=True,
            names=MoENames(shared_expert="shared_expert", stacked=STACKED_EXPERTS),
        )

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.num_experts_per_tok}, which is over num_experts")
        return self


class _Config(HybridConfig):
    default_partial_rotary_factor: ClassVar[float | None] = 0.25

    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None


class _DenseConfig(DenseKeys, _Config):
    pass


class _MoEConfig(ExpertKeys, _Config):
    num_experts: Dimension = 256
    num_experts_per_tok: Dimension = 8
    norm_topk_prob: Literal[True] = True


def qwen3_5(given: Mapping[str, Any]) -> ModelSpec:
    return _model(_DenseConfig.model_validate(text_config(given)))


def qwen3_5_moe(given: Mapping[str, Any]) -> ModelSpec:
    return _model(_MoEConfig.model_validate(text_config(given)))


def _model(config: _DenseConfig | _MoEConfig) -> ModelSpec:
    attention = GQASpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rope=config.rope(config.head_dim),
        softmax_scale=config.head_dim**-0.5,
        qk_norm_eps=config.rms_norm_eps,
        zero_centered_norms=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        output_gate=True,
    )
    residual = PreNormSpec(norm_eps=config.rms_norm_eps, zero_centered_norms=True)
    attention_layer = LayerSpec(mixer=attention, ffn=config.feed_forward(), residual=residual)
    linear_layer = replace(attention_layer, mixer=config.delta_net())
    mtp = MTPSpec(
        layer=attention_layer,
        modules=MTP_MODULES,
        join="concat",
        norm_eps=config.rms_norm_eps,
        zero_centered_norms=True,
        masks_first_token=False,
    )
    return config.spec(
        (linear_layer if config.is_linear(n) else attention_layer for n in range(config.num_hidden_layers)),
        mtp=mtp if config.mtp_num_hidden_layers else None,
        checkpoint=config.checkpoint(attention_layer.ffn),
    )


FAMILIES = {
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
}
