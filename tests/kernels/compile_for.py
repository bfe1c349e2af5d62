# SPDX-License-Identifier: Apache-2.0
"""Compiles the routes at real sizes for every card, with no GPU, and checks that they fit its shared memory.

Most cards launch the same code with the same tiles, so a dry run first finds the distinct launches. Each is
compiled once: CUDA for sm_90 if that gets it, and all else for the oldest card that does. Triton's products
are compiled for sm_90 as well, whose instructions take other shared memory. Each kernel's largest launch then
meets the remaining compilers. With a single `--card`, every launch is compiled for that card.

It runs in a process of its own, since the other tests put Triton in its interpreter.
"""

import argparse
import ctypes
import functools
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import files, version
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from hostler_api.cards import CARDS
from hostler_kernels.encoding import viterbi
from hostler_kernels.runtime.compilation import find_launches
from hostler_kernels.runtime.cuda import nvrtc
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.random_inputs import RandomInputs
from tests.kernels.cases import REAL, REAL_IN_FLOAT16, problem_of, trials
from tests.kernels.volta_cases import VOLTA_OPERATORS, VOLTA_REAL

HOPPER = CARDS["sm_90"]
CUBLAS_ROUTES = {"linear.cublas", "stage.logits-cublas"}  # They launch none of our kernels.
# The count only moves the splits of a sum, and one for all cards lets them share more code.
_NUM_SMS = 100
_TENSOR_MEMORY_COLUMNS = 512  # of sm_100


class AbsentDriver:
    """Each card is a device, whose number is its capability."""

    capability = 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


DRIVER = AbsentDriver()


class Undrawn(RandomInputs):
    """Values do not matter to a compiler, and untouched memory costs nothing."""

    def normal(self, *shape, scale=1.0, dtype=None):
        return torch.empty(shape, dtype=dtype or self._dtype, device=self._device)

    def bytes(self, low, high, *shape):
        return torch.empty(shape, dtype=torch.uint8, device=self._device)


@functools.lru_cache(maxsize=8)
def example(operator, case, dtype, rows):
    """The arguments of every card. They have no memory at all, unless drawing them needs values."""
    problem = problem_of(*case, device_of(HOPPER), dtype)
    rng = Undrawn(torch.device("cpu"), dtype, 0)
    if any(hasattr(problem, name) for name in ("formats", "out_features", "linear", "experts")):
        rng._device = torch.device("meta")
    return operator.example(problem, rows, rng)


