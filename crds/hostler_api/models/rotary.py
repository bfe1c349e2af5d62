# SPDX-License-Identifier: Apache-2.0
"""Rotary embeddings: each pair's frequency, under the scalings that checkpoints ask for."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from hostler_api.models.bounds import Positions


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0


class RopeConfig(BaseModel):
    """`rope_parameters`, or the older `rope_scaling` with `rope_theta`."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: Positions
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @model_validator(mode="after")
    def _needs_factor(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    @property
    def reach(self) -> int:
        """Positions that YaRN covers. Its users leave `max_position_embeddings` as it was."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    def rotary(self, head_dim: int) -> Rotary:
        frequencies = []
        for pair in range(head_dim // 2):
            frequency = self.rope_theta ** (-2 * pair / head_dim)
            slowed = min(1.0, max(0.0, self._slowed_share(pair, frequency, head_dim)))
            frequencies.append(frequency * (1 - slowed + slowed / self.factor))
        return Rotary(tuple(frequencies), self._amplitude())

    def _slowed_share(self, pair: int, frequency: float, head_dim: int) -> float:
        """Every scaling blends a pair's frequency with that frequency divided by `factor`."""
        turns = self.original_max_position_embeddings * frequency / math.tau
        if self.rope_type == "llama3":
            return (self.high_freq_factor - turns) / max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        if self.rope_type == "yarn":
            first, last = (self._pair_turning(count, head_dim) for count in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            return (pair - first) / max(last - first, 1e-3)
        return float(self.rope_type == "linear")

    def _pair_turning(self, turns: float, head_dim: int) -> float:
        """The pair that turns this often over the original context."""
        wavelength = self.original_max_position_embeddings / turns
        return head_dim / 2 * math.log(wavelength / math.tau, self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
