# SPDX-License-Identifier: Apache-2.0
"""EXL3 experts that a checkpoint stores in one slice for each tensor rank, each expert at its own K."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hostler_api.errors import HostlerError
from hostler_api.models.bounds import Dimension
from hostler_api.reasons import Reason

_KEY = "hybrid_tr3_tail"
_Bits = Annotated[int, Field(ge=2, le=8)]


class RankSlices(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal["exl3-trellis"]
    codebook: Literal["mcg"]
    tensor_schema: Literal["model.layers.{L}.mlp.experts.{E}.{proj}.rank{r}.{trellis|suh|svh|mcg}"]
    rotation_layout: Literal["per_expert_v1", "shared_h_v1"] = "per_expert_v1"
    count: int = Field(ge=1, le=64, alias="tp")
    experts_per_layer: Dimension
    moe_layers: tuple[int, int]  # the first and the last
    bits: _Bits | Literal["mixed"]
    k_values: tuple[_Bits, ...] = Field(default=(), max_length=8, fail_fast=True)
    # A file beside config.json, and the field that lists each expert's K in it.
    bits_per_expert: str | None = Field(default=None, pattern=r"^\w[\w.-]*:\w+$")

    @model_validator(mode="after")
    def _check_mixed(self) -> Self:
        if self.bits == "mixed" and not (self.k_values and self.bits_per_expert):
            raise ValueError("mixed bits need k_values and bits_per_expert")
        return self

    @property
    def tier_file(self) -> str | None:
        return (
            self.bits_per_expert.partition(":")[0] if self.bits == "mixed" and self.bits_per_expert else None
        )

    @property
    def usual_bits(self) -> float:
        """With no tier map to ask: a quarter of the experts have the highest K, as GLM-5.2's do."""
        return (3 * min(self.k_values) + max(self.k_values)) / 4 if self.bits == "mixed" else self.bits

    def covers(self, layer: int) -> bool:
        return self.moe_layers[0] <= layer <= self.moe_layers[1]


def read_rank_slices(config: Mapping[str, Any]) -> RankSlices | None:
    if config.get(_KEY) is None:
        return None
    try:
        return RankSlices.model_validate(config[_KEY])
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join([_KEY, *map(str, fault["loc"][:1])])
        message = f"config.json is not supported ({place}: {fault['msg']}). Correct it, or use another model."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message) from None
