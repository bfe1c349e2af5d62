# SPDX-License-Identifier: Apache-2.0
"""The keys of `config.json` that the families read, checked."""

from typing import Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    field_validator,
    model_validator,
)

from hostler_api.models.bounds import MOST_HEAD_DIM, MOST_LAYERS, Dimension, Positions
from hostler_api.models.rotary import RopeConfig

_LONGEST = 2**24  # float32 tells no more positions apart


class DecoderConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    vocab_size: Dimension
    hidden_size: Dimension
    intermediate_size: Dimension
    num_hidden_layers: int = Field(ge=1, le=MOST_LAYERS)
    num_attention_heads: Dimension
    num_key_value_heads: Dimension | None = None
    head_dim: int | None = Field(default=None, ge=2, le=MOST_HEAD_DIM, multiple_of=2)
    max_position_embeddings: Positions
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: RopeConfig

    sliding_window: Positions | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    num_experts: Dimension | None = Field(
        default=None, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Dimension | None = None
    moe_intermediate_size: Dimension | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Dimension = 1
    mlp_only_layers: list[int] | None = None

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @property
    def basics(self) -> dict[str, Any]:
        """The fields of a description that every family reads alike."""
        return {
            "family": self.model_type,
            "stored_dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "max_positions": min(_LONGEST, max(self.max_position_embeddings, self.rope_parameters.reach)),
            "layers": self.num_hidden_layers,
            "hidden_size": self.hidden_size,
            "heads": self.num_attention_heads,
            "width": self.intermediate_size,
            "norm_epsilon": self.rms_norm_eps,
            "tied_head": self.tie_word_embeddings,
        }

    @field_validator("*", mode="before")
    @classmethod
    def _check_length(cls, value: object) -> object:
        if isinstance(value, list | dict) and len(value) > 2 * MOST_LAYERS:
            raise ValueError(f"has more than {2 * MOST_LAYERS} entries")
        return value

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(given, dict):
            raise ValueError("the rope settings must be an object")
        rope = {
            "rope_theta": config.get("rope_theta", 10_000),
            "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
            "original_max_position_embeddings": config.get("max_position_embeddings"),
        }
        rope |= {key: value for key, value in given.items() if value is not None}
        if original := config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = original
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types must name every layer")
        return self
