# SPDX-License-Identifier: Apache-2.0
"""The keys of `config.json` that every family reads. A family's own config class adds the rest."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    field_validator,
    model_validator,
)

from hostler_api.errors import HostlerError
from hostler_api.models.bounds import MAX_LAYERS, Dimension, Positions
from hostler_api.models.overrides import rope_settings
from hostler_api.models.rope import RopeConfig, RopeSpec
from hostler_api.models.spec import TRANSFORMERS_CHECKPOINT, CheckpointSpec, LayerSpec, ModelSpec, MTPSpec
from hostler_api.reasons import Reason

_MAX_POSITIONS = 2**24  # float32 tells no more positions apart.


def unsupported_config(fault: str) -> HostlerError:
    message = f"config.json is not supported ({fault}). Correct it, or set runtime: VLLM, which may carry it."
    return HostlerError(Reason.UNSUPPORTED_MODEL, message)


def text_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a multimodal checkpoint's text model, or of a model that has only text."""
    return {**given, **given["text_config"]} if isinstance(given.get("text_config"), dict) else dict(given)


class DecoderConfig(BaseModel):
    """An absent key means what it means to `transformers`."""

    model_config = ConfigDict(allow_inf_nan=False)
    default_rope_theta: ClassVar[float] = 10_000
    default_partial_rotary_factor: ClassVar[float | None] = None  # A family with None rotates whole heads.

    model_type: str
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    vocab_size: Dimension
    hidden_size: Dimension
    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    num_attention_heads: Dimension
    num_key_value_heads: Dimension | None = None
    max_position_embeddings: Positions
    hidden_act: Literal["silu", "swish"] = "silu"  # Two names for one function.
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig

    def rope(self, head_dim: int) -> RopeSpec:
        """Returns the RoPE of a head, of which `partial_rotary_factor` says how much is rotated."""
        if self.rope_parameters.rope_type == "proportional":  # Its pairs span the head, and some stand still.
            return self.rope_parameters.spec(head_dim)
        factor = self.rope_parameters.partial_rotary_factor
        rotary_dim = int(head_dim * factor)
        if rotary_dim % 2 or not rotary_dim:
            raise unsupported_config(
                f"partial_rotary_factor is {factor}, but must rotate whole pairs of a head of {head_dim}"
            )
        return self.rope_parameters.spec(rotary_dim)

    def spec(
        self,
        layers: Iterable[LayerSpec],
        *,
        mtp: MTPSpec | None = None,
        checkpoint: CheckpointSpec = TRANSFORMERS_CHECKPOINT,
        logit_scale: float = 1.0,
    ) -> ModelSpec:
        """Returns the model that has these layers between the config's embedding and head."""
        length = max(self.max_position_embeddings, self.rope_parameters.scaled_length)
        return ModelSpec(
            family=self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=min(_MAX_POSITIONS, length),
            layers=tuple(layers),
            mtp=mtp,
            tied_head=self.tie_word_embeddings,
            logit_scale=logit_scale,
            checkpoint=checkpoint,
            stored_dtype=self.dtype,
        )

    @field_validator("*", mode="before")
    @classmethod
    def _check_length(cls, value: object) -> object:
        if isinstance(value, list | dict) and len(value) > 2 * MAX_LAYERS:
            raise ValueError(f"has more than {2 * MAX_LAYERS} entries")
        return value

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Moves the RoPE settings that older configs keep at the top level into `rope_parameters`."""
        given = rope_settings(config)
        if not isinstance(given, dict):
            raise ValueError(f"the rope settings are {given!r:.100}, but must be an object")
        rope = {
            "rope_theta": config.get("rope_theta", cls.default_rope_theta),
            "partial_rotary_factor": config.get("partial_rotary_factor")
            or cls.default_partial_rotary_factor
            or 1,
            "original_max_position_embeddings": config.get("max_position_embeddings"),
        }
        rope |= {key: value for key, value in given.items() if value is not None}
        if original := config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = original
        return config | {"rope_parameters": rope}

    @field_validator("rope_parameters")
    @classmethod
    def _check_partial_rope(cls, rope: RopeConfig) -> RopeConfig:
        if cls.default_partial_rotary_factor is None and rope.partial_rotary_factor != 1:
            raise ValueError(f"partial_rotary_factor is {rope.partial_rotary_factor}, but must be 1")
        return rope

    @model_validator(mode="after")
    def _check_kv_heads(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self
