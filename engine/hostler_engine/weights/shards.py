# SPDX-License-Identifier: Apache-2.0
"""This rank's shard of each weight, quantized where that was asked for."""

import itertools
import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Protocol

import torch

from hostler_api.errors import HostlerError
from hostler_api.models.online import ONLINE_EXL3, ONLINE_QPN8, OnlineQuantization
from hostler_api.models.quantization import Quantization
from hostler_api.models.spec import ModelSpec
from hostler_api.models.weight import INPUT_AXIS, AxisRange, Weight
from hostler_api.reasons import Reason
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.weights.encoder import Encoder
from hostler_engine.weights.slicing import zero_padded
from hostler_kernels.formats.base import CheckpointFormat, Packed, Plain
from hostler_kernels.formats.exl3 import EXL3, MixedEXL3
from hostler_kernels.formats.integer import INTEGERS_BY_BITS
from hostler_kernels.formats.scaled import SCALED, RowFP8

# A weight, and the ranges that are wanted of its split axis. With no ranges, all of it is wanted.
ShardRequest = tuple[Weight, Sequence[AxisRange]]

_SCALED_BY_NAME = {format.name: format() for format in SCALED}


class Source(Protocol):
    """Where weights come from: a checkpoint, or a random generator."""

    model: ModelSpec

    def format_of(self, weight: Weight) -> CheckpointFormat: ...

    def read_all(
        self, requests: Iterable[ShardRequest], device: torch.device, dtype: torch.dtype
    ) -> Generator[Packed, None, None]:
        """Yields each shard in turn. Plain numbers may come in any dtype.

        Bad values may be reported after their weight has been yielded, so trust none before the end.
        """

    def identity(self) -> str:
        """Returns a digest that differs whenever anything read so far would."""

    def fingerprint(self) -> str:
        """Returns a digest that is the same on every rank that has the same model, with no weight read."""


def split_granularity(source: Source, weight: Weight) -> int:
    """Returns the multiples at which a weight's stored format lets ranks split it."""
    format = source.format_of(weight)
    return 1 if weight.split_axis is None or isinstance(format, Plain) else format.cuts[weight.split_axis]


def shard_format(source: Source, weight: Weight, ranges: Sequence[AxisRange]) -> CheckpointFormat:
    """Returns the format in which a source gives those ranges of a weight."""
    format = source.format_of(weight)
    is_split = ranges and weight.split_axis == INPUT_AXIS
    return format.of_shard(weight.shape[-1], ranges[0].length) if is_split else format


def default_format(quantization: Quantization, weight: Weight) -> CheckpointFormat:
    """Returns the format that a weight gets where no tensors say.

    At a fractional number of EXL3 bits, some experts get one bit more, and a dense matrix gets the nearest.
    """
    if quantization.groups:
        return INTEGERS_BY_BITS[quantization.bits](quantization.groups)
    if quantization.format != "exl3":
        return _SCALED_BY_NAME[quantization.format]
    if len(weight.shape) == 2:
        return EXL3(quantization.codebook, 2 * round(quantization.bits))
    bits = math.floor(quantization.bits)
    num_experts = weight.shape[0]
    num_raised = round((quantization.bits - bits) * num_experts)
    half_bits = [2 * bits] * (num_experts - num_raised) + [2 * bits + 2] * num_raised
    return MixedEXL3.of(quantization.codebook, half_bits, rank_slicing(weight))


def rank_slicing(weight: Weight) -> tuple[int, int] | None:
    """Returns the axis and the size of a weight's rank slices, or None if it is not stored in slices."""
    if not weight.stored.slices or weight.split_axis is None:
        return None
    return weight.split_axis, weight.shape[weight.split_axis] // weight.stored.slices


