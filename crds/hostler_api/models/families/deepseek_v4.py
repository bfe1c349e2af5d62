# SPDX-License-Identifier: Apache-2.0
"""DeepSeek V4: compressed attention beside a window, mHC, hash routing in the first layers, and MTP.

It reads `config.json` both as published and as `transformers` rewrites it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, model_validator

from hostler_api.models.bounds import MAX_HEAD_DIM, Dimension, HeadDim
from hostler_api.models.components.base import IndexerSpec
from hostler_api.models.components.compressed_attention import CompressedAttentionSpec
from hostler_api.models.components.mlp import MLPModules
from hostler_api.models.components.moe import MoENames, MoESpec
from hostler_api.models.components.residual import MHCSpec
from hostler_api.models.config import DecoderConfig
from hostler_api.models.rope import RopeConfig
from hostler_api.models.spec import CheckpointSpec, LayerSpec, ModelSpec, MTPModules, MTPSpec
from hostler_kernels.activation import Activation

_Ratio = Literal[2, 4, 8, 16, 32, 64, 128, 256]
_LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_TYPE_OF_RATIO: dict[int, _LayerType] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}

_CHECKPOINT = CheckpointSpec(
    body="",
    embedding="embed",
    head="head",
    # These lead from the names that `transformers` saves to the published ones.
    renames=(
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
    draft_prefixes=("mtp.",),
)
_MOE_NAMES = MoENames(
    module="ffn", correction_bias="gate.bias", expert=MLPModules(gate="w1", up="w3", down="w2")
)
_MTP_MODULES = MTPModules(
    layer="mtp.0",
    final="mtp.0",
    embedding_norm="mtp.0.enorm",
    hidden_norm="mtp.0.hnorm",
    projections=("mtp.0.e_proj", "mtp.0.h_proj"),
)


class _CompressRates(BaseModel):
    compressed_sparse_attention: _Ratio = 4
    heavily_compressed_attention: _Ratio = 128


class _Config(DecoderConfig):
    """`rope_parameters` is the RoPE of the layers that compress, and `window_rope` that of the others."""

    head_dim: int = Field(ge=4, le=MAX_HEAD_DIM, multiple_of=2)
    num_key_value_heads: Literal[1] = 1
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    qk_rope_head_dim: HeadDim
    window_rope: RopeConfig
    q_lora_rank: Dimension
    o_groups: Dimension
    o_lora_rank: Dimension
    sliding_window: int = Field(ge=1, le=4096)
    layer_types: list[_LayerType] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: _CompressRates = _CompressRates()
    index_n_heads: Dimension
    index_head_dim: Dimension
    index_topk: int = Field(ge=1, le=2**14)
    hc_mult: int = Field(default=4, ge=1, le=16)
    hc_sinkhorn_iters: int = Field(default=20, ge=1, le=1000)
    hc_eps: PositiveFloat = 1e-6

    moe_intermediate_size: Dimension
    n_routed_experts: Dimension
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Dimension
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat = 1.5
    swiglu_limit: PositiveFloat = 10.0
    num_hash_layers: NonNegativeInt = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    num_nextn_predict_layers: Literal[0, 1] = 0

    @property
    def attention_types(self) -> list[_LayerType]:
        types = self.layer_types or [_TYPE_OF_RATIO[ratio] for ratio in self.compress_ratios or ()]
        return types[: self.num_hidden_layers]

    def routes_by_hash(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return layer < len(self.mlp_layer_types) and self.mlp_layer_types[layer] == "hash_moe"
        return layer < self.num_hash_layers

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        types = self.attention_types
        if len(types) < self.num_hidden_layers or set(types) == {"sliding_attention"}:
            raise ValueError("compress_ratios or layer_types must name every layer, and one must compress")
        if self.qk_rope_head_dim >= self.head_dim or self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError("qk_rope_head_dim must be within head_dim and index_head_dim")
        if self.num_attention_heads % self.o_groups or self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError(
                "o_groups must divide num_attention_heads, and num_experts_per_tok be within n_routed_experts"
            )
        return self


def _separate_ropes(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys for the two RoPEs of `_Config`, from either form of the config."""
    scaling = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(scaling, dict):
        return {}
    window = scaling.get("main")
    compressed = scaling.get("compress")
    if not (isinstance(window, dict) and isinstance(compressed, dict)):
        window = {"rope_theta": given.get("rope_theta", 10_000)}
        compressed = {
            "attention_factor": 1,
            **scaling,
            "rope_theta": given.get("compress_rope_theta", 160_000),
        }
    every_pair = {"partial_rotary_factor": 1}
    return {
        "rope_scaling": compressed | every_pair,
        "window_rope": {"original_max_position_embeddings": 1} | window | every_pair,
    }


def _attention_by_type(config: _Config) -> dict[_LayerType, CompressedAttentionSpec]:
    window = CompressedAttentionSpec(
        num_heads=config.num_attention_heads,
        head_dim=config.head_dim,
        q_lora_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        o_lora_rank=config.o_lora_rank,
        norm_eps=config.rms_norm_eps,
        window_size=config.sliding_window,
        window_rope=config.window_rope.spec(config.qk_rope_head_dim),
        compressed_rope=config.rope_parameters.spec(config.qk_rope_head_dim),
    )
    rates = config.compress_rates
    indexer = IndexerSpec(
        num_heads=config.index_n_heads,
        head_dim=config.index_head_dim,
        topk=config.index_topk,
        compress_ratio=rates.compressed_sparse_attention,
    )
    return {
        "sliding_attention": window,
        "compressed_sparse_attention": replace(
            window, compress_ratio=indexer.compress_ratio, indexer=indexer
        ),
        "heavily_compressed_attention": replace(window, compress_ratio=rates.heavily_compressed_attention),
    }


def deepseek_v4(given: Mapping[str, Any]) -> ModelSpec:
    config = _Config.model_validate({**given, **_separate_ropes(given)})
    attention = _attention_by_type(config)
    moe = MoESpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=True,
        scoring=config.scoring_func,
        routed_scale=config.routed_scaling_factor,
        activation=Activation(limit=config.swiglu_limit),
        shared_intermediate_size=config.moe_intermediate_size,
        names=_MOE_NAMES,
    )
    hash_moe = replace(moe, hash_vocab_size=config.vocab_size)
    mhc = MHCSpec(
        norm_eps=config.rms_norm_eps,
        num_streams=config.hc_mult,
        sinkhorn_iters=config.hc_sinkhorn_iters,
        hc_eps=config.hc_eps,
    )
    layers = [
        LayerSpec(mixer=attention[kind], ffn=hash_moe if config.routes_by_hash(number) else moe, residual=mhc)
        for number, kind in enumerate(config.attention_types)
    ]
    mtp = MTPSpec(
        layer=LayerSpec(mixer=attention["sliding_attention"], ffn=moe, residual=mhc),
        modules=_MTP_MODULES,
        join="sum",
        norm_eps=config.rms_norm_eps,
        quantizable=True,
    )
    return config.spec(
        layers,
        mtp=mtp if config.num_nextn_predict_layers else None,
        checkpoint=replace(_CHECKPOINT, fp8_has_mxfp4_experts=config.expert_dtype == "fp4"),
    )


FAMILIES = {"deepseek_v4": deepseek_v4}
