# SPDX-License-Identifier: Apache-2.0
"""Rotary position embeddings (RoPE; Su et al., "RoFormer"), plain, proportional or scaled."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from hostler_api.models.bounds import Positions


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's values.
    amplitude: float = 1.0  # YaRN's factor on the cosines and sines.

    @classmethod
    def nope(cls, rotary_dim: int) -> Self:
        """Returns the rotation by zero, for a layer with no positional embedding (NoPE)."""
        return cls((0.0,) * (rotary_dim // 2))

    @property
    def is_nope(self) -> bool:
        return not any(self.frequencies)

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)


class RopeConfig(BaseModel):
    """`rope_parameters`, or the older `rope_scaling` with `rope_theta`."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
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
        if self.rope_type not in ("default", "proportional") and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    @property
    def scaled_length(self) -> int:
        """The positions that YaRN covers, or 0. Its users leave `max_position_embeddings` as it was."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    @property
    def mla_scale_factor(self) -> float:
        """The factor on MLA's softmax scale, by which YaRN reaches the part that is not rotated."""
        if self.rope_type == "default":
            return 1.0
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self.factor, 1.0))) ** 2

    def spec(self, rotary_dim: int) -> RopeSpec:
        frequencies = []
        for pair in range(rotary_dim // 2):
            frequency = self.rope_theta ** (-2 * pair / rotary_dim)
            ramp = min(1.0, max(0.0, self._interpolation_ramp(pair, frequency, rotary_dim)))
            frequencies.append(frequency * (1 - ramp + ramp / self.factor))
        if self.rope_type == "proportional":  # The slowest pairs do not rotate at all.
            num_turning = int(self.partial_rotary_factor * rotary_dim // 2)
            frequencies[num_turning:] = [0.0] * (len(frequencies) - num_turning)
        return RopeSpec(tuple(frequencies), self._amplitude())

    def _interpolation_ramp(self, pair: int, frequency: float, rotary_dim: int) -> float:
        """Returns how far a pair moves from its own frequency (0) to that frequency over `factor` (1)."""
        if self.rope_type == "llama3":
            rotations = self.original_max_position_embeddings * frequency / math.tau
            band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
            return (self.high_freq_factor - rotations) / band
        if self.rope_type == "yarn":
            low = self._pair_with_rotations(self.beta_fast, rotary_dim)
            high = self._pair_with_rotations(self.beta_slow, rotary_dim)
            if self.truncate:
                low = math.floor(low)
                high = math.ceil(high)
            low = max(low, 0)
            high = min(high, rotary_dim - 1)
            return (pair - low) / max(high - low, 1e-3)
        return float(self.rope_type in ("linear", "proportional"))

    def _pair_with_rotations(self, rotations: float, rotary_dim: int) -> float:
        """Returns the index of the pair that rotates this many times over the original context."""
        wavelength = self.original_max_position_embeddings / rotations
        return rotary_dim / 2 * math.log(wavelength / math.tau, self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
