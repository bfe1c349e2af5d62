# SPDX-License-Identifier: Apache-2.0
"""Layers claim their weights first and get them later, so that sizes and routes are known before any read."""

import logging
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hostler_api.models.weight import Weight
from hostler_engine.weights.shares import Shares, unsupported
from hostler_kernels.device import Device
from hostler_kernels.formats import Format, Packed, Plain, Published
from hostler_kernels.formats.layout import Prepacked
from hostler_kernels.host_table import allocate_table

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_HELD_TYPES = {"float32": torch.float32, "int64": torch.int64, "host-fp8": torch.float8_e4m3fn}


@dataclass
class Parameter:
    """Named parts that one product reads, one after another along their output features."""

    parts: tuple[Weight, ...]
    shape: tuple[int, ...]
    format: Published
    layout: Format  # the same, unless the routes that will read it ask for a prepack
    packed: Packed = field(init=False)

    @property
    def value(self) -> Tensor:
        """Of a plain parameter."""
        return self.packed[0]

    @property
    def is_on_host(self) -> bool:
        return self.parts[0].host_bytes(1) > 0

    @property
    def bytes(self) -> int:
        return self.layout.bytes(self.shape)


class Parameters:
    """A GPU keeps quantized weights packed. A CPU would decode them at each step, so it expands them."""

    def __init__(self, shares: Shares, device: Device, dtype: torch.dtype) -> None:
        self.shares = shares
        self._weights = {weight.name: weight for weight in shares.weights()}
        self._device = device
        self._dtype = dtype
        self._ranks = shares.parallel.ranks
        self._claimed: dict[tuple[str, ...], Parameter] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def named(self, prefix: str) -> list[str]:
        """Of several weights alike, those that this rank holds."""
        return [name for name in self._weights if name.startswith(prefix)]

    def format_of(self, name: str) -> Published:
        stored, held_as = self.shares.format_of(self._weights[name]), self._weights[name].held_as
        if self._device.capability and held_as == "stored" and not isinstance(stored, Plain):
            return stored
        return Plain(_HELD_TYPES.get(held_as, self._dtype))

    def can_join(self, *names: str) -> bool:
        format = self.format_of(names[-1])
        return all(
            format.joins
            and self.format_of(name) == format
            and self._local_rows(self._weights[name]) % format.cuts[0] == 0
            for name in names[:-1]
        )

    def claim(self, *names: str) -> Parameter:
        parts, format = tuple(self._weights[name] for name in names), self.format_of(names[0])
        if not self.can_join(*names):
            raise unsupported(
                parts[0], "differs in format from its partner, or ends inside a block of scales"
            )
        for part in parts:
            self.shares.check_cuts(part)
        shape = list(parts[0].local_shape(self._ranks))
        shape[parts[0].row_axis] = sum(map(self._local_rows, parts))
        return self._claimed.setdefault(names, Parameter(parts, tuple(shape), format, format))

    @property
    def bytes(self) -> int:
        """On the device."""
        return sum(parameter.bytes for parameter in self._claimed.values() if not parameter.is_on_host)

    def load(self) -> None:
        started = reported = time.monotonic()
        total, loaded = sum(parameter.bytes for parameter in self._claimed.values()), 0
        for parameter in self._claimed.values():
            self._fill(parameter)
            loaded += parameter.bytes
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.info("Loading weights: %d%% of %.2f GiB", 100 * loaded // total, total / 2**30)
        log.info("Loaded %.2f GiB of weights in %.1f s", total / 2**30, time.monotonic() - started)

    def _fill(self, parameter: Parameter) -> None:
        format, place, first = parameter.format, self._device.place, 0
        packed = tuple(
            allocate_table(shape, dtype, self._device)
            if parameter.is_on_host
            else torch.empty(shape, dtype=dtype, device=place)
            for shape, dtype in format.tensors(parameter.shape)
        )
        for part in parameter.parts:
            values, rows = self.shares.read(part, place, self._dtype), self._local_rows(part)
            values = (self.shares.format_of(part).decode(values),) if isinstance(format, Plain) else values
            targets = format.narrow(packed, part.row_axis, first, rows) if format.joins else packed
            for target, value in zip(targets, values, strict=True):
                target.copy_(value.to(target.dtype))  # converted on the device, also for a table on the host
            first += rows
        parameter.packed = (
            parameter.layout.prepack(packed) if isinstance(parameter.layout, Prepacked) else packed
        )

    def _local_rows(self, weight: Weight) -> int:
        return weight.local_shape(self._ranks)[weight.row_axis]
