# SPDX-License-Identifier: Apache-2.0
"""What the routes' small cases miss of prefill attention: long runs of jobs, expansion and shared reads."""

from dataclasses import replace

import pytest
import torch

from hostler_kernels.formats.kv import FP8Entries
from hostler_kernels.ops.attention.block_sparse import warpgroup
from hostler_kernels.ops.attention.block_sparse.op import BLOCK_SPARSE_ATTENTION
from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.attention.gqa import warpgroup as dense
from hostler_kernels.ops.attention.gqa.expanded import with_expanded_cache
from hostler_kernels.ops.attention.gqa.op import PREFILL_ATTENTION
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem, Expansion
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.batch import FIRST
from hostler_kernels.runtime.screen import example, screen
from tests.kernels.cases import IS_POSED, SHARED_GROUPS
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


def attend(problem, queries, *others):
    return warpgroup.attend_prompts(True, problem, torch.zeros_like(queries), queries, *others)


def sparse_step(device):
    problem = BlockSparseProblem(device, torch.float16, *SHARED_GROUPS)
    return problem, *example(BLOCK_SPARSE_ATTENTION, problem, 15)


@pytest.mark.slow
@needs_wgmma
@on_either_device
def test_shared_groups_give_the_same_bits_wherever_their_blocks_lie(device):
    problem, queries, cache, groups, slots, *others = sparse_step(device)

    def mirrored(indices, in_block):
        moved = (len(cache) - 1 - indices // in_block) * in_block + indices % in_block
        return moved.where(indices >= 0, -1)

    moved = mirrored(groups, problem.block_size // problem.ratio), mirrored(slots, problem.block_size)
    in_place = attend(problem, queries, cache, groups, slots, *others)
    assert torch.equal(in_place, attend(problem, queries, cache.flip(0), *moved, *others))


@pytest.mark.slow
@needs_wgmma
@on_either_device
def test_a_nan_in_one_prompt_reaches_no_other(device):
    problem, queries, cache, groups, slots, lengths, prompts, num_decoding = sparse_step(device)
    first = int(prompts[-1, FIRST])
    groups[first, 0] = 0  # The example's first block holds NaN.
    out = attend(problem, queries, cache, groups, slots, lengths, prompts, num_decoding)
    assert out[first].isnan().all()
    assert out[:first].isfinite().all()
