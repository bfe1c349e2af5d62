# SPDX-License-Identifier: Apache-2.0
"""Every route agrees with its operator's reference."""

import inspect

import pytest
import torch

from hostler_kernels.formats.scaled import NVFP4
from hostler_kernels.library import OPERATORS, ROUTE_NAMES
from hostler_kernels.ops.attention.gqa.op import PREFILL_ATTENTION
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.moe.experts import warpgroup
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.runtime.batch import FIRST, REQUEST
from hostler_kernels.runtime.screen import example, screen
from tests.kernels.cases import (
    IS_POSED,
    REAL,
    REAL_DTYPE,
    REAL_IN_FLOAT16,
    SMALL,
    SMALL_FOR_MMA,
    mma_trials,
    problem_of,
    real_trials,
    trial_name,
    trials,
)
from tests.kernels.volta_cases import VOLTA_REAL, VOLTA_SMALL, volta_trials
from tests.support.driving import kernel_device, on_either_device


def check(trial, dtype):
    operator, route, kind, sizes, row_counts = trial
    problem = problem_of(kind, sizes, kernel_device(), dtype)
    faults = [screen(operator, route.load(), problem, rows, route.compare) for rows in row_counts]
    assert faults == [None] * len(row_counts)


def each_trial(cases, *dtypes):
    pairs = [(trial, dtype) for dtype in dtypes for trial in trials(cases, dtype)]
    names = [f"{trial_name(trial)}-{dtype}" for trial, dtype in pairs]
    return pytest.mark.parametrize(("trial", "dtype"), pairs, ids=names)


@pytest.mark.skipif(IS_POSED, reason="No one card has every route.")
def test_the_cases_cover_every_route():
    assert {trial[1].name for trial in (*real_trials(), *volta_trials(VOLTA_REAL), *mma_trials(REAL))} == set(
        ROUTE_NAMES
    )
    small = (
        *trials(SMALL),
        *trials(SMALL, torch.bfloat16),
        *volta_trials(VOLTA_SMALL),
        *mma_trials(SMALL_FOR_MMA),
    )
    assert {trial[1].name for trial in small} == set(ROUTE_NAMES)


def test_every_route_has_the_signature_of_its_reference():
    """Calls are checked against the reference's signature, and may name their arguments."""
    for operator in OPERATORS:
        for route in operator.routes:
            assert inspect.signature(route.load()) == inspect.signature(operator.reference), route.name


def test_no_route_that_cuts_its_sums_by_the_batch_claims_to_be_batch_invariant():
    claims = {route.name: route.batch_invariant for operator in OPERATORS for route in operator.routes}
    split = (
        "linear.warpgroup",
        "linear.split-k",
        "linear.exl3",
        "linear.cublas",
        "experts.exl3-grid",
        "attention.quantized",
        "attention.split-kv",
    )
    assert [name for name in split if claims[name]] == []
    assert claims["experts.exl3-serial"]


@pytest.mark.slow
@each_trial(SMALL, torch.float32, torch.float16)
def test_route_in_the_interpreter(trial, dtype):
    check(trial, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trial",
    [trial for trial in trials(SMALL, torch.bfloat16) if trial[1].name.endswith((".thin", ".warpgroup"))],
    ids=trial_name,
)
def test_packed_weights_in_the_emulator(trial):
    """These routes have decoders for bfloat16, which the emulator has and Triton's interpreter lacks."""
    check(trial, torch.bfloat16)


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize("route", PREFILL_ATTENTION.routes, ids=lambda route: route.name)
def test_prefill_attention_leaves_padding_alone(route, device):
    problem = AttentionProblem(device, torch.float16, 2, 1, 128, 16, 0.1, None, 4)
    queries, whole, cache, batch, sinks = example(PREFILL_ATTENTION, problem, 150)
    padded = whole.clone()
    first = int(batch.plan[-1, FIRST])
    route.load()(problem, queries, whole, cache, batch, sinks)
    batch.plan[-1, REQUEST] = -1
    batch.lengths[-1] = 0
    route.load()(problem, queries, padded, cache, batch, sinks)
    assert torch.equal(padded[:first], whole[:first]) and (padded[first:] == 1).all()


@pytest.mark.slow
@pytest.mark.skipif(IS_POSED, reason="It needs wgmma.")
@on_either_device
def test_the_experts_kernel_sorts_by_itself_more_tokens_than_a_word_has_bits(device):
    problem = ExpertsProblem(device, torch.float16, 16, 2, 128, 128, NVFP4())
    assert warpgroup._sorts_by_itself(problem, warpgroup._choose_tile(problem, 64), 45)
    assert screen(EXPERTS, warpgroup.experts_warpgroup, problem, 45) is None


@pytest.mark.gpu
@each_trial(SMALL, torch.bfloat16, torch.float16, torch.float32)
def test_route_on_the_gpu_at_ragged_sizes(trial, dtype):
    check(trial, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("trial", list(real_trials()), ids=trial_name)
def test_route_on_the_gpu_at_real_sizes(trial):
    check(trial, REAL_DTYPE)


@pytest.mark.gpu
@each_trial(REAL_IN_FLOAT16, torch.float16)
def test_route_on_the_gpu_at_real_sizes_in_float16(trial, dtype):
    check(trial, dtype)
