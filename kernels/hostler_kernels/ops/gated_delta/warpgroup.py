# SPDX-License-Identifier: Apache-2.0
"""The chunked delta rule on wgmma. The kernels are `gated_delta_solve.cu` and `gated_delta_scan.cu`."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from hostler_kernels.ops.gated_delta.fused import decode, shape_constants
from hostler_kernels.ops.gated_delta.reference import DeltaStep, GatedDeltaProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program, aligned_contiguous
from hostler_kernels.runtime.rounding import ceil_div

_TILE = 64
_COLUMNS = 64  # of the values, in one thread block of the scan
_PANEL_BYTES = _TILE * 128
_RECORD_BYTES = 2 * _PANEL_BYTES + 5 * 4 * _TILE  # two matrices and five factors; tile_record.cuh asserts it
_COUPLING_BYTES = 4 * _TILE * (_TILE + 4)


@functools.cache
def _programs(problem: GatedDeltaProblem) -> tuple[Program, Program]:
    solve = Program.pipelined(
        "ops/gated_delta/gated_delta_solve.cu",
        stages=1,
        stage_bytes=max(4 * _PANEL_BYTES, problem.heads // problem.key_heads * _COUPLING_BYTES),
        RECORD_BYTES=_RECORD_BYTES,
        **shape_constants(problem),
    )
    scan = Program.pipelined(
        "ops/gated_delta/gated_delta_scan.cu",
        stages=3,
        stage_bytes=5 * _PANEL_BYTES
        + ceil_div(_RECORD_BYTES, 1024) * 1024,  # keys, queries, values, a record
        RECORD_BYTES=_RECORD_BYTES,
        **shape_constants(problem),
    )
    return replace(solve, threads=128), replace(scan, threads=256)


def gated_delta_rule(
    problem: GatedDeltaProblem,
    inputs: Tensor,
    states: Tensor,
    step: DeltaStep,
    log_rates: Tensor,
    time_bias: Tensor,
) -> Tensor:
    out = decode(problem, inputs, states, step, log_rates, time_bias)
    prompts = step.plan[step.num_decodes :]
    if not len(prompts):
        return out
    inputs = aligned_contiguous(inputs)
    tiles = ceil_div(len(inputs), _TILE) + len(step.save_ends) - 1
    records = inputs.new_empty(tiles + len(prompts), problem.heads, _RECORD_BYTES, dtype=torch.uint8)
    solve, scan = _programs(problem)
    launch_program(
        solve,
        (problem.key_heads, tiles, len(prompts)),
        problem.device,
        inputs,
        prompts,
        step.save_ends,
        log_rates,
        time_bias,
        records,
    )
    launch_program(
        scan,
        (problem.value_dim // _COLUMNS, problem.heads, len(prompts)),
        problem.device,
        inputs,
        states[0],
        prompts,
        step.save_ends,
        records,
        out,
        states.stride(0),
        len(states) - 1,
    )
    return out
