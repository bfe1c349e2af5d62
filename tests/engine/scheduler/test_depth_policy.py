# SPDX-License-Identifier: Apache-2.0
"""Each step picks its depth. The clock here advances by what a made-up device would take for each step."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from hostler_api.draft_depths import DraftDepths
from hostler_engine.scheduler.depth_policy import Acceptance, DepthPolicy
from tests.support.fake_executor import capacity
from tests.support.simulation import Simulation, answer_alone, request
from tests.support.wandering import wander

LOOKUP = DraftDepths(least=0, most=31, has_layer=False, max_chunks=64)
LAYER = DraftDepths(least=0, most=3, has_layer=True, max_chunks=64)


class Steps:
    """One sequence under the policy. Of its tokens, each `period`-th is not the one that was drafted."""

    def __init__(self, depths):
        self._depths = depths
        self._policy = DepthPolicy(depths)
        self._acceptance = Acceptance()
        self._length = 0

    def run(self, count, period, cost_of_draft, pause_at=None):
        """Returns the speed as a multiple of that with no drafts, and the commonest depth."""
        first, seconds, taken = self._length, 0, Counter()
        for step in range(count):
            depth = self._policy.choose([self._acceptance], 1, self._depths.choices)
            num_made = self._depths.num_made(depth) if self._depths.has_layer else self._depths.most
            drafts = [(self._length + ahead) % period > 0 for ahead in range(num_made)]
            tokens = [True] * (1 + [*drafts[:depth], False].index(False))
            num_right = self._acceptance.score(drafts, tokens, self._depths.layer_depth)
            self._length += len(tokens) if drafts else 1
            cost = 1 + cost_of_draft * depth
            self._policy.add_timing(1, depth, cost + 1000 * (step == pause_at))
            self._policy.step_ended(had_right_drafts=num_right > 0)
            seconds += cost
            taken[depth] += 1
        return (self._length - first) / seconds, taken.most_common(1)[0][0]


@pytest.mark.parametrize("depths", [LOOKUP, LAYER], ids=["lookup", "layer"])
@pytest.mark.parametrize("cost_of_draft", [0.03, 0.3, 1])
def test_drafts_that_are_never_right_cost_under_three_percent(depths, cost_of_draft):
    speed, depth = Steps(depths).run(2000, period=1, cost_of_draft=cost_of_draft)
    assert speed > 0.97 and depth == 0


@pytest.mark.parametrize(("period", "cost_of_draft", "best"), [(200, 0.02, 31), (16, 0.1, 15), (4, 0.2, 3)])
def test_the_depth_follows_acceptance_and_cost(period, cost_of_draft, best):
    fixed, _ = Steps(DraftDepths(best, best, False, 64)).run(300, period, cost_of_draft)
    assert Steps(LOOKUP).run(300, period, cost_of_draft)[0] > 0.8 * fixed


@pytest.mark.parametrize("period", [9, 14, 30])
def test_a_lone_right_draft_now_and_then_costs_under_one_percent(period):
    """As in prose. A step acts on it too late, and on a small model drafts make a step a quarter slower."""
    policy, acceptance, seconds = DepthPolicy(LOOKUP), Acceptance(), 0
    for step in range(1024):
        depth = policy.choose([acceptance], 1, LOOKUP.choices)
        policy.add_timing(1, depth, cost := 1.25 if depth else 1)
        policy.step_ended(had_right_drafts=acceptance.score([step % period], [0], layer_depth=0) > 0)
        seconds += cost
    assert seconds < 1.01 * 1024


def test_right_drafts_that_cost_more_than_steps_are_not_verified():
    assert Steps(LOOKUP).run(300, period=200, cost_of_draft=1.2)[1] == 0


def test_lookup_sees_copying_begin_and_end_within_a_few_steps():
    steps = Steps(LOOKUP)
    steps.run(100, period=1, cost_of_draft=0.05)
    assert steps.run(10, period=10**6, cost_of_draft=0.05)[0] > 4
    steps.run(25, period=1, cost_of_draft=0.05)
    assert steps.run(50, period=1, cost_of_draft=0.05)[0] > 0.99


@pytest.mark.parametrize("before", [(1, 0.2), (50, 2)], ids=["wrong", "costly"])
def test_a_draft_layer_that_was_given_up_is_tried_again(before):
    steps = Steps(LAYER)
    assert steps.run(400, *before)[1] == 0
    steps.run(1200, period=50, cost_of_draft=0.2)
    assert steps.run(100, period=50, cost_of_draft=0.2)[1] == 3


def test_one_pause_does_not_condemn_a_depth():
    assert Steps(LAYER).run(100, 50, 0.2, pause_at=0) == Steps(LAYER).run(100, 50, 0.2)


def serve(sizes, cost_of_draft, lengths=(150, 90, 120), wants_all_drafts=False, **options):
    world = Simulation(sizes, **options)
    collect = world.executor.collect
    plans = iter(world.executor.plans)

    def timed_collect():
        world.now += 0.1 * (1 + cost_of_draft * max(chunk.num_drafts for chunk in next(plans).chunks))
        return collect()

    world.executor.collect = timed_collect
    submits = [request(number, [number + 1] * 9, length) for number, length in enumerate(lengths)]
    for submit in submits:
        world.scheduler.add(replace(submit, wants_all_drafts=wants_all_drafts))
        world.turn(7)
    world.finish()
    assert [world.tokens(submit.id) for submit in submits] == list(map(answer_alone, submits))
    by_step = [
        {chunk.num_drafts for chunk in plan.chunks if chunk.is_decode} for plan in world.executor.plans
    ]
    return world, [depths for depths in by_step if depths]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(("cost_of_draft", "expected"), [(0.02, 3), (1.5, 0)])
def test_the_scheduler_times_its_steps_and_gives_a_step_one_depth(cost_of_draft, expected, stages):
    world, by_step = serve(capacity(200, depth=3, stages=stages), cost_of_draft)
    assert all(len(depths) == 1 for depths in by_step)
    assert Counter(depth for (depth,) in by_step).most_common(1)[0][0] == expected
    verified = sum(chunk.num_drafts for plan in world.executor.plans for chunk in plan.chunks)
    assert 0 <= verified - world.scheduler.stats().draft_tokens <= 3 * 3  # but for steps after an end


def test_min_depth_holds_whatever_it_costs():
    _, by_step = serve(capacity(200, depth=3, min_draft_depth=2), cost_of_draft=1.5)
    assert set.union(*by_step) <= {2, 3}


def test_a_request_can_ask_for_all_drafts_whatever_they_cost():
    _, by_step = serve(capacity(200, depth=3), cost_of_draft=1.5, lengths=[150], wants_all_drafts=True)
    assert set.union(*by_step[:-3]) == {3}  # the last have no room for three


@pytest.mark.parametrize(("by_default", "others", "drafts"), [(1, 0, False), (1, 1, True), (0, 0, True)])
def test_requests_that_want_no_drafts_hold_back_only_the_defaults_and_nobody_else(by_default, others, drafts):
    world = Simulation(capacity(200, depth=3, drafts_by_default=by_default))
    world.scheduler.add(replace(request(0, [1] * 9, 20), wants_no_drafts=True))
    for number in range(1, 1 + others):
        world.scheduler.add(request(number, [2] * 5, 20))
    world.finish()
    assert (world.scheduler.stats().drafts > 0) == drafts


@pytest.mark.parametrize(("sequences", "stages", "share"), [(4, 1, 1), (16, 1, 1 / 4), (16, 2, 1 / 2)])
def test_steps_without_drafts_look_up_for_four_sequences_each(sequences, stages, share, monkeypatch):
    monkeypatch.setattr(DepthPolicy, "choose", lambda *_: 0)
    sizes = capacity(400, max_sequences=16, max_batch_tokens=64, depth=1, stages=stages)
    world = Simulation(sizes)
    for number in range(sequences):
        world.scheduler.add(request(number, [number + 1] * 2, 30))
    world.finish()
    plans = world.executor.plans[4:20]
    watched = [plan for plan in plans if plan.next_draft_depth]
    assert len(watched) == share * len(plans)
    assert len({chunk.slot for plan in watched for chunk in plan.chunks}) == sequences


@pytest.mark.parametrize(("prompt", "depth"), [(900, 3), (1020, 0)])
def test_drafts_do_not_push_a_prefill_out_of_its_graph(prompt, depth, monkeypatch):
    monkeypatch.setattr(DepthPolicy, "choose", lambda *_: 3)
    world = Simulation(capacity(400, max_sequences=3, max_batch_tokens=2048, depth=3, graphed_tokens=2048))
    world.scheduler.add(request(0, [1] * 9, 60))
    world.turn(4)
    world.scheduler.add(request(1, [2] * prompt, 1))
    world.turn(2)
    (mixed,) = [plan for plan in world.executor.plans if len(plan.chunks) == 2]
    assert [chunk.num_drafts for chunk in mixed.chunks] == [depth, 0]


def test_steps_without_drafts_save_recurrent_states_as_without_speculation(monkeypatch):
    def saves(depth, turns):
        taken = itertools.cycle(turns)
        monkeypatch.setattr(DepthPolicy, "choose", lambda *_: next(taken))
        world = Simulation(capacity(200, depth=depth, state_blocks=1, resume_blocks=1))
        world.scheduler.add(submit := request(0, [1] * 5, 60))
        world.finish()
        assert world.tokens(0) == answer_alone(submit)
        return sum(len(chunk.state_saves) for plan in world.executor.plans for chunk in plan.chunks)

    assert saves(0, [0]) == saves(1, [0]) > saves(1, [0, 0, 0, 0, 1, 1]) > saves(1, [1])


def test_every_step_that_is_planned_has_a_graph(monkeypatch):
    from hostler_engine.worker.graphs import shapes_to_capture, smallest_shape

    wander(monkeypatch.setattr)
    sizes = capacity(600, max_sequences=48, max_batch_tokens=512, depth=15)
    world, by_step = serve(sizes, cost_of_draft=0.001, lengths=[99] * 4)
    decodes, prefills = shapes_to_capture(sizes.draft_depths, sizes.max_batch_tokens)
    shapes = sorted(decodes + prefills)
    assert set.union(*by_step) == {0, 1, 2, 3, 7, 15}
    assert all(smallest_shape(shapes, plan.chunks) for plan in world.executor.plans)
    assert max(shape.num_tokens for shape in decodes) == 48 * 6
