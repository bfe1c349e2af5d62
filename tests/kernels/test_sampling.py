# SPDX-License-Identifier: Apache-2.0
"""Each way to a threshold draws the tokens of the reference, which sorts."""

import pytest
import torch

from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime.batch import MIN_P, SEED, TEMPERATURE, TOP_K, TOP_P, RequestTable
from tests.support.driving import on_either_device


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "grid"),
    [
        pytest.param(20, 0.8, 0, 2**-20, id="in-registers"),
        pytest.param(20, 0.8, 0, 0.5, id="with-ties"),
        pytest.param(150, 0.6, 0, 2**-20, id="past-the-registers"),
        pytest.param(0, 0.3, 0.01, 2**-20, id="by-rejection"),
        pytest.param(0, 0.3, 0, 1, id="by-rejection-with-ties"),
        pytest.param(0, 0, 0, 2**-20, id="only-the-best"),
    ],
)
def test_seeded_tokens_are_those_of_the_reference(device, top_k, top_p, min_p, grid):
    place = device.torch_device
    chunks, vocab = (3, 6200) if device.interpreted else (64, 151936)
    logits = (torch.randn(chunks, vocab, generator=torch.Generator().manual_seed(0)) / grid).round() * grid
    table = RequestTable.allocate(chunks, 16, 16, vocab, place)
    table.float_params[:, [TEMPERATURE, TOP_P, MIN_P]] = torch.tensor([1.0, top_p, min_p], device=place)
    table.int_params[:, TOP_K] = top_k
    table.int_params[:, SEED] = torch.arange(chunks)
    plan = torch.tensor([[row, row, 1, 1, 0] for row in range(chunks)], dtype=torch.int32, device=place)
    arguments = (StepProblem(device, torch.float32, 16, vocab), logits.to(place), plan, table)
    expected = SAMPLING.reference(*arguments).tolist()
    assert SAMPLING.routes[0].load()(*arguments).tolist() == expected
    table.float_params[:, [TOP_P, MIN_P]] = torch.tensor([1.0, 0.0], device=place)
    table.int_params[:, TOP_K] = 0
    assert SAMPLING.reference(*arguments).tolist() != expected
