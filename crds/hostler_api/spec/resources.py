# SPDX-License-Identifier: Apache-2.0
"""`spec.resources`: what each pod asks of its node."""

from typing import ClassVar

from pydantic import Field

from hostler_api.quantity import Quantity, to_number
from hostler_api.rules import Rule, RuledSchema

GPU = "nvidia.com/gpu"
_GPU_PREFIX = "nvidia.com/"  # MIG slices and shared GPUs have names of their own.


def _cel_quantity(expression: str) -> str:
    return f"quantity(string({expression}))"


class Resources(RuledSchema):
    """What each pod asks of its node."""

    limits: dict[str, Quantity] = Field(default={}, max_length=8)
    """The most that a pod may use: cpu, memory, nvidia.com/gpu. With no GPU here, the engine uses the CPU."""
    requests: dict[str, Quantity] = Field(default={}, max_length=8)
    """What the scheduler sets aside for a pod. Default: the limits."""

    rules: ClassVar = (
        Rule(
            "requests",
            "must not exceed the limits",
            "!has(self.requests) || !has(self.limits) || self.requests.all(name, !(name in self.limits) || "
            f"!{_cel_quantity('self.requests[name]')}.isGreaterThan({_cel_quantity('self.limits[name]')}))",
            lambda resources: all(
                to_number(request) <= to_number(resources.limits.get(name, request))
                for name, request in resources.requests.items()
            ),
        ),
        Rule(
            "limits",
            "must name the GPU that requests names",
            f"!has(self.requests) || self.requests.all(name, !name.startsWith('{_GPU_PREFIX}') || "
            "(has(self.limits) && name in self.limits))",
            lambda resources: all(
                name in resources.limits for name in resources.requests if name.startswith(_GPU_PREFIX)
            ),
        ),
        Rule(
            "limits",
            f"{GPU} must be 0 or 1, since a replica runs on one device",
            f"!has(self.limits) || !('{GPU}' in self.limits) || string(self.limits['{GPU}']) in ['0', '1']",
            lambda resources: str(resources.limits.get(GPU, 0)) in ("0", "1"),
        ),
    )

    @property
    def has_gpu(self) -> bool:
        return any(name.startswith(_GPU_PREFIX) and to_number(count) for name, count in self.limits.items())
