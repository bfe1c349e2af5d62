# SPDX-License-Identifier: Apache-2.0
"""Admits and sizes the kernels that are built on `gemv.cuh`."""

import functools
from typing import NamedTuple

from hostler_kernels.formats.base import Format, Plain
from hostler_kernels.formats.integer import Integers
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, Constant, Program
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem, needs_gpu

MAX_WARPS = 16
# The weights of one row that a warp loads in a step: 16 bytes for each of four lanes.
STEP_WEIGHTS = {
    "plain": 32,
    "fp8": 64,
    "fp8-rows": 64,
    "mxfp8": 64,
    "int8": 64,
    "nvfp4": 128,
    "mxfp4": 128,
    "int4": 128,
}


def format_type(format: Format, k: int) -> str:
    """Returns the C++ type that stands for the format of a matrix with `k` inputs."""
    if isinstance(format, Integers):
        return f"Integers<{format.bits}, {format.groups.size or k}, {int(format.groups.compact)}>"
    return FORMAT_TYPES[format.name]


def gemv_contract(problem: Problem, format: Format, *k_sizes: int) -> str | None:
    """Returns the reason why matrices of this format, with these numbers of inputs, cannot take a GEMV."""
    if format.name not in STEP_WEIGHTS:
        return "needs plain, FP8, FP4 or integer weights as they are published"
    if problem.dtype.itemsize > 2:
        return "needs 16-bit activations"
    multiple = 8 if isinstance(format, Plain) else 32
    if any(k % multiple for k in k_sizes):
        return f"needs inputs that are a multiple of {multiple}"
    return needs_gpu(problem)


class Tile(NamedTuple):
    """How a thread block divides the K axis, for a number of tokens that is a power of two."""

    tokens: int
    parts: int  # within one warp
    warps: int  # that share the axis
    steps: int  # that each warp loads at once
    rounds: int  # of such loads

    @property
    def rows(self) -> int:
        """Those of the weights that a thread block takes."""
        return 16 // self.parts

    def lane_vecs(self, format: Format) -> int:
        """The vectors of eight inputs that a lane loads in a round."""
        turns = self.rows // 2 // self.tokens
        return ceil_div(self.steps * STEP_WEIGHTS[format.name] // 32, turns)


class Limits(NamedTuple):
    """Bounds on a tile. Small thread blocks overlap their loads with each other's arithmetic."""

    max_warps: int = MAX_WARPS
    warp_steps: int = 4  # that a warp loads at once, until a thread block has all its warps
    max_steps: int = 5  # that a warp loads at once even then
    takes_rounds: bool = False  # on a long row, where it would otherwise take fewer rows


# Where other limits made a decode step faster on an H100, by the bits of a weight and by 1, 4 or 8 tokens.
_TUNED_LIMITS = {
    # For one token, more warps with fewer steps each.
    (16, 1): Limits(warp_steps=2, max_steps=2),
    (8, 1): Limits(warp_steps=2, max_steps=2),
    # Small thread blocks that keep their rows, since each one reads every token's inputs.
    (8, 4): Limits(max_warps=8, warp_steps=2, max_steps=2, takes_rounds=True),
    (8, 8): Limits(max_warps=8, warp_steps=2, max_steps=2, takes_rounds=True),
    # No fifth step, whose registers leave room for fewer thread blocks.
    (16, 8): Limits(max_steps=4),
    (4, 1): Limits(max_steps=4),
    (4, 4): Limits(max_steps=4),
    (4, 8): Limits(max_steps=4),
}
# From 4 tokens on, INT4 too is faster in small thread blocks that keep their rows.
_INT4_BATCH_LIMITS = Limits(max_warps=8, max_steps=4, takes_rounds=True)


def limits_for(problem: Problem, format: Format, tokens: int) -> Limits:
    """Those of a product with one matrix. Two tokens have the limits of four."""
    if problem.device.capability != 90:
        return Limits()
    if format.name == "int4" and tokens >= 4:
        return _INT4_BATCH_LIMITS
    bits = 512 // STEP_WEIGHTS[format.name]
    return _TUNED_LIMITS.get((bits, 4 if tokens == 2 else tokens), Limits())


def choose_tile(
    problem: Problem,
    format: Format,
    limits: Limits,
    *,
    n: int,
    k: int,
    tokens: int = 1,
    matrices: int = 1,
    warp_sets: int = 1,
    min_rows: int = 2,
) -> Tile:
    """Lets a thread block load all of its weights at once, and gives each SM a few thread blocks."""
    steps = ceil_div(k, STEP_WEIGHTS[format.name])
    tiles = matrices * ceil_div(n, 16)
    max_warps = min(limits.max_warps, MAX_WARPS // warp_sets)
    enough_ctas = 2 * problem.device.num_sms
    parts = 1
    while parts < 8 // max(tokens, min_rows // 2):
        is_too_long = steps > limits.max_steps * max_warps * parts and not limits.takes_rounds
        leaves_sms_idle = tiles * parts < enough_ctas and steps > 4 * parts
        if not (is_too_long or leaves_sms_idle):
            break
        parts *= 2
    steps_per_part = ceil_div(steps, parts)
    warps = min(max_warps, ceil_div(steps_per_part, limits.warp_steps))
    rounds = ceil_div(steps_per_part, limits.max_steps * warps)
    if limits.max_steps == limits.warp_steps:  # There is no step to spare, so fewer warps take whole rounds.
        warps = ceil_div(steps_per_part, rounds * limits.max_steps)
    return Tile(tokens, parts, warps, steps=ceil_div(steps_per_part, warps * rounds), rounds=rounds)


def gemv_program(
    source: str,
    problem: Problem,
    format: Format,
    tile: Tile,
    k: int,
    warp_sets: int = 1,
    /,
    **constants: Constant,
) -> Program:
    settings = {
        "Format": format_type(format, k),
        "Value": problem.dtype,
        "K": k,
        "TOKENS": tile.tokens,
        "K_PARTS": tile.parts,
        "K_WARPS": tile.warps,
        "STEPS": tile.steps,
        "VOLTA": problem.device.capability < 80,
        **constants,
    }
    return Program(source, threads=32 * tile.warps * warp_sets, constants=tuple(settings.items()))


@functools.cache
def plan_gemv(
    source: str,
    problem: Problem,
    format: Format,
    *,
    n: int,
    k: int,
    tokens: int = 1,
    matrices: int = 1,
    warp_sets: int = 1,
    min_rows: int = 2,
    **constants: Constant,
) -> tuple[Program, int]:
    """Returns the program for a matrix of [n, k], and the number of thread blocks that cover its rows.

    `tokens` is a power of two. The launch reads `matrices` matrices in separate thread blocks, or `warp_sets`
    of them in each. A thread block takes at least `min_rows` rows.
    """
    limits = Limits() if matrices * warp_sets > 1 else limits_for(problem, format, tokens)
    tile = choose_tile(
        problem,
        format,
        limits,
        n=n,
        k=k,
        tokens=tokens,
        matrices=matrices,
        warp_sets=warp_sets,
        min_rows=min_rows,
    )
    return gemv_program(source, problem, format, tile, k, warp_sets, **constants), ceil_div(n, tile.rows)
