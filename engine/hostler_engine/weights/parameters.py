# SPDX-License-Identifier: Apache-2.0
"""Layers register their weights and get them later, so that sizes and routes are known before any read."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hostler_api.models.weight import Weight
from hostler_engine.weights.shards import Shards, unsupported
from hostler_kernels.formats.activation_scheme import ActivationScheme
from hostler_kernels.formats.base import CheckpointFormat, Format, Packed, Plain, Prepacked
from hostler_kernels.ops.host_table.reference import allocate_table
from hostler_kernels.runtime.device import Device

log = logging.getLogger(__name__)
_LOG_SECONDS = 5
_HELD_DTYPES = {"float32": torch.float32, "int64": torch.int64, "host-fp8": torch.float8_e4m3fn}


@dataclass
class Parameter:
    """The weights that one operator reads, concatenated along their output features."""

    parts: tuple[Weight, ...]
    shape: tuple[int, ...]
    format: CheckpointFormat
    layout: Format  # This is `format`, unless the routes that will read it ask for a prepack.
    packed: Packed = field(init=False)

    @property
    def value(self) -> Tensor:
        """The tensor of a parameter that is not quantized."""
        return self.packed[0]

    @property
    def is_on_host(self) -> bool:
        return self.parts[0].host_bytes(1) > 0

    @property
    def bytes(self) -> int:
        return self.layout.bytes(self.shape)


class _Progress:
    def __init__(self, total: int, on_progress: Callable[[int], None]) -> None:
        self._total = total
        self._on_progress = on_progress
        self._loaded = 0
        self._percent = 0
        self._started_at = self._logged_at = time.monotonic()
        on_progress(0)

    def add(self, size: int) -> None:
        self._loaded += size
        if (percent := min(99, 100 * self._loaded // self._total)) > self._percent:
            self._percent = percent
            self._on_progress(percent)
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("Loading weights: %d%% of %.2f GiB", percent, self._total / 2**30)

    def finish(self) -> None:
        self._on_progress(100)
        log.info(
            "Loaded %.2f GiB of weights in %.1f s", self._total / 2**30, time.monotonic() - self._started_at
        )


class Parameters:
    """A GPU keeps quantized weights packed. A CPU would decode them at each step, so it dequantizes them."""

    def __init__(self, shards: Shards, device: Device, dtype: torch.dtype) -> None:
        self.shards = shards
        self._weights = {weight.name: weight for weight in shards.weights()}
        self._device = device
        self._dtype = dtype
        self._tp_size = shards.tp_group.world_size
        self._registered: dict[tuple[str, ...], Parameter] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def names_under(self, prefix: str) -> list[str]:
        """Returns the names with that prefix, of the weights that this rank holds."""
        return [name for name in self._weights if name.startswith(prefix)]

    def format_of(self, name: str) -> CheckpointFormat:
        stored = self.shards.format_of(self._weights[name])
        held_as = self._weights[name].held_as
        if self._device.capability and held_as == "stored" and not isinstance(stored, Plain):
            return stored
        return Plain(_HELD_DTYPES.get(held_as, self._dtype))

    def activations_of(self, *parameters: Parameter) -> ActivationScheme | None:
        """Returns how the checkpoint's recipe rounds their inputs to FP8, if it does so alike for all."""
        schemes = {self._activations_of(part) for parameter in parameters for part in parameter.parts}
        return schemes.pop() if len(schemes) == 1 else None

    def _activations_of(self, weight: Weight) -> ActivationScheme | None:
        """A matrix that is stored in 16 bits is outside the recipe, even if it is quantized at load."""
        source = self.shards.source
        if not self._device.capability or isinstance(source.format_of(weight), Plain):
            return None
        declared = source.model.recipe.format_of(weight.stored.modules()[0])
        return declared.activations if declared else None

    def can_fuse(self, *names: str) -> bool:
        """Whether these weights can be concatenated into one parameter."""
        format = self.format_of(names[-1])
        return all(
            format.joins_with(self.format_of(name))
            and self._shard_rows(self._weights[name]) % format.cuts[0] == 0
            for name in names[:-1]
        )

    def rows_of(self, *names: str) -> int:
        """The output features of this rank's shards of these weights, together."""
        return sum(self._shard_rows(self._weights[name]) for name in names)

    def register(self, *names: str) -> Parameter:
        """Returns the parameter that will hold these weights. They load in the order of these calls."""
        parts = tuple(self._weights[name] for name in names)
        format = self.format_of(names[0])
        if not self.can_fuse(*names):
            raise unsupported(parts[0], self._why_not_fused(parts[0], parts[-1]))
        for part in parts:
            self.shards.check_alignment(part)
        shape = list(parts[0].shard_shape(self._tp_size))
        shape[parts[0].output_axis] = sum(map(self._shard_rows, parts))
        return self._registered.setdefault(names, Parameter(parts, tuple(shape), format, format))

    def _why_not_fused(self, weight: Weight, partner: Weight) -> str:
        own, other = self.format_of(weight.name), self.format_of(partner.name)
        module = partner.stored.modules()[0]
        if own.name != other.name:
            return f"is in {own.name}, but {module} is in {other.name}, and the two must agree"
        if not other.joins_with(own):
            return f"has other groups or another act-order than {module}, and the two must agree"
        return f"has {self._shard_rows(weight)} outputs on a rank, which end inside a block of {own.cuts[0]}"

    @property
    def bytes(self) -> int:
        """The device memory of all registered parameters."""
        return sum(parameter.bytes for parameter in self._registered.values() if not parameter.is_on_host)

    def load(self, on_progress: Callable[[int], None] = lambda percent: None) -> None:
        """`on_progress` hears each new percentage, and 100 only when every check has passed."""
        parameters = list(self._registered.values())
        progress = _Progress(sum(parameter.bytes for parameter in parameters), on_progress)
        self.allocate()  # first, so that what stays holds no block of the load's scratch memory for good
        parts = [part for parameter in parameters for part in parameter.parts]
        with closing(self.shards.read_all(parts, self._device.torch_device, self._dtype)) as shards:
            for parameter in parameters:
                if isinstance(parameter.layout, Prepacked):
                    parameter.packed = self._load_prepacked(parameter, parameter.layout, shards)
                else:
                    self._fill(parameter, parameter.packed, shards)
                progress.add(parameter.bytes)
            next(shards, None)  # The source ends with its last checks.
        progress.finish()

    def allocate(self) -> None:
        """Gives each parameter its unwritten memory, except those that a route packs as they load."""
        for parameter in self._registered.values():
            if not isinstance(parameter.layout, Prepacked):
                parameter.packed = self._allocate(parameter)

    def _load_prepacked(self, parameter: Parameter, layout: Prepacked, shards: Iterator[Packed]) -> Packed:
        return layout.prepack(self._fill(parameter, self._allocate(parameter), shards))

    def _allocate(self, parameter: Parameter) -> Packed:
        return tuple(
            allocate_table(shape, dtype, self._device)
            if parameter.is_on_host
            else torch.empty(shape, dtype=dtype, device=self._device.torch_device)
            for shape, dtype in parameter.format.tensors(parameter.shape)
        )

    def _fill(self, parameter: Parameter, packed: Packed, shards: Iterator[Packed]) -> Packed:
        """Copies the next shards into `packed`, one for each of the parameter's parts."""
        format = parameter.format
        first = 0
        for part in parameter.parts:
            values = next(shards)
            rows = self._shard_rows(part)
            if isinstance(format, Plain):
                values = (self.shards.format_of(part).decode(values),)
            targets = format.narrow(packed, part.output_axis, first, rows) if format.joins else packed
            for target, value in zip(targets, values, strict=True):
                target.copy_(value.to(target.dtype))  # Even a host table is converted on the device.
            first += rows
        return packed

    def _shard_rows(self, weight: Weight) -> int:
        return weight.shard_shape(self._tp_size)[weight.output_axis]
