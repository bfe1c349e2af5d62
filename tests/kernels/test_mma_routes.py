# SPDX-License-Identifier: Apache-2.0
"""The pipelined routes of the cards with no wgmma, in the tiles that those cards get."""

import itertools
from dataclasses import replace

import pytest
import torch

from hostler_api.cards import CARDS
from hostler_kernels.formats.groups import Groups
from hostler_kernels.formats.integer import Int4, Int8
from hostler_kernels.formats.scaled import SCALED
from hostler_kernels.ops.moe.experts import warpgroup
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.runtime.screen import screen
from tests.kernels.cases import REAL, REAL_IN_FLOAT16, SMALL_FOR_MMA, mma_trials, problem_of, trial_name
from tests.support.driving import kernel_device


def check(trial, dtype, card="sm_120", num_sms=None):
    operator, route, kind, sizes, row_counts = trial
    device = kernel_device().posing_as(CARDS[card])
    if num_sms:  # With few, a thread block has many tiles or keys, and goes round its ring of stages.
        device = replace(device, num_sms=num_sms, host=replace(device.real, num_sms=num_sms))
    problem = problem_of(kind, sizes, device, dtype)
    faults = [screen(operator, route.load(), problem, rows, route.compare) for rows in row_counts]
    assert faults == [None] * len(row_counts)


def each_trial(cases):
    return pytest.mark.parametrize("trial", mma_trials(cases), ids=trial_name)


@pytest.mark.slow
@each_trial(SMALL_FOR_MMA)
def test_mma_in_the_emulator(trial):
    check(trial, torch.float16, num_sms=4)


@pytest.mark.gpu
@each_trial(SMALL_FOR_MMA)
def test_mma_on_the_gpu_at_ragged_sizes(trial):
    """An A100 waits at barriers, and converts FP8, with other instructions."""
    check(
        trial, torch.bfloat16, "sm_80" if kernel_device().real.shared_memory > 2**17 else "sm_89", num_sms=4
    )


@pytest.mark.gpu
@each_trial(REAL)
def test_mma_on_the_gpu_at_real_sizes(trial):
    check(trial, torch.bfloat16, "sm_120" if kernel_device().real.capability >= 90 else "sm_89")


@pytest.mark.gpu
@each_trial(REAL_IN_FLOAT16)
def test_mma_on_the_gpu_at_real_sizes_in_float16(trial):
    check(trial, torch.float16, "sm_89")


GROUPS = [Groups(), *(Groups(size=size, compact=compact) for size in (32, 64) for compact in (False, True))]
FORMATS = [kind() for kind in SCALED] + [kind(each) for kind in (Int4, Int8) for each in GROUPS]


def test_every_format_gets_two_stages_within_99_kib():
    device = kernel_device().posing_as(CARDS["sm_120"])
    for format, experts, per_expert in itertools.product(FORMATS, (8, 1024), (1, 32, 512)):
        problem = ExpertsProblem(device, torch.bfloat16, experts, 1, 2048, 512, format)
        tile = warpgroup._choose_mma_tile(problem, experts * per_expert)
        program, _ = warpgroup._plan(problem, tile, format, is_up=True, k=2048, inputs=2048, fan_out=1)
        assert dict(program.constants)["STAGES"] >= 2, program
        assert tile.ctas_per_sm * (program.shared_bytes + 8 * experts + 1280) <= 100 * 1024, program
