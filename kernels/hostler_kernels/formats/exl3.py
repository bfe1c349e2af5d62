# SPDX-License-Identifier: Apache-2.0
"""EXL3 weights: a trellis code, as it is published, and a scale for each input and each output.

The weights are diag(input scales) H Q H diag(output scales). H is a Hadamard transform of each 128 values,
and Q is the inner matrix that the trellis holds, in tiles of 16 by 16.

With K bits for a weight, a tile is a ring of 256 K bits, read most significant first in 32-bit words.
Position t's state is the 16 bits that end at bit floor((t + 1) K), and a codebook makes a weight of it.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hostler_kernels.formats.base import CheckpointFormat, Packed, in_torch
from hostler_kernels.formats.weight_layout import (
    HADAMARD_SIZE,
    SPLIT_GRANULARITY,
    Codebook,
    exl3_tensors,
    padded,
)
from hostler_kernels.runtime.arena import TensorType
from hostler_kernels.runtime.random_inputs import RandomInputs

MULTIPLIERS: dict[Codebook, int] = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
CODEBOOK_RMS: dict[Codebook, float] = {"3inst": 1.24371, "mcg": 1.24411, "mul1": 1.00031}
CODEBOOK_TYPES: dict[Codebook, str] = {"3inst": "ThreeInst", "mcg": "Mcg", "mul1": "Mul1"}  # in exl3.cuh


def is_valid_half_bits(half_bits: int, codebook: Codebook) -> bool:
    return 2 <= half_bits <= 16 and (half_bits % 2 == 0 or (codebook == "mul1" and half_bits <= 7))


@functools.cache
def code_values(codebook: Codebook, device: torch.device) -> Tensor:
    """[65536] in float16: the weight that each state stands for."""
    hashed = torch.arange(2**16) * MULTIPLIERS[codebook] + (64248484 if codebook == "3inst" else 0)
    if codebook == "mul1":
        total = torch.stack([hashed >> shift & 0xFF for shift in (0, 8, 16, 24)]).sum(0)
        values = (1024 + total) * (887 / 131072) - 1329 / 128  # exact in float32
    else:
        halves = torch.stack([hashed, hashed >> 16]) & 0x8FFF ^ 0x3B60
        values = halves.short().view(torch.float16).float().sum(0)
    return values.to(device, torch.float16)


def _swap_halves(units: Tensor) -> Tensor:
    """Converts 16-bit units between little-endian memory and the ring's order."""
    return torch.unflatten(units, -1, (-1, 2)).flip(-1).flatten(-2)


def ring_states(trellis: Tensor) -> Tensor:
    """Unpacks tiles of [..., 16 K] int16 into their states, [..., 256]."""
    units = _swap_halves(trellis).int() & 0xFFFF
    count = trellis.shape[-1]
    ends = torch.arange(1, 257, dtype=torch.int32, device=trellis.device) * count // 16
    last = (ends - 1) // 16
    return (units[..., (last - 1) % count] << 16 | units[..., last]) >> (-ends & 15) & 0xFFFF


def pack_states(states: Tensor, bits: int) -> Tensor:
    """Undoes `ring_states` for a whole K: each position adds its state's low bits to the ring."""
    ends = 16 * torch.arange(1, 16 * bits + 1, device=states.device)
    after = (ends + bits - 1) // bits  # the first position that ends at the unit's end, or past it
    excess = after * bits - ends
    units = states[..., after - 1] >> excess | states[..., after - 2] << bits - excess
    return _swap_halves(units.short())


def from_tiles(tiles: Tensor) -> Tensor:
    """Makes [inputs, outputs] of [inputs / 16, outputs / 16, 256]. A tile is in an mma fragment's order."""
    strips, columns, _ = tiles.shape
    by_bit = tiles.view(strips, columns, 8, 4, 2, 2, 2)
    return by_bit.permute(0, 5, 3, 6, 1, 4, 2).reshape(16 * strips, 16 * columns)


def to_tiles(matrix: Tensor) -> Tensor:
    strips = matrix.shape[0] // 16
    columns = matrix.shape[1] // 16
    by_bit = matrix.reshape(strips, 2, 4, 2, columns, 2, 8)
    return by_bit.permute(0, 4, 6, 2, 5, 1, 3).reshape(strips, columns, 256)


