# SPDX-License-Identifier: Apache-2.0
import pytest

from tests.support.fake_executor import capacity
from tests.support.simulation import Simulation, answer_alone, request


@pytest.mark.parametrize(("length", "hit"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)])
def test_a_repeat_hits_whole_blocks_short_of_its_last_token(length, hit):
    world = Simulation(capacity())
    world.run(request(0, range(length)))
    world.run(request(1, range(length)))
    stats = world.scheduler.stats()
    assert (world.cached_tokens(0), world.cached_tokens(1)) == (0, hit)
    assert (stats.prefix_queries, stats.prefix_hits) == (2 * length, hit)


def test_the_next_turn_hits_the_last_answer_too():
    world = Simulation(capacity())
    world.run(request(0, [1, 2, 3], 10))
    world.run(request(1, [1, 2, 3, *world.tokens(0), 4]))
    assert world.cached_tokens(1) == 12


@pytest.mark.parametrize("second", [{"tenant": 1}, {"prompt_logprobs": 0}])
def test_another_tenant_or_a_scored_prompt_hits_nothing(second):
    world = Simulation(capacity(), tiers=True)
    world.run(request(0, range(9)))
    world.run(request(1, range(9), **second))
    assert world.cached_tokens(1) == 0


def test_requests_that_come_together_compute_their_prompt_once():
    world = Simulation(capacity(max_batch_tokens=8))
    world.run(*(request(number, range(21)) for number in range(3)))
    assert [world.cached_tokens(number) for number in range(3)] == [0, 20, 20]


def test_the_least_recently_used_prefix_goes_first_and_from_its_tail():
    world = Simulation(capacity(blocks=7))
    for number, token in enumerate([1, 2, 1, 3, 1]):
        world.run(request(number, [token] * (13 if token == 3 else 9), 1))
    world.run(request(5, [2] * 9, 1))
    assert (world.cached_tokens(4), world.cached_tokens(5)) == (8, 4)


def evicted_to_the_tiers():
    world = Simulation(capacity(blocks=8), tiers=True)
    world.run(request(0, range(13), 1))
    world.run(request(1, [5] * 31, 1))
    return world


def test_others_decode_while_a_prefix_returns_from_the_tiers():
    world = evicted_to_the_tiers()
    world.scheduler.add(request(2, range(13), 1))
    world.scheduler.add(request(3, [6], 3))
    world.turn(6)
    assert world.finished[2:] == [3]
    assert world.scheduler.stats().deferred == 1
    world.finish()
    assert world.cached_tokens(2) == world.scheduler.stats().external_prefix_hits == 12


def test_a_restore_that_ends_early_is_computed_from_there():
    world = evicted_to_the_tiers()
    world.scheduler.add(again := request(2, range(13)))
    world.turn()
    del world.tiers.held[list(world.tiers.held)[1]]
    world.finish()
    assert (world.cached_tokens(2), world.tokens(2)) == (4, answer_alone(again))


def test_an_aborted_restore_keeps_its_blocks_until_the_copy_ends():
    world = evicted_to_the_tiers()
    world.scheduler.add(request(2, range(13)))
    world.turn()
    world.scheduler.abort(2)
    world.turn()
    assert world.tiers.pending[0][1].cancelled
    assert world.scheduler.stats().kv_cache_usage == 0.5
    world.finish()
