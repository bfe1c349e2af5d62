# SPDX-License-Identifier: Apache-2.0
"""Compiles every admitted route for one architecture, with no GPU, and prints each kernel's shared memory.

It runs in a process of its own, since the other tests put Triton in its interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hostler_kernels.compilation import find_launches
from hostler_kernels.device import Device
from hostler_kernels.draw import Draw
from tests.kernels.cases import REAL, problem_of, trials


class AbsentDriver:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Undrawn(Draw):
    """Values do not matter to a compiler, and untouched memory costs nothing."""

    def normal(self, *shape, scale=1.0, dtype=None):
        return torch.empty(shape, dtype=dtype or self._dtype)


def main(capability, shared_memory):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    device = Device(torch.device("cpu"), f"sm_{capability}", capability, 100, shared_memory)
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    routes = {}
    for operator, route, kind, sizes, row_counts in trials(REAL):
        problem = problem_of(kind, sizes, device, dtype)
        if route.contract(problem) or route.name == "linear.cublas":
            continue
        for rows in row_counts:
            arguments = operator.example(problem, rows, Undrawn(device.place, dtype, 0))
            with find_launches() as launches:
                route.load()(problem, *arguments)
            routes.setdefault(route.name, []).extend(
                function.preload(specialization).metadata.shared for function, specialization in launches
            )
    print(json.dumps(routes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
