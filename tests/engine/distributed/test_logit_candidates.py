# SPDX-License-Identifier: Apache-2.0
"""Ranks that exchange only their best logits sample exactly what one process does."""

from types import SimpleNamespace

import pytest
import torch

from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.layers.embedding import BestLogits
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.worker.request_state import samples_among_best
from hostler_kernels.library import Library
from tests.support.driving import on_either_device
from tests.support.layouts import TP2, divisible_model, drafting, prompts, start
from tests.support.link_patches import few_candidates

NARROW = [
    Sampling(),
    Sampling(temperature=5, top_k=3, seed=1),
    Sampling(temperature=9, top_k=4, top_p=0.7, seed=2),
]
WIDE = [Sampling(temperature=9, top_p=0.95, seed=3), Sampling(logit_bias={77: 30.0}), Sampling(logprobs=20)]


@pytest.mark.parametrize(
    "sampling",
    [
        *WIDE,
        Sampling(temperature=1, top_k=65),
        Sampling(temperature=1, top_k=-1),
        Sampling(repetition_penalty=1.1),
        Sampling(min_tokens=1),
    ],
)
def test_what_could_lift_or_weigh_another_token_needs_all_logits(sampling):
    assert not samples_among_best(sampling)
    assert all(map(samples_among_best, NARROW))


@pytest.mark.slow
@on_either_device
def test_the_best_arrive_in_their_places_and_a_nan_among_them(device):
    shard = torch.arange(300.0, device=device.torch_device).repeat(2, 1)
    shard.view(torch.int32)[1, 5] = -1  # a NaN with its sign set

    class Twins(ProcessGroup):
        def all_gather(self, tensor):
            return torch.stack([tensor, tensor])

    ctx = SimpleNamespace(device=device, dtype=torch.float32, library=Library(), tp_group=Twins(0, 2))
    exchange = BestLogits(ctx, width=300, max_rows=2)
    ctx.library.compile_and_screen(1)
    assert not any(kernel.refusals for kernel in ctx.library.kernels)
    out = exchange(shard, shard.new_empty(2, 600))
    assert out[0].equal(shard[0].masked_fill(shard[0] < 300 - 128, -torch.inf).repeat(2))
    assert out[1].isnan().nonzero().tolist() == [[5], [305]]


@pytest.mark.slow
def test_narrow_wide_and_mixed_steps_match_one_process(tmp_path):
    model = divisible_model("deepseek_v3", tmp_path / "model", num_hidden_layers=2)
    tokens = []
    for layout in ({}, TP2):
        with start(model, tmp_path, layout, engine=drafting("deepseek_v3"), prepare=few_candidates) as core:
            core.ready()
            for batch in (NARROW, [NARROW[1], *WIDE]):
                numbers = [core.submit(prompts(9)[0], 10, sampling=sampling) for sampling in batch]
                tokens.append([core.answer(number).tokens for number in numbers])
    assert tokens[:2] == tokens[2:]
    assert len({tuple(each) for each in tokens[0]}) == len(NARROW)
    assert "best_only=True" in core.log and "best_only=False" in core.log