def nvrtc_12(program, capability):
    """CUDA 13 has dropped Volta, and one Python holds the bindings of one release."""
    (path,) = (file.locate() for file in files("nvidia-cuda-nvrtc-cu12") if file.name == "libnvrtc.so.12")
    library = ctypes.CDLL(path)
    unit = ctypes.c_void_p()
    size = ctypes.c_size_t()
    flags = [*nvrtc.options(capability), nvrtc.INCLUDE_OPTION]
    assert (
        library.nvrtcCreateProgram(ctypes.byref(unit), program.text.encode(), b"program", 0, None, None) == 0
    )
    failed = library.nvrtcCompileProgram(unit, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    kind = "ProgramLog" if failed else "CUBIN"
    getattr(library, f"nvrtcGet{kind}Size")(unit, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{kind}")(unit, result)
    assert not failed, result.value.decode()
    return result.raw


def cubin(program, capability):
    """Either compiler's result is kept on disk, by a hash of the files that the program includes."""
    if capability >= 75:
        return nvrtc.cubin(program, capability)
    key = repr((program.digest(), nvrtc.options(capability), version("nvidia-cuda-nvrtc-cu12")))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = cache.get_file("cubin") or cache.put(nvrtc_12(program, capability), "cubin")
    return Path(path).read_bytes()


class Usage(NamedTuple):
    shared: int
    registers: int | None = None  # Triton's are known only once a GPU has loaded the kernel.
    has_dot: bool = False  # Triton then picks instructions and shared memory by the card.
    fault: str | None = None


def compile_program(program, card):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin(program, card.capability))
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    shared, registers, stack = (
        int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("SHARED", "REG", "STACK")
    )
    fault = f"{program} spills {stack} bytes on {card.architecture}" if stack else None
    return Usage(shared, registers, fault=fault)


def compile_triton(function, specialization, card):
    DRIVER.capability = card.capability
    kernel = function.preload(specialization)
    assert (kernel.metadata.tmem_size or 0) <= _TENSOR_MEMORY_COLUMNS, f"{function} lacks tensor memory"
    fault = f"{function} races with its wgmma" if leaves_registers_in_flight(kernel.asm["ttgir"]) else None
    return Usage(kernel.metadata.shared, has_dot="tt.dot" in kernel.asm["ttir"], fault=fault)


def leaves_registers_in_flight(ttgir):
    """Whether a product that reads registers can outlast a pass of its loop, and see them rewritten."""
    reads_registers = re.search(r"warp_group_dot .*isAsync = true.* : tensor<", ttgir)
    return bool(reads_registers and re.search(r"warp_group_dot_wait .*pending\w = [1-9]", ttgir))


@dataclass
class Launch:
    """One kernel with one set of constants."""

    kernel: object  # a CUDA source's path, or a Triton function
    routes: set = field(default_factory=set)  # pairs of a route's name and a card
    compilers: dict = field(default_factory=dict)  # by each card that gets it
    dynamic_shared: dict = field(default_factory=dict)  # of a CUDA program, by card
    usages: dict = field(default_factory=dict)  # by each card that it was compiled for

    def compile(self, card):
        if card in self.compilers and card not in self.usages:
            self.usages[card] = self.compilers[card](card)

    @property
    def first(self):
        return next(iter(self.usages.values()))

    def shared(self, card):
        """The card's own figure, or else that of the card which is most like it."""
        like = HOPPER if card.capability == 100 else card
        return self.usages.get(card, self.usages.get(like, self.first)).shared + self.dynamic_shared[card]


def identity(function, specialization):
    """A Triton launch, less its card and whether that card starts kernels early."""
    data = json.loads(specialization)
    constants = zip(data["constant_keys"], data["constant_vals"], strict=True)
    constants = [value for (index, *_), value in constants if function.arg_names[index] != "PDL"]
    options = [data["options"][name] for name in ("num_warps", "num_stages")]
    return function, repr((data["signature"], constants, data["attrs_keys"], data["attrs_vals"], options))


def program_identity(program):
    """A CUDA launch, less the length of its ring of stages, which follows the card's shared memory."""
    return program.source, program.threads, tuple(each for each in program.constants if each[0] != "STAGES")


def device_of(card):
    return Device(torch.device("cpu"), card.product, card.capability, _NUM_SMS, card.shared_memory)


def call_route(route, operator, case, card, dtype, rows):
    route.load()(problem_of(*case, device_of(card), dtype), *example(operator, case, dtype, rows))


def all_calls(cards):
    """Yields a card, a route's name, whether the card prefers that route there, and a call of it."""
    runs = [
        (case, card, torch.bfloat16 if card.capability >= 80 else torch.float16)
        for case in REAL
        for card in cards
    ]
    runs += [(case, card, torch.float16) for case in REAL_IN_FLOAT16 for card in cards]
    if any(card.capability >= 80 for card in cards):  # The older cards' own kernels then take fewer cases.
        runs = [run for run in runs if run[1].capability >= 80 or run[0][0].name not in VOLTA_OPERATORS]
    runs += [(case, card, torch.float16) for case in VOLTA_REAL for card in cards if card.capability < 80]
    for case, card, dtype in runs:
        served = set()
        for operator, route, kind, sizes, row_counts in trials([case], dtype, [device_of(card)]):
            for rows in row_counts:
                call = functools.partial(call_route, route, operator, (kind, sizes), card, dtype, rows)
                yield card, route.name, rows not in served, call
            served.update([] if route.lossy else row_counts)
    for card in cards:
        for bits in (2, 3, 8):
            search = functools.partial(viterbi.search, torch.empty(1, 256), bits, "mcg", device_of(card))
            if viterbi.fits(bits, device_of(card)):
                yield card, "online.exl3", True, search


def distinct_launches(cards, prefixes):
    """A route that would only step in for a failed one gets a single case, unless `prefixes` name it."""
    found = {}
    seen = set()
    for card, route, is_preferred, call in all_calls(cards):
        is_wanted = route.startswith(prefixes) if prefixes else is_preferred or (card, route) not in seen
        if not is_wanted or route in CUBLAS_ROUTES:
            continue
        seen.add((card, route))
        DRIVER.capability = card.capability
        with find_launches() as launches:
            call()
        keyed = [
            (identity(*each), each[0], functools.partial(compile_triton, *each), 0)
            for each in sorted(launches.triton, key=repr)
        ]
        keyed += [
            (program_identity(each), each.source, functools.partial(compile_program, each), each.shared_bytes)
            for each in sorted(launches.cuda, key=repr)
        ]
        for key, kernel, compiler, dynamic_shared in keyed:
            launch = found.setdefault(key, Launch(kernel))
            launch.routes.add((route, card))
            launch.dynamic_shared[card] = dynamic_shared
            launch.compilers[card] = compiler
    return list(found.values())


def compile_all(launches, cards):
    by_kernel = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch)
        if not (isinstance(launch.kernel, str) and HOPPER in launch.compilers):
            launch.compile(min(launch.compilers, key=lambda card: card.capability))
        if not launch.usages or launch.first.has_dot:
            launch.compile(HOPPER)
    # For sm_86 and sm_89, Triton makes what it does for sm_80.
    for own in by_kernel.values():
        for card in cards:
            served = [launch for launch in own if card in launch.compilers]
            if not served or any(card in launch.usages for launch in served):
                continue
            largest = max(served, key=lambda launch: launch.shared(card))
            if (
                largest.first.registers
                or card.capability == 120
                or (card.capability == 100 and largest.first.has_dot)
            ):
                largest.compile(card)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help="the starts of names")
    parser.add_argument("--card", choices=CARDS, action="append")
    arguments = parser.parse_args()
    cards = [CARDS[name] for name in arguments.card or CARDS]
    triton.runtime.driver.set_active(DRIVER)
    launches = distinct_launches(cards, tuple(arguments.routes))
    compile_all(launches, cards)

    faults = [usage.fault for launch in launches for usage in launch.usages.values() if usage.fault]
    for route in sorted({route for launch in launches for route, _ in launch.routes}):
        for card in cards:
            if own := [launch for launch in launches if (route, card) in launch.routes]:
                shared = max(launch.shared(card) for launch in own)
                registers = max(launch.usages.get(card, launch.first).registers or 0 for launch in own)
                print(f"{route} {card.architecture}: {shared} shared bytes, {registers or '?'} registers")
                if shared > card.shared_memory:
                    faults.append(f"{route} takes {shared} bytes on {card.architecture}")
    print(f"{sum(len(launch.usages) for launch in launches)} compilations of {len(launches)} launches")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
