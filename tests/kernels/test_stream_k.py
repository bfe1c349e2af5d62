# SPDX-License-Identifier: Apache-2.0
"""Stream-K on few SMs, where a thread block has whole tiles and parts, and goes round its ring of stages."""

from dataclasses import replace

import pytest
import torch

from hostler_kernels.formats.scaled import FP8, NVFP4
from hostler_kernels.ops.linear import stream_k
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.runtime.screen import screen
from tests.kernels.cases import INT4, IS_POSED
from tests.support.driving import on_either_device


@pytest.mark.slow
@pytest.mark.skipif(IS_POSED, reason="It needs wgmma.")
@on_either_device
@pytest.mark.parametrize(
    ("sizes", "rows", "num_sms"),
    [
        pytest.param((384, 768, True, torch.float16, FP8()), 19, 1, id="whole-tiles-and-parts"),
        pytest.param((128, 768, False, torch.float32, NVFP4()), 17, 2, id="three-parts"),
        pytest.param((512, 384, False, torch.float16, INT4, 2), 37, 3, id="groups"),
        pytest.param((768, 256, True, torch.float16, INT4), 161, 4, id="two-tiles-of-rows"),
    ],
)
def test_the_parts_of_a_tile_add_up(device, sizes, rows, num_sms, monkeypatch):
    monkeypatch.setattr(stream_k, "_SPLIT_COST", 0)
    monkeypatch.setattr(stream_k, "_WIDE_ROWS", 256)
    monkeypatch.setattr(stream_k, "_LARGE_WEIGHTS", 0)
    problem = LinearProblem(replace(device, num_sms=num_sms), torch.float16, *sizes)
    assert screen(LINEAR, stream_k.linear_warpgroup, problem, rows) is None
