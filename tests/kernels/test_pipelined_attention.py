# SPDX-License-Identifier: Apache-2.0
"""What the routes' small cases miss of prefill attention: long runs of jobs, and expansion."""

from dataclasses import replace

import pytest
import torch

from hostler_kernels.formats.kv import FP8Entries
from hostler_kernels.ops.attention.gqa import warpgroup as dense
from hostler_kernels.ops.attention.gqa.expanded import with_expanded_cache
from hostler_kernels.ops.attention.gqa.op import PREFILL_ATTENTION
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem, Expansion
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.screen import example, screen
from tests.kernels.cases import IS_POSED
from tests.support.driving import on_either_device

needs_wgmma = pytest.mark.skipif(IS_POSED, reason="It needs wgmma.")


@pytest.mark.slow
@needs_wgmma
@on_either_device
@pytest.mark.parametrize(("head_dim", "tokens", "tile_rows"), [(64, 120, 192), (512, 30, 64)])
def test_a_thread_block_runs_many_jobs_with_a_window_and_sinks(head_dim, tokens, tile_rows, device):
    device = replace(device, num_sms=1)
    problem = AttentionProblem(device, torch.float16, 5, 1, head_dim, 16, 0.1, 150, 4, has_sinks=True)
    assert dense._choose_tile(problem, tokens, wgmma=True).rows == tile_rows
    assert screen(PREFILL_ATTENTION, dense.prefill_attention, problem, tokens) is None


@pytest.mark.parametrize(
    ("window", "blocks", "expanded"),
    [(None, 18, [20, 242]), (None, 17, [20, 0]), (None, 2, [20, 0]), (None, 1, [0, 0]), (9, 6, [20, 251])],
)
@on_either_device
def test_a_prompt_is_expanded_if_what_it_sees_fits(window, blocks, expanded, device):
    """The prompts have 2 and 16 blocks, of which the window leaves the second 4."""
    expansion = Expansion(Arena(), blocks)
    problem = AttentionProblem(device, torch.float16, 1, 1, 16, 16, 0.1, window, 4, FP8Entries())
    queries, out, cache, batch, sinks = example(PREFILL_ATTENTION, problem, 60)
    lengths = {}

    def note(problem, queries, out, cache, batch, sinks):
        lengths[problem.format] = batch.lengths[1:]

    with_expanded_cache(note)(replace(problem, expansion=expansion), queries, out, cache, batch, sinks)
    assert lengths[None].tolist() == expanded
    assert torch.equal(lengths[None] + lengths[problem.format], batch.lengths[1:])
