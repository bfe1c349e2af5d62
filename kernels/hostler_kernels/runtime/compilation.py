# SPDX-License-Identifier: Apache-2.0
"""Compiles kernels ahead of use, names their cache on disk, and notices those that compile late."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hostler_kernels.runtime.cuda.launcher import hooks, launcher_for
from hostler_kernels.runtime.cuda.program import Program
from hostler_kernels.runtime.device import Device


@functools.cache
def source_digest(*packages: Path) -> str:
    """A hash of the sources in the given folders, or by default of all the kernels'."""
    digest = hashlib.sha256()
    for root in packages or [Path(__file__).parents[1]]:
        for path in sorted(path for suffix in ("py", "cu", "cuh") for path in root.rglob(f"*.{suffix}")):
            digest.update(str(path.relative_to(root)).encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def cache_namespace(device: Device) -> str:
    """The name of the folder that holds what this build compiles for this kind of device."""
    import triton

    capabilities = (device.capability, device.real.capability)
    parts = (source_digest(), triton.__version__, torch.__version__, torch.version.cuda, capabilities)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def keep_compiled_in(folder: Path) -> None:
    import triton

    triton.knobs.cache.dir = str(folder)


class Launches(NamedTuple):
    triton: set[tuple[Any, str]]  # the specializations that are not yet compiled
    cuda: set[Program]


@contextlib.contextmanager
def find_launches() -> Iterator[Launches]:
    """A dry run: inside it none of our kernels runs, and each launch is noted."""
    import triton

    launches = Launches(set(), set())

    def note(*, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        for value in compile["constants"].values():
            # `preload` would compile another kernel under this one's key.
            if isinstance(value, str) and triton.language.dtype.is_dtype(value):
                raise ValueError(f"{fn.name} has the constant {value!r}, which Triton reads back as a type")
        launches.triton.add((fn.jit_function, compile["specialization_data"]))
        return True  # skips the compilation and the launch

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        hooks.instead_of_launch = launches.cuda.add
        try:
            yield launches
        finally:
            hooks.instead_of_launch = None


def compile_in_parallel(calls: Iterable[Callable[[], object]], device: Device, threads: int) -> None:
    """Compiles the kernels that `calls` would launch.

    Failures are left for the screen, which meets them again and records the reason.
    """
    import triton

    with ThreadPoolExecutor(1) as pool, find_launches() as launches:
        pool.submit(triton.runtime.cache.triton_key)  # it hashes its whole library, which takes a second
        for call in calls:
            with contextlib.suppress(Exception):
                call()

    def build(function: Any, specialization: str) -> None:
        kernel = function.preload(specialization)
        # The launcher is a C module, which the first launch would otherwise compile.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

    with ThreadPoolExecutor(threads) as pool:
        for launch in launches.triton:
            pool.submit(build, *launch)
        for program in launches.cuda:
            pool.submit(launcher_for, program, device)


class CompilationWatch:
    """Lists the kernels that this process compiles, or loads from the cache, from now on."""

    def __init__(self, device: Device) -> None:
        self.kernels: list[str] = []
        if device.torch_device.type != "cpu":
            import triton

            triton.knobs.runtime.jit_post_compile_hook = lambda *, repr, **_: self.kernels.append(repr)
            hooks.after_load = lambda program: self.kernels.append(repr(program))
