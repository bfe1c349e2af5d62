# SPDX-License-Identifier: Apache-2.0
"""The size that a plan gives a quantized matrix is that of the tensors that a device holds."""

from dataclasses import replace

import pytest
import torch

from hostler_api.models.quantization import BLOCK_FP8, MXFP4, MXFP8, NVFP4, ROW_FP8, Quantization
from hostler_api.models.weight import Scope
from hostler_engine.weights.shards import default_format
from hostler_kernels.formats.groups import Groups
from hostler_kernels.runtime.random_inputs import RandomInputs

RAGGED = (200, 352)  # No side is a multiple of 128.
EXPERTS = (4, *RAGGED)


def held_bytes(quantization, shape):
    weight = replace(Scope(hidden_size=shape[-1]).column_parallel("w", "w", *shape[-2:]), shape=shape)
    rng = RandomInputs(torch.device("cpu"), torch.float16, 0)
    return sum(tensor.nbytes for tensor in default_format(quantization, weight).random(rng, shape, 1.0))


@pytest.mark.parametrize("shape", [RAGGED, EXPERTS], ids=["matrix", "experts"])
@pytest.mark.parametrize(
    "quantization",
    [
        BLOCK_FP8,
        ROW_FP8,
        MXFP8,
        NVFP4,
        MXFP4,
        Quantization("int", 4, groups=Groups(size=128, act_order=True)),
        Quantization("int", 8, groups=Groups(size=32, compact=True)),
    ],
    ids=lambda each: f"{each.format}-{int(each.bits)}",
)
def test_a_ragged_matrix_takes_what_was_planned(quantization, shape):
    assert quantization.bytes(shape) == held_bytes(quantization, shape)


def test_exl3_experts_are_planned_by_their_mean_bits():
    quantization = Quantization("exl3", 3.25)
    table = 8 * EXPERTS[0]  # of each expert's bits, which a plan leaves out
    assert quantization.bytes(EXPERTS) + table == held_bytes(quantization, EXPERTS)


def test_the_bits_that_name_a_stored_cache_are_the_published_ones():
    assert [each.bits for each in (BLOCK_FP8, MXFP8, NVFP4, MXFP4)] == [8 + 32 / 128**2, 8.25, 4.5, 4.25]
