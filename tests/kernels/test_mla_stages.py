# SPDX-License-Identifier: Apache-2.0
"""Which route serves sparse MLA at each size, and that the screen sees the caches that a stage writes."""

import pytest
import torch

from hostler_kernels.formats.kv import FP8Entries
from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.library import Library
from hostler_kernels.ops.attention.mla.op import SPARSE_MLA
from hostler_kernels.ops.attention.mla.reference import MLAProblem
from hostler_kernels.ops.mla_stages.op import LATENTS
from hostler_kernels.runtime.device import CPU
from hostler_kernels.runtime.screen import screen
from tests.kernels.cases import latents
from tests.support.meta_build import POSED


@pytest.mark.parametrize(
    ("card", "format", "heads", "under_dcp", "expected"),
    [
        ("sm_90", "nvfp4", 64, True, {"mma": 32, "warpgroup": 2048}),
        ("sm_90", "nvfp4", 64, False, {"mma": 16, "warpgroup": 2048}),
        ("sm_90", "nvfp4", 16, False, {"mma": 128, "quantized": 2048}),
        ("sm_90", None, 16, False, {"mma": 2048}),
        ("sm_120", "nvfp4", 64, True, {"mma": 2048}),
        ("sm_120", "fp8", 16, False, {"mma": 128, "quantized": 2048}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_the_routes_of_sparse_mla(card, format, heads, under_dcp, expected):
    entry = MLAEntry(512, 64, format)
    problem = MLAProblem(POSED[card], torch.bfloat16, entry, 64, heads, 2048, 0.1, returns_lse=under_dcp)
    served = Library().bind(SPARSE_MLA, problem, 2048).route_ranges()
    assert {each.route.removeprefix("attention.latent-"): each.max_rows for each in served} == expected


@pytest.mark.parametrize("spoiled", [None, "entry", "key"])
def test_the_screen_of_the_latents_finds_one_wrong_bit_in_either_cache(spoiled):
    def route(problem, slots, positions, cos_sin_cache, entry, query, key):
        normed = LATENTS.reference(problem, slots, positions, cos_sin_cache, entry, query, key)
        if spoiled:
            {"entry": entry, "key": key}[spoiled].cache[0, 0, 0] ^= 1
        return normed

    problem = latents(CPU, torch.bfloat16, MLAEntry(48, 8, "nvfp4"), 48, 40, 24, FP8Entries())
    fault = screen(LATENTS, route, problem, 3, LATENTS.routes[0].compare)
    assert "integers differ" in fault if spoiled else fault is None
