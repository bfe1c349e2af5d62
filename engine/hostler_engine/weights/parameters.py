# SPDX-License-Identifier: Apache-2.0
"""Layers claim their weights first and get them later, so that sizes and routes are known before any read."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from hostler_api.errors import HostlerError
from hostler_api.models import Decoder
from hostler_api.models.weight import Weight
from hostler_api.reasons import Reason
from hostler_engine.parallel import ParallelContext
from hostler_kernels.device import Device
from hostler_kernels.formats import Format, Packed, Plain

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


class Source(Protocol):
    model: Decoder

    def format_of(self, weight: Weight) -> Format: ...

    def read(self, weight: Weight, place: torch.device, dtype: torch.dtype) -> Packed:
        """The whole weight. Plain numbers may come in any type; `dtype` is the one they will get."""

    def identity(self) -> str:
        """Differs whenever anything read so far would."""


@dataclass
class Parameter:
    """Named parts that one product reads, one after another along their output features."""

    parts: tuple[Weight, ...]
    shape: tuple[int, ...]
    format: Format
    packed: Packed = field(init=False)

    @property
    def value(self) -> Tensor:
        """Of a plain parameter."""
        return self.packed[0]

    @property
    def bytes(self) -> int:
        return sum(math.prod(each.shape(self.shape)) * each.dtype.itemsize for each in self.format.fields)


class Parameters:
    """A GPU keeps quantized weights packed. A CPU would decode them at each step, so it expands them."""

    def __init__(self, source: Source, device: Device, dtype: torch.dtype, parallel: ParallelContext) -> None:
        self._source = source
        self._weights = {weight.name: weight for weight in source.model.weights()}
        self._device = device
        self._dtype = dtype
        self._parallel = parallel
        self._claimed: dict[tuple[str, ...], Parameter] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def can_join(self, *names: str) -> bool:
        formats = {self._format(self._weights[name]) for name in names}
        rows = [self._local_rows(self._weights[name]) for name in names[:-1]]
        return len(formats) == 1 and not any(count % format.cuts[0] for count in rows for format in formats)

    def claim(self, *names: str) -> Parameter:
        parts = tuple(self._weights[name] for name in names)
        if not self.can_join(*names):
            raise unsupported(
                parts[0], "differs in format from its partner, or ends inside a block of scales"
            )
        for part in parts:
            self._check_cuts(part)
        shape = list(parts[0].local_shape(self._parallel.ranks))
        shape[parts[0].row_axis] = sum(map(self._local_rows, parts))
        return self._claimed.setdefault(names, Parameter(parts, tuple(shape), self._format(parts[0])))

    @property
    def bytes(self) -> int:
        return sum(parameter.bytes for parameter in self._claimed.values())

    def load(self) -> None:
        started = reported = time.monotonic()
        total, loaded = self.bytes, 0
        for parameter in self._claimed.values():
            self._fill(parameter)
            loaded += parameter.bytes
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.info("Loading weights: %d%% of %.2f GiB", 100 * loaded // total, total / 2**30)
        log.info("Loaded %.2f GiB of weights in %.1f s", total / 2**30, time.monotonic() - started)

    def _fill(self, parameter: Parameter) -> None:
        format, place, first = parameter.format, self._device.place, 0
        parameter.packed = tuple(
            torch.empty(each.shape(parameter.shape), dtype=each.dtype, device=place) for each in format.fields
        )
        for part in parameter.parts:
            stored, values = self._source.format_of(part), self._source.read(part, place, self._dtype)
            if part.split is not None:
                size = part.shape[part.split] // self._parallel.ranks
                values = stored.narrow(values, part.split, size * self._parallel.rank, size)
            values = (stored.decode(values),) if isinstance(format, Plain) else values
            targets = format.narrow(parameter.packed, part.row_axis, first, self._local_rows(part))
            for target, value in zip(targets, values, strict=True):
                target.copy_(value)
            first += self._local_rows(part)

    def _format(self, weight: Weight) -> Format:
        stored = self._source.format_of(weight)
        return stored if self._device.capability and not isinstance(stored, Plain) else Plain(self._dtype)

    def _local_rows(self, weight: Weight) -> int:
        return weight.local_shape(self._parallel.ranks)[weight.row_axis]

    def _check_cuts(self, weight: Weight) -> None:
        format, ranks = self._source.format_of(weight), self._parallel.ranks
        if weight.shape[-1] % format.input_multiple:
            raise unsupported(
                weight, f"has {weight.shape[-1]} inputs, not a multiple of {format.input_multiple}"
            )
        if weight.stored.first_row % format.cuts[0]:
            raise unsupported(weight, "holds two matrices that share a block of scales")
        if weight.split and ranks > 1 and weight.shape[weight.split] % (ranks * format.cuts[weight.split]):
            raise unsupported(weight, f"cannot be cut into {ranks} shards")


def unsupported(weight: Weight, fault: str) -> HostlerError:
    name = weight.stored.name.format(expert=0)
    return HostlerError(
        Reason.UNSUPPORTED_MODEL, f"The tensor {name} {fault}. Use another quantization of the model."
    )
