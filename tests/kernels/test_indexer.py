# SPDX-License-Identifier: Apache-2.0
"""The choice among far more entries than the screen's example has."""

import pytest
import torch

from hostler_kernels.draw import Draw
from hostler_kernels.indexer import INDEX_CHOICE, ChoiceProblem
from tests.kernels.vectors import entry
from tests.support.driving import on_either_device


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize(("count", "length"), [(37, 1601), (2048, 17_003)])
def test_radix_choice_where_each_warp_takes_several_batches(count, length, device):
    problem, draw = ChoiceProblem(device, torch.float32, count, 16), Draw(device.place, torch.float32, seed=0)
    scores = draw.normal(2, length)
    scores[1] = scores[1].round()  # the last winner has ties in every warp
    rows = torch.arange(2, dtype=torch.int32, device=device.place)
    arguments = scores, draw.permutation(2 * (length // 16 + 1)).view(2, -1), rows, length - 70 * rows
    assert torch.equal(
        entry("indexer.radix")(problem, *arguments), INDEX_CHOICE.reference(problem, *arguments)
    )