class Shards:
    def __init__(self, source: Source, tp_group: ProcessGroup) -> None:
        self.source = source
        self.tp_group = tp_group
        self.lossy: set[str] = set()  # The routes that have changed a weight.

    def weights(self) -> list[Weight]:
        """Returns the weights of which this rank holds a shard, or all."""
        tp_size = self.tp_group.world_size
        return [
            weight.under_tp(tp_size, split_granularity(self.source, weight))
            for weight in self.source.model.weights()
            if weight.is_on_rank(self.tp_group.rank, tp_size)
        ]

    def format_of(self, weight: Weight) -> CheckpointFormat:
        return self._stored_format(weight)

    def _stored_format(self, weight: Weight) -> CheckpointFormat:
        return shard_format(
            self.source, weight, weight.shard_ranges(self.tp_group.rank, self.tp_group.world_size)
        )

    def read_all(
        self, weights: Sequence[Weight], device: torch.device, dtype: torch.dtype
    ) -> Generator[Packed, None, None]:
        group = self.tp_group
        ranges = [weight.shard_ranges(group.rank, group.world_size) for weight in weights]
        is_stored = [all(length for _, length in own) for own in ranges]  # Any other shard is all padding.
        requests = itertools.compress(zip(weights, ranges, strict=True), is_stored)
        with closing(self.source.read_all(requests, device, dtype)) as shards:
            for weight, has_values in zip(weights, is_stored, strict=True):
                format = self._stored_format(weight)
                shape = weight.shard_shape(group.world_size)
                if not has_values:
                    yield tuple(
                        torch.zeros(size, dtype=kind, device=device) for size, kind in format.tensors(shape)
                    )
                else:
                    is_padded = weight.padded_axes or weight.spare_outputs
                    yield zero_padded(format, next(shards), shape) if is_padded else next(shards)
            next(shards, None)  # The source ends with its last checks.

    def identity(self) -> str:
        return self.source.identity()

    def check_alignment(self, weight: Weight) -> None:
        """Raises `HostlerError` if the weight does not start and end at whole scale groups of its format."""
        format = self.source.format_of(weight)
        inputs = weight.shape[-1]
        if inputs % format.input_multiple:
            raise unsupported(weight, f"has {inputs} inputs, not a multiple of {format.input_multiple}")
        if weight.stored.first_row % format.cuts[0]:
            fault = f"holds two matrices that meet at row {weight.stored.first_row}"
            raise unsupported(weight, f"{fault}, inside a block of {format.cuts[0]}")


class QuantizedShards(Shards):
    """Shards that are quantized as they load. Each rank encodes its own, so any split will do."""

    def __init__(
        self, source: Source, tp_group: ProcessGroup, online: OnlineQuantization, encoder: Encoder
    ) -> None:
        super().__init__(source, tp_group)
        self.encoder = encoder
        self._online = online

    def format_of(self, weight: Weight) -> CheckpointFormat:
        stored = self._stored_format(weight)
        target = self._online.target(weight, self.tp_group.world_size)
        return default_format(target, weight) if target and isinstance(stored, Plain) else stored

    def read_all(
        self, weights: Sequence[Weight], device: torch.device, dtype: torch.dtype
    ) -> Generator[Packed, None, None]:
        with closing(super().read_all(weights, device, dtype)) as shards:
            for weight, shard in zip(weights, shards, strict=True):
                yield self._quantize(weight, shard)

    def identity(self) -> str:
        names = ", ".join(sorted(self.lossy))
        return f"{super().identity()}, then {names} ({self._online.bits} bits; {self.encoder.identity})"

    def _quantize(self, weight: Weight, shard: Packed) -> Packed:
        format = self.format_of(weight)
        if format == self._stored_format(weight):
            return shard
        self.lossy.add(ONLINE_QPN8 if isinstance(format, RowFP8) else ONLINE_EXL3)
        (values,) = shard
        if not isinstance(format, MixedEXL3):
            return self.encoder.packed(weight.stored.modules()[0], values, format)
        expert_format = EXL3(format.codebook, *format.half_bits)
        experts = [
            self.encoder.packed(weight.expert_module(expert), matrix, expert_format)
            for expert, matrix in enumerate(values)
        ]
        return format.stack([[expert] for expert in experts])


def unsupported(weight: Weight, fault: str) -> HostlerError:
    message = f"The tensor {weight.stored.modules()[0]} {fault}. Use another quantization of the model."
    return HostlerError(Reason.UNSUPPORTED_MODEL, message)
