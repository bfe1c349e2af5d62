# SPDX-License-Identifier: Apache-2.0
"""A CUDA kernel gives the same bits twice. Racecheck runs these, since they launch nothing of cuBLAS's."""

import pytest
import torch

from hostler_kernels.encoding import viterbi
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.screen import _outcome, example
from tests.kernels.cases import SMALL, SMALL_FOR_MMA, mma_trials, problem_of, trial_name, trials
from tests.kernels.volta_cases import V100, VOLTA_SMALL, volta_trials
from tests.support.driving import kernel_device
from tests.support.push_ranks import faults_of_ranks_in_turn

pytestmark = pytest.mark.gpu
IN_CUDA = (
    ".thin",
    "warpgroup",
    ".quantized",
    ".exl3",
    ".exl3-grid",
    ".exl3-serial",
    ".radix",
    ".winners",
    ".read-few",
    "delta.fused",
)
TRIALS = [
    (trial, torch.bfloat16)
    for trial in trials(SMALL, torch.bfloat16)
    if trial[1].name.endswith(IN_CUDA) or trial[0].is_stage
]
TRIALS += [(trial, torch.float16) for trial in volta_trials(VOLTA_SMALL) if "expanded" not in trial[1].name]
TRIALS += [(trial, torch.bfloat16) for trial in mma_trials(SMALL_FOR_MMA)]


@pytest.mark.parametrize(
    ("trial", "dtype"), TRIALS, ids=[f"{trial_name(trial)}-{dtype}" for trial, dtype in TRIALS]
)
def test_a_route_repeats(trial, dtype):
    operator, route, kind, sizes, row_counts = trial
    is_volta = dtype == torch.float16
    problem = problem_of(kind, sizes, kernel_device().posing_as(V100) if is_volta else kernel_device(), dtype)
    for rows in row_counts:
        arguments = list(example(operator, problem, rows))
        if route.name == "delta.fused" and not is_volta:  # so that every chunk takes the CUDA kernel
            arguments[2] = arguments[2]._replace(num_decodes=len(arguments[2].plan))
        first, second = (_outcome(operator, route.load(), problem, tuple(arguments)) for _ in range(2))
        assert all(map(torch.equal, first, second))


def test_the_push_collectives_are_right_with_one_rank_at_a_time():
    assert faults_of_ranks_in_turn(kernel_device(), torch.bfloat16, 4, [(1, 6144), (37, 40)]) == []


def test_the_encoder_repeats():
    device = kernel_device()
    tiles = RandomInputs(device.torch_device, torch.float32, 0).normal(1, 256)
    assert torch.equal(*(viterbi.search(tiles, 6, "mcg", device) for _ in range(2)))
