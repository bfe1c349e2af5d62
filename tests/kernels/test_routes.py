# SPDX-License-Identifier: Apache-2.0
"""Every route agrees with its operator's reference."""

import pytest
import torch

from hostler_kernels.library import ROUTE_NAMES
from hostler_kernels.screen import screen
from tests.kernels.cases import REAL, SMALL, problem_of, trial_name, trials
from tests.support.driving import kernel_device


def check(trial, dtype):
    operator, route, kind, sizes, row_counts = trial
    problem = problem_of(kind, sizes, kernel_device(), dtype)
    assert route.contract(problem) is None
    assert [screen(operator, route.load(), problem, rows) for rows in row_counts] == [None] * len(row_counts)


@pytest.mark.parametrize("cases", [SMALL, REAL], ids=["small", "real"])
def test_the_cases_cover_every_route(cases):
    assert {route.name for _, route, _, _, row_counts in trials(cases) if row_counts} == set(ROUTE_NAMES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("trial", list(trials(SMALL)), ids=trial_name)
def test_route_in_the_interpreter(trial, dtype):
    check(trial, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("trial", list(trials(SMALL)), ids=trial_name)
def test_route_on_the_gpu_at_ragged_sizes(trial, dtype):
    check(trial, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("trial", list(trials(REAL)), ids=trial_name)
def test_route_on_the_gpu_at_real_sizes(trial):
    check(trial, torch.bfloat16)
