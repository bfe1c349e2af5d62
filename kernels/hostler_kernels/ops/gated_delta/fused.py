# SPDX-License-Identifier: Apache-2.0
"""Sends the chunks that decode to `gated_delta_recurrent.cu`, and the others to chunked.py or serial.py."""

import functools
from typing import Any

from torch import Tensor

from hostler_kernels.ops.gated_delta.chunked import chunked_prefill
from hostler_kernels.ops.gated_delta.reference import DeltaStep, GatedDeltaProblem
from hostler_kernels.ops.gated_delta.serial import serial_prefill
from hostler_kernels.runtime.batch import COUNT, FIRST, PLAN_WIDTH, REQUEST, YIELDS
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program, float_bits
from hostler_kernels.runtime.rounding import ceil_div


def decode(
    problem: GatedDeltaProblem,
    inputs: Tensor,
    states: Tensor,
    step: DeltaStep,
    log_rates: Tensor,
    time_bias: Tensor,
) -> Tensor:
    """Returns room for all of the step's results, which has those of the chunks that decode."""
    out = inputs.new_empty(len(inputs), problem.heads, problem.value_dim)
    if step.num_decodes:
        grid = (ceil_div(problem.value_dim, 32), problem.heads, step.num_decodes)
        launch_program(
            _recurrent_program(problem),
            grid,
            problem.device,
            inputs,
            states[0],
            step.plan,
            step.positions,
            step.ring[0],
            step.num_accepted_drafts[0],
            log_rates,
            time_bias,
            out,
            states.stride(0),
            step.ring.stride(0),
            step.num_accepted_drafts.stride(0),
        )
    return out


def gated_delta_rule(
    problem: GatedDeltaProblem,
    inputs: Tensor,
    states: Tensor,
    step: DeltaStep,
    log_rates: Tensor,
    time_bias: Tensor,
) -> Tensor:
    out = decode(problem, inputs, states, step, log_rates, time_bias)
    if step.num_decodes < len(step.plan):
        arguments = (problem, inputs, states, step, log_rates, time_bias, out)
        if problem.device.capability >= 80:
            chunked_prefill(*arguments)
        else:
            serial_prefill(*arguments, shape_constants(problem))
    return out


def shape_constants(problem: GatedDeltaProblem) -> dict[str, Any]:
    """The constants that all of the CUDA kernels have."""
    return {
        "Value": problem.dtype,
        "KEY_HEADS": problem.key_heads,
        "HEADS": problem.heads,
        "KEY_DIM": problem.key_dim,
        "VALUE_DIM": problem.value_dim,
        "BY_CHANNEL": problem.decays_by_channel,
        "LOWER_BOUND_BITS": float_bits(problem.lower_bound or 0),
        "PLAN_WIDTH": PLAN_WIDTH,
        "REQUEST": REQUEST,
        "FIRST": FIRST,
        "COUNT": COUNT,
        "YIELDS": YIELDS,
    }


@functools.cache
def _recurrent_program(problem: GatedDeltaProblem) -> Program:
    return Program.of(
        "ops/gated_delta/gated_delta_recurrent.cu",
        threads=256,
        RING_LENGTH=problem.draft_depth + 1,
        **shape_constants(problem),
    )