def inner_matrix(trellis: Tensor, codebook: Codebook) -> Tensor:
    """Decodes Q: [inputs, outputs] in float16, padded, and with no Hadamard transform or scale applied."""
    return from_tiles(code_values(codebook, trellis.device)[ring_states(trellis)])


def hadamard(values: Tensor) -> Tensor:
    """The normalized Hadamard transform of each 128 along the last axis. It is its own inverse."""
    return (torch.unflatten(values, -1, (-1, HADAMARD_SIZE)) @ _hadamard_matrix(values.device)).flatten(-2)


@functools.cache
def _hadamard_matrix(device: torch.device) -> Tensor:
    signs = [
        [(-1) ** (row & column).bit_count() for column in range(HADAMARD_SIZE)]
        for row in range(HADAMARD_SIZE)
    ]
    return torch.tensor(signs, device=device).mul(HADAMARD_SIZE**-0.5)


@dataclass(frozen=True)
class EXL3(CheckpointFormat):
    """One matrix: a trellis of [inputs / 16, outputs / 16, 16 K], input scales and output scales."""

    codebook: Codebook
    half_bits: int  # twice the bits for a weight, which is whole for 1.5, 2.5 and 3.5 bits too
    name = "exl3"
    cuts = SPLIT_GRANULARITY[name]
    input_multiple = 1
    joins = False  # each matrix has input scales of its own

    def tensors(self, shape: tuple[int, ...]) -> list[TensorType]:
        return in_torch(exl3_tensors(self.half_bits, *shape))

    def decode(self, packed: Packed) -> Tensor:
        trellis, input_scales, output_scales = packed
        weights = hadamard(hadamard(inner_matrix(trellis, self.codebook).float()).T)
        return weights[: len(output_scales), : len(input_scales)] * output_scales[:, None] * input_scales

    def multiply(self, x: Tensor, packed: Packed) -> Tensor:
        """Multiplies [rows, inputs] in float32. For a few rows this is much less work than `decode`."""
        trellis, input_scales, output_scales = packed
        rotated = hadamard(pad(x.float() * input_scales, (0, -len(input_scales) % HADAMARD_SIZE)))
        product = hadamard(rotated @ inner_matrix(trellis, self.codebook).float())
        return product[:, : len(output_scales)] * output_scales

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        return _random(rng, self.tensors(shape), deviation / CODEBOOK_RMS[self.codebook])

    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        (trellis, *scales) = packed
        side = -1 - axis
        scales[side] = scales[side].narrow(0, start, length)
        return trellis.narrow(side, start // 16, padded(length) // 16), *scales


@dataclass(frozen=True)
class MixedEXL3(CheckpointFormat):
    """Experts that each have their own bits. An expert may come in slices, each a whole EXL3 matrix.

    Its tensors are every trellis in turn, both scales as [experts, slices, size], and a table.
    The table is [experts, 2]: the sum of the earlier experts' half_bits, and the expert's own.
    Layers that differ only in the table share kernels.
    """

    codebook: Codebook
    expert_counts: tuple[tuple[int, int], ...]  # each value of half_bits, and how many experts have it
    sliced: tuple[int, int] | None = None  # the axis, and the size of a slice
    name = "exl3-mixed"
    input_multiple = 1
    joins = False

    @classmethod
    def of(
        cls, codebook: Codebook, half_bits_by_expert: Sequence[int], sliced: tuple[int, int] | None = None
    ) -> Self:
        return cls(
            codebook,
            tuple(
                (half_bits, half_bits_by_expert.count(half_bits))
                for half_bits in sorted(set(half_bits_by_expert))
            ),
            sliced,
        )

    @property
    def cuts(self) -> tuple[int, int]:
        return (self.sliced[1],) * 2 if self.sliced else EXL3.cuts

    @property
    def half_bits(self) -> set[int]:
        return {half_bits for half_bits, _ in self.expert_counts}

    def slices(self, shape: tuple[int, ...]) -> int:
        return shape[self.sliced[0]] // self.sliced[1] if self.sliced else 1

    def tensors(self, shape: tuple[int, ...]) -> list[TensorType]:
        slices = self.slices(shape)
        sizes = list(shape)
        sizes[self.sliced[0] if self.sliced else -1] //= slices
        experts, outputs, inputs = sizes
        all_half_bits = sum(half_bits * count for half_bits, count in self.expert_counts)
        (trellis, word), *scales = in_torch(exl3_tensors(all_half_bits, outputs, inputs))
        return [
            ((slices * math.prod(trellis),), word),
            *(((experts, slices, *size), dtype) for size, dtype in scales),
            ((experts, 2), torch.int32),
        ]

    @staticmethod
    def stack(experts: Sequence[Sequence[Packed]]) -> Packed:
        """Packs the experts, each of which is given as its slices."""
        matrices = [matrix for slices in experts for matrix in slices]
        words = torch.cat([matrix[0].flatten() for matrix in matrices])
        scales = (
            torch.stack([matrix[side] for matrix in matrices]).view(len(experts), len(experts[0]), -1)
            for side in (1, 2)
        )
        half_bits_by_expert = [slices[0][0].shape[-1] // 8 for slices in experts]
        table = list(
            zip(itertools.accumulate(half_bits_by_expert, initial=0), half_bits_by_expert, strict=False)
        )
        return words, *scales, torch.tensor(table, dtype=torch.int32).to(words.device, non_blocking=True)

    def unstack(self, packed: Packed, expert: int) -> Iterator[tuple[EXL3, Packed]]:
        """Yields the format and the tensors of each slice of one expert."""
        words, input_scales, output_scales, table = packed
        earlier_half_bits, half_bits = table[expert].tolist()
        slices = input_scales.shape[1]
        strips = padded(input_scales.shape[2]) // 16
        tiles = padded(output_scales.shape[2]) // 16
        size = 8 * slices * strips * tiles
        trellises = words[size * earlier_half_bits : size * (earlier_half_bits + half_bits)].view(
            slices, strips, tiles, -1
        )
        for matrix in zip(trellises, input_scales[expert], output_scales[expert], strict=True):
            yield EXL3(self.codebook, half_bits), matrix

    def decode(self, packed: Packed) -> Tensor:
        axis = self.sliced[0] if self.sliced else -1
        experts = (self.unstack(packed, expert) for expert in range(len(packed[3])))
        return torch.stack(
            [torch.cat([format.decode(matrix) for format, matrix in slices], axis) for slices in experts]
        )

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        drawn = _random(rng, self.tensors(shape)[:3], deviation / CODEBOOK_RMS[self.codebook])
        half_bits_by_expert = torch.tensor(
            [half_bits for half_bits, count in self.expert_counts for _ in range(count)],
            device=drawn[0].device,
        )
        half_bits_by_expert = half_bits_by_expert[rng.permutation(len(half_bits_by_expert))]
        return *drawn, torch.stack(
            [half_bits_by_expert.cumsum(0) - half_bits_by_expert, half_bits_by_expert], 1
        ).int()

    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        experts = [list(self.unstack(packed, expert)) for expert in range(len(packed[3]))]
        if self.sliced and self.sliced[0] == axis:
            kept = slice(start // self.sliced[1], (start + length) // self.sliced[1])
            return self.stack([[matrix for _, matrix in slices[kept]] for slices in experts])
        return self.stack(
            [[format.narrow(matrix, axis, start, length) for format, matrix in slices] for slices in experts]
        )


def _random(rng: RandomInputs, types: Sequence[TensorType], gain: float) -> Packed:
    """Draws a trellis and both scales. Every pattern of bits is a valid trellis."""

    def scales(shape: tuple[int, ...], size: float) -> Tensor:
        return (rng.integers(700, 1280, *shape) * (2 * rng.integers(0, 2, *shape) - 1) * (size / 1000)).half()

    (*leading, units), inputs, outputs = (shape for shape, _ in types)
    return rng.bytes(0, 256, *leading, 2 * units).view(torch.int16), scales(inputs, gain), scales(outputs, 1)
