# SPDX-License-Identifier: Apache-2.0
"""The delta rule on wgmma, at a length that would take Triton's interpreter too long as a small case."""

import pytest
import torch

from hostler_kernels.ops.gated_delta import warpgroup
from hostler_kernels.ops.gated_delta.op import GATED_DELTA_RULE
from hostler_kernels.ops.gated_delta.reference import GatedDeltaProblem
from hostler_kernels.runtime.screen import screen
from tests.kernels.cases import IS_POSED
from tests.support.driving import on_either_device


@pytest.mark.slow
@pytest.mark.skipif(IS_POSED, reason="It needs wgmma.")
@on_either_device
def test_whole_tiles_and_saved_states(device):
    problem = GatedDeltaProblem(device, torch.float16, 2, 4, 128, 128, 0)
    assert screen(GATED_DELTA_RULE, warpgroup.gated_delta_rule, problem, 111) is None
