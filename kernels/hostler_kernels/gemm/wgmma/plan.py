# SPDX-License-Identifier: Apache-2.0
"""Admits and sizes the kernels that are built on `grouped_gemm.cuh`."""

import functools
from dataclasses import replace
from typing import NamedTuple

from hostler_kernels.runtime.cuda.program import Constant, Program
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem, needs_wgmma

_RESERVED_BYTES = 3 * 1024  # of a thread block's shared memory, beside the stages and the experts' counts


class WgmmaTile(NamedTuple):
    tile_m: int  # the most assignments in a tile
    n_tiles: int  # a tile has this many times 128 rows of weights
    ctas_per_sm: int
    wgmma: bool = True  # or else mma
    is_long: bool = False  # A stage has 128 bytes of each row's codes, where the format and the matrix allow.
    consumers: int = 2  # The warpgroups that share the rows of weights. Four need two `n_tiles`.

    def stage_bytes(self, input_bytes: int, weight_bytes: int) -> int:
        """A stage holds `input_bytes` for each assignment, and `weight_bytes` for each row of weights."""
        return ceil_div(self.tile_m * input_bytes + 128 * self.n_tiles * weight_bytes, 1024) * 1024

    def stages(self, device: Device, num_experts: int, stage_bytes: int, other_bytes: int = 0) -> int:
        free_bytes = (
            device.shared_memory // self.ctas_per_sm - _RESERVED_BYTES - 16 * num_experts - other_bytes
        )
        return min(8, free_bytes // stage_bytes)


def too_many_experts(num_experts: int) -> str | None:
    """The experts are limited, since a thread block counts every expert's tiles in its shared memory."""
    return "needs at most 1,024 experts" if num_experts > 1024 else None


def wgmma_contract(problem: Problem, num_experts: int) -> str | None:
    return too_many_experts(num_experts) or needs_wgmma(problem)


@functools.cache
def plan_wgmma(
    source: str,
    device: Device,
    tile: WgmmaTile,
    *,
    num_experts: int,
    n: int,
    k: int,
    input_bytes: int,
    weight_bytes: int,
    other_bytes: int = 0,
    **constants: Constant,
) -> tuple[Program, tuple[int]]:
    """Returns the program and the grid for experts of [n, k].

    The bytes are those of `stage_bytes`, and `other_bytes` is shared memory that the kernel declares.
    """
    if n % (128 * tile.n_tiles):
        tile = tile._replace(n_tiles=1, consumers=2)
    stage_bytes = tile.stage_bytes(input_bytes, weight_bytes)
    program = Program.pipelined(
        source,
        stages=tile.stages(device, num_experts, stage_bytes, other_bytes),
        stage_bytes=stage_bytes,
        other_bytes=0,
        wgmma=tile.wgmma,
        EXPERTS=num_experts,
        K=k,
        TILE_M=tile.tile_m,
        N_TILES=2 * tile.n_tiles // tile.consumers,
        CTAS_PER_SM=tile.ctas_per_sm,
        **constants,
    )
    return replace(program, threads=128 * (1 + tile.consumers)), (tile.ctas_per_sm * device.real.num_sms,)
