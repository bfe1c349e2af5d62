# SPDX-License-Identifier: Apache-2.0
"""The quantized formats of a matrix, and their sizes."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from hostler_api.errors import HostlerError
from hostler_api.models.rank_slices import RankSlices
from hostler_api.reasons import Reason
from hostler_kernels.formats.activation_scheme import ActivationScheme
from hostler_kernels.formats.groups import MIN_GROUP_SIZE, Groups
from hostler_kernels.formats.weight_layout import (
    SCALED_FIELDS,
    SPLIT_GRANULARITY,
    Codebook,
    exl3_tensors,
    integer_tensors,
    mean_bits,
    tiled_tensors,
    total_bytes,
)

FormatName = Literal["fp8", "fp8-rows", "mxfp8", "nvfp4", "mxfp4", "int", "exl3"]

INTEGER_BITS = (4, 8)


@dataclass(frozen=True)
class Quantization:
    format: FormatName
    bits: float  # The mean for one weight. For integers, those of its code.
    codebook: Codebook = "3inst"
    slices: RankSlices | None = None  # If set, only the routed experts are quantized.
    groups: Groups | None = None  # How a device holds those of integers.
    group_size: int | None = None  # Their size in the checkpoint, if a config says.
    # Set where the recipe rounds the matrix's inputs to FP8. Only a route that does so changes a cache.
    activations: ActivationScheme | None = field(default=None, metadata={"in_cache_abi": False})

    @property
    def split_granularity(self) -> tuple[int, int]:
        """A matrix can be split at multiples of these numbers of outputs and inputs."""
        return SPLIT_GRANULARITY[self.format]

    def with_activations(self, scheme: ActivationScheme | None) -> Self:
        return replace(self, activations=scheme)

    def of_shard(self, inputs: int, shard_inputs: int) -> Self:
        return replace(self, groups=self.groups.of_shard(inputs, shard_inputs)) if self.groups else self

    def bytes(self, shape: tuple[int, ...]) -> int:
        """Returns the size of a matrix with its scales, or of a stack of such matrices."""
        if self.groups:
            return total_bytes(integer_tensors(int(self.bits), self.groups, shape))
        if self.format != "exl3":
            return total_bytes(tiled_tensors(SCALED_FIELDS[self.format], shape))
        count, outputs, inputs = (1, *shape)[-3:]
        trellis_of_one_bit, *scales = exl3_tensors(half_bits=2, outputs=outputs, inputs=inputs)
        if self.slices:  # Each slice has its own scales for the hidden size, which is the longer side.
            scales += [max(scales)] * (self.slices.count - 1)
        return int(count * (self.bits * total_bytes([trellis_of_one_bit]) + total_bytes(scales)))


ROW_FP8 = Quantization("fp8-rows", 8)
BLOCK_FP8 = Quantization("fp8", mean_bits(SCALED_FIELDS["fp8"]))
MXFP8 = Quantization("mxfp8", mean_bits(SCALED_FIELDS["mxfp8"]))
NVFP4 = Quantization("nvfp4", mean_bits(SCALED_FIELDS["nvfp4"]))
MXFP4 = Quantization("mxfp4", mean_bits(SCALED_FIELDS["mxfp4"]))


def unsupported_quantization(cause: str) -> HostlerError:
    return HostlerError(
        Reason.UNSUPPORTED_MODEL,
        f"{cause}, which is not supported. Use a checkpoint in 16 bits, in FP8 (by tensor, by channel or in "
        f"blocks of 128 x 128), MXFP8, NVFP4, MXFP4 or EXL3, or in INT4 or INT8 with groups of a multiple of "
        f"{MIN_GROUP_SIZE} inputs (AWQ, GPTQ or compressed-tensors).",
    )
