# SPDX-License-Identifier: Apache-2.0
"""Weights in unsigned integers of 4 or 8 bits: weight = (code - zero point) x scale, by groups of inputs.

codes   [outputs, columns x bits / 16] in int16, regrouped as in scaled.py
scales  [outputs, groups] in int32: the top three bytes of a float32 scale, and the zero point in the fourth.
        Compact groups have a bfloat16 scale in int16, and their zero point is the middle code.
order   [columns] in int32, only with act-order: each column's input, counted from 1, or 0 for padding
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from hostler_kernels.formats.base import CheckpointFormat, Packed, in_torch
from hostler_kernels.formats.groups import Groups
from hostler_kernels.formats.scaled import codes_of, random_words
from hostler_kernels.formats.weight_layout import SPLIT_GRANULARITY, integer_tensors
from hostler_kernels.runtime.arena import TensorType
from hostler_kernels.runtime.random_inputs import RandomInputs

LARGEST_INTEGER_SCALE = 255.0  # Any code times this is finite in float16.


@dataclass(frozen=True)
class Integers(CheckpointFormat):
    bits: ClassVar[int]
    cuts = SPLIT_GRANULARITY["int"]

    groups: Groups
    order_digest: bytes = field(default=b"", compare=False, repr=False)  # The kernels do not depend on it.

    @property
    def gathers_inputs(self) -> bool:
        return self.groups.act_order

    def of_shard(self, inputs: int, shard_inputs: int) -> Self:
        return replace(self, groups=self.groups.of_shard(inputs, shard_inputs))

    def joins_with(self, other: CheckpointFormat) -> bool:
        return isinstance(other, Integers) and (self, self.order_digest) == (other, other.order_digest)

    def tensors(self, shape: tuple[int, ...]) -> list[TensorType]:
        return in_torch(integer_tensors(self.bits, self.groups, shape))

    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        if axis != -2:
            raise ValueError(
                "Integers are divided along their inputs as they load, which changes their groups"
            )
        return (*(tensor.narrow(axis, start, length) for tensor in packed[:2]), *packed[2:])

    def pack_scales(self, scales: Tensor, zero_points: Tensor | int) -> Tensor:
        """A scale of 16 bits is kept exactly, and one of 32 to 16 significant bits."""
        if self.groups.compact:
            return scales.bfloat16().view(torch.int16)
        return (scales.float().view(torch.int32) + 0x80) & ~0xFF | zero_points

    def unpack_scales(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scales in float32, and the zero points."""
        if self.groups.compact:
            return entries.view(torch.bfloat16).float(), torch.full_like(entries, 1 << self.bits - 1)
        return (entries & ~0xFF).view(torch.float32), entries & 0xFF

    def decode(self, packed: Packed) -> Tensor:
        scales, zero_points = self.unpack_scales(packed[1])
        return self.dequantize(codes_of(packed[0], self.bits), scales, zero_points, *packed[2:])

    def dequantize(
        self, codes: Tensor, scales: Tensor, zero_points: Tensor, order: Tensor | None = None
    ) -> Tensor:
        """Returns [outputs, inputs] in float32, from a code for each column."""
        columns = codes.shape[-1]
        group_of = torch.arange(columns, device=codes.device) // (self.groups.size or columns)
        weights = (codes - zero_points.short()[..., group_of]) * scales[..., group_of]
        if order is None:
            return weights
        by_input = weights.new_zeros(*weights.shape[:-1], 1 + columns - self.groups.padding)
        return by_input.scatter_(-1, order.long().unsqueeze(-2).expand_as(weights), weights)[..., 1:]

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        codes, entries, *orders = (sizes for sizes, _ in self.tensors(shape))
        middle = 1 << self.bits - 1
        scales = rng.integers(500, 1450, *entries) * (deviation * math.sqrt(3) / middle / 1000)
        zero_points = rng.integers(middle * 3 // 4, middle * 5 // 4, *entries)
        places = (rng.normal(*sizes, dtype=torch.float32).argsort().int() for sizes in orders)
        return (
            random_words(rng, codes),
            self.pack_scales(scales, zero_points),
            *((place + 1 - self.groups.padding).clamp(min=0) for place in places),
        )


class Int4(Integers):
    name = "int4"
    bits = 4


class Int8(Integers):
    name = "int8"
    bits = 8


INTEGERS_BY_BITS: dict[float, type[Integers]] = {4: Int4, 8: Int8}
