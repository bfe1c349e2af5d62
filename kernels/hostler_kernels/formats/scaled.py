# SPDX-License-Identifier: Apache-2.0
"""Weights in small floats with a scale for each group: FP8, MXFP8, NVFP4 and MXFP4.

Codes are regrouped from the published order into 16-bit words, the size that tensor cores load. Each 32
inputs are cut into as many runs as a word has codes, and word j holds code j of every run, the first on top.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed, TiledFormat
from hostler_kernels.formats.weight_layout import SCALED_FIELDS, SPLIT_GRANULARITY, Field
from hostler_kernels.runtime.random_inputs import RandomInputs

# Kernels fold a power of two into each scale, which must leave it finite in 16 bits.
LARGEST_FP8_SCALE = 255.0
LARGEST_FP4_SCALE = 448.0

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_RMS = math.sqrt(sum(value**2 for value in _E2M1) / len(_E2M1))
_E4M3_RMS = 101.0  # of all codes but NaN
_LOW_NIBBLES = 0x0F0F0F0F


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def decode_ue8m0(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e8m0fnu).float()


def regroup(published: Tensor, bits: int) -> Tensor:
    """Makes int16 words from the published bytes, in which the earlier of two FP4 codes is the low half."""
    if bits == 8:
        runs = published.unflatten(-1, (-1, 2, 16))
        return torch.stack([runs[..., 1, :], runs[..., 0, :]], dim=-1).flatten(-3).view(torch.int16)
    # A run is one 32-bit word, so each operation moves eight codes. Two runs share each byte of the result.
    upper, lower = published.contiguous().view(torch.int32).unflatten(-1, (-1, 2, 2)).unbind(-1)
    even = (upper & _LOW_NIBBLES) << 4 | lower & _LOW_NIBBLES
    odd = upper & ~_LOW_NIBBLES | lower >> 4 & _LOW_NIBBLES
    planes = torch.stack([even[..., 1], even[..., 0], odd[..., 1], odd[..., 0]], dim=-1)
    by_plane: Tensor = planes.view(torch.uint8).unflatten(-1, (4, 4))
    return by_plane.mT.flatten(-3).view(torch.int16)


def codes_of(words: Tensor, bits: int) -> Tensor:
    """Undoes `regroup`: returns one code for each input, in the inputs' order."""
    groups = words.unflatten(-1, (-1, 2 * bits))
    runs = [groups >> shift for shift in range(16 - bits, -1, -bits)]
    return torch.stack(runs, dim=-2).flatten(-3) & ((1 << bits) - 1)


def decode_e2m1(codes: Tensor) -> Tensor:
    # With its bits placed so in a float16, a code reads as its value over 2^14.
    return ((codes.short() & 8) << 12 | (codes.short() & 7) << 9).view(torch.float16).float() * 2**14


def encode_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def encode_e2m1(values: Tensor) -> Tensor:
    """Rounds to the nearest E2M1 code. A tie goes to the even one."""
    sizes = values.abs()
    steps = (sizes > 0.25, sizes >= 0.75, sizes > 1.25, sizes >= 1.75, sizes > 2.5, sizes >= 3.5, sizes > 5)
    return (torch.stack(steps).sum(0) + 8 * values.signbit()).byte()


def random_words(rng: RandomInputs, shape: tuple[int, ...]) -> Tensor:
    return rng.bytes(0, 256, *shape[:-1], 2 * shape[-1]).view(torch.int16)


def _spread(scales: Tensor, field: Field, shape: torch.Size) -> Tensor:
    """Repeats each scale over the weights that it covers."""
    by_row = scales.repeat_interleave(field.rows, -2)[..., : shape[-2], :]
    return by_row.repeat_interleave(field.columns or 1, -1)[..., : shape[-1]]


class _E4M3(TiledFormat):
    def decode(self, packed: Packed) -> Tensor:
        words, scales = packed
        values = decode_e4m3(codes_of(words, 8).byte())
        return values * _spread(scales, self.fields[1], values.shape)

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        codes = rng.bytes(0, 256, *shape)
        scales = rng.integers(500, 1450, *self.fields[1].shape(shape)) * (deviation / _E4M3_RMS / 1000)
        return codes.masked_fill_(codes & 0x7F == 0x7F, 0).view(torch.int16), scales


@dataclass(frozen=True)
class FP8(_E4M3):
    """E4M3 codes, and a float32 scale for each 128 by 128. The groups at the edges may be partial."""

    name = "fp8"
    cuts = SPLIT_GRANULARITY[name]
    fields = SCALED_FIELDS[name]


@dataclass(frozen=True)
class RowFP8(_E4M3):
    """E4M3 codes, and a float32 scale for each row."""

    name = "fp8-rows"
    cuts = SPLIT_GRANULARITY[name]
    fields = SCALED_FIELDS[name]


@dataclass(frozen=True)
class MXFP8(_E4M3):
    """E4M3 codes, and a UE8M0 power of two for each 32."""

    name = "mxfp8"
    cuts = SPLIT_GRANULARITY[name]
    fields = SCALED_FIELDS[name]

    def decode(self, packed: Packed) -> Tensor:
        return super().decode((packed[0], decode_ue8m0(packed[1])))

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        words, scales = super().random(rng, shape, deviation)
        return words, (scales.log2().round() + 127).byte()


@dataclass(frozen=True)
class NVFP4(TiledFormat):
    """E2M1 codes, an E4M3 scale for each 16, and the tensor's float32 factor, repeated for each row.

    Rows can thus join although their tensors' factors differ.
    """

    name = "nvfp4"
    cuts = SPLIT_GRANULARITY[name]
    fields = SCALED_FIELDS[name]

    def decode(self, packed: Packed) -> Tensor:
        codes, scales, factors = packed
        values = decode_e2m1(codes_of(codes, 4))
        return values * _spread(decode_e4m3(scales) * factors, self.fields[1], values.shape)

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        codes, scales, factors = (field.shape(shape) for field in self.fields)
        return (
            random_words(rng, codes),
            rng.bytes(0x68, 0x76, *scales),  # 64 to 208, with an RMS of 132
            rng.integers(900, 1100, *factors) * (deviation / _E2M1_RMS / 132 / 1000),
        )


@dataclass(frozen=True)
class MXFP4(TiledFormat):
    """E2M1 codes, and a UE8M0 power of two for each 32."""

    name = "mxfp4"
    cuts = SPLIT_GRANULARITY[name]
    fields = SCALED_FIELDS[name]

    def decode(self, packed: Packed) -> Tensor:
        codes, scales = packed
        values = decode_e2m1(codes_of(codes, 4))
        return values * _spread(decode_ue8m0(scales), self.fields[1], values.shape)

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        codes, scales = (field.shape(shape) for field in self.fields)
        exponent = 127 + math.floor(math.log2(deviation / _E2M1_RMS))
        return random_words(rng, codes), rng.bytes(exponent, exponent + 2, *scales)


SCALED = (FP8, RowFP8, MXFP8, NVFP4, MXFP4)
