# SPDX-License-Identifier: Apache-2.0
"""Where prefill stops, and where a hit ends, for a model with recurrent state. Its grid is 816 tokens."""

import itertools

import pytest

from tests.support.fake_executor import capacity
from tests.support.simulation import Simulation, request


def world_of(budget, depth=0, inner_saves=3):
    states = {"state_blocks": 2, "resume_blocks": 51, "inner_saves": inner_saves}
    return Simulation(capacity(400, 16, max_batch_tokens=budget, depth=depth, **states))


@pytest.mark.parametrize(
    ("length", "budget", "inner_saves", "ends"),
    [
        (2448, 2048, 3, [2048, 2448]),
        (2449, 4096, 3, [2449]),
        (1700, 500, 1, [500, 1000, 1500, 1700]),
        (2449, 4096, 1, [1632, 2449]),
        (1700, 500, 0, [500, 816, 1316, 1632, 1700]),
    ],
)
def test_prefill_saves_at_every_boundary_and_stops_only_for_want_of_a_spare_state(
    length, budget, inner_saves, ends
):
    world = world_of(budget, inner_saves=inner_saves)
    world.run(request(0, [1] * length, 1))
    chunks = [chunk for plan in world.executor.plans for chunk in plan.chunks]
    assert [chunk.position + chunk.num_tokens for chunk in chunks] == ends
    saved = [chunk.position + save.num_tokens for chunk in chunks for save in chunk.state_saves]
    assert saved == list(range(816, length + 1, 816))


def test_the_prompts_of_a_step_share_its_spare_states():
    world = world_of(4096)
    world.run(request(0, [1] * 1700, 1), request(1, [2] * 1700, 1))
    assert [[chunk.num_tokens for chunk in plan.chunks] for plan in world.executor.plans] == [
        [1700, 1632],
        [68],
    ]


@pytest.mark.parametrize(
    ("matched", "length", "hits"),
    [
        (2448, 2448, (1632, 1632)),
        (2449, 2449, (2448, 1632)),
        (1640, 1640, (1632, 816)),
        (1700, 1700, (1632, 1632)),
        (2000, 3000, (1632, 1632)),
    ],
)
def test_a_hit_ends_at_a_state_and_a_draft_layer_needs_the_block_after_it(matched, length, hits):
    for depth, hit in zip((0, 3), hits, strict=True):
        world = world_of(2048, depth)
        world.run(request(0, [1] * matched, 1))
        world.run(request(1, [1] * matched + [2] * (length - matched), 1))
        assert world.cached_tokens(1) == hit


def test_a_request_that_keeps_losing_its_state_ends_with_an_error():
    world, steps = world_of(8), itertools.count()
    world.executor.runs_out = lambda plan: next(steps) % 5 == 4
    world.run(request(0, [1] * 100))
    assert "keeps running out of memory" in world.outputs[0][-1].error


@pytest.mark.parametrize("depth", [0, 1, 3], ids=["plain", "ngram", "mtp"])
@pytest.mark.parametrize("states", [{}, {"state_blocks": 2, "resume_blocks": 3}], ids=["pages", "state"])
@pytest.mark.parametrize("stages", [1, 2])
def test_the_stated_shortest_cacheable_prompt_hits_and_a_shorter_one_does_not(depth, states, stages):
    def hit(sizes, length):
        world = Simulation(sizes)
        for number in range(2):
            world.run(request(number, [1] * length, 5))
        return world.cached_tokens(1)

    pools = [capacity(blocks, 16, depth=depth, stages=stages, **states) for blocks in range(1, 16)]
    assert pools[0].shortest_cacheable_prompt is None
    assert pools[-1].model_dump()["shortestCacheablePrompt"]
    for sizes in pools:
        if length := sizes.shortest_cacheable_prompt:
            assert hit(sizes, length) > 0
            assert hit(sizes, length - 1) == 0
