# SPDX-License-Identifier: Apache-2.0
"""Screens programmatic dependent launch (PDL), under which a kernel starts while the last one still runs.

A kernel that reads too early is right when it runs alone, so the routes' screen cannot see it. Here whole
steps run repeatedly, and must give the bits that they give when each kernel waits for all before it.
"""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.reports import Capacity
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.protocol.step import BlockTableUpdate, Chunk, ChunkOutput, RequestStart, StepPlan
from hostler_engine.worker.graphs import GraphShape, smallest_shape
from hostler_engine.worker.worker import StepQueue
from hostler_kernels.runtime.batch import REQUEST
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.pdl import one_kernel_at_a_time
from hostler_kernels.runtime.rounding import ceil_div

PDL_ROUTE = "launch.pdl"
REPEATS = 8
_MAX_REQUESTS = 3
_MAX_PROMPT_TOKENS = 160

MakeStepQueue = Callable[[int, list[GraphShape]], StepQueue]  # takes the cache's blocks and graphs' shapes


class PDLRaceError(Exception):
    """Some rank has failed the screen."""


class _Result(NamedTuple):
    logits: Tensor  # [num_chunks x rounds, vocab_size], viewed as integers so that NaN equals itself
    outputs: Sequence[ChunkOutput]


def find_pdl_race(
    make_step_queue: MakeStepQueue, shapes: list[GraphShape], capacity: Capacity, device: Device
) -> str | None:
    """Returns which step differed, if any did. Ranks make collectives here, so none stops early."""
    # Two texts take turns, so that a value that is left from the last run is a wrong one.
    trials = [_trial_plans(capacity, seed) for seed in range(2)]
    plans = trials[0]
    num_blocks = sum(len(update.blocks) for update in plans[0].block_table_updates)
    prefill_depths = capacity.draft_depths.beside_prefills[::-1]
    fitting_shapes = {smallest_shape(sorted(shapes), plan.chunks, prefill_depths) for plan in plans}
    used_shapes = sorted(filter(None, fitting_shapes))
    with one_kernel_at_a_time(device):
        steps = make_step_queue(num_blocks, used_shapes)
        expected = [_run(steps, trial) for trial in trials]
    del steps  # its graphs make room for the next ones

    steps = make_step_queue(num_blocks, used_shapes)
    failed_sizes = []
    for repeat in range(REPEATS):
        trial = trials[repeat % 2]
        for plan, actual, reference in zip(trial, _run(steps, trial), expected[repeat % 2], strict=True):
            if actual.outputs != reference.outputs or not actual.logits.equal(reference.logits):
                failed_sizes.append(sum(chunk.num_tokens for chunk in plan.chunks))
    if not failed_sizes:
        return None
    return (
        f"failed the screen: {len(failed_sizes)} of {REPEATS * len(plans)} steps differed, "
        f"the first with {failed_sizes[0]} tokens"
    )


def _trial_plans(capacity: Capacity, seed: int) -> list[StepPlan]:
    """Returns a prefill of a few requests, and then decode steps of them all and of the first alone.

    Those are at the least depth and at the most, which take different kernels.
    """
    depth = capacity.draft_depth
    fitting = min(capacity.max_sequences, capacity.max_batch_tokens // (1 + depth), capacity.blocks)
    num_requests = max(1, min(_MAX_REQUESTS, fitting))
    depths = sorted({capacity.min_draft_depth, depth})
    growth = 2 * sum(1 + each for each in depths) + 1 + depth  # the steps, and the drafts that follow them
    max_length = min(capacity.max_model_len, capacity.blocks // num_requests * capacity.block_size)
    length = max(1, min(_MAX_PROMPT_TOKENS, capacity.max_batch_tokens // num_requests, max_length - growth))
    blocks_each = ceil_div(min(max_length, length + growth), capacity.block_size)

    generator = random.Random(seed)
    sampling = Sampling(temperature=1, top_p=0.9, seed=seed)
    slots = range(num_requests)
    starts = []
    updates: list[BlockTableUpdate] = []
    for slot in slots:
        prompt = generator.choices(range(capacity.vocab_size), k=length)
        starts.append(RequestStart(slot, prompt, length, num_computed_tokens=0, sampling=sampling))
        for group in range(len(capacity.cache_groups)):
            first_block = len(updates) * blocks_each
            blocks = list(range(first_block, first_block + blocks_each))
            updates.append(BlockTableUpdate(slot, group, first=0, blocks=blocks))
    prefill = StepPlan([Chunk(slot, 0, length, samples=True) for slot in slots], starts, updates)
    if length + growth > max_length:
        return [prefill]

    plans = [prefill]
    position = length
    for each in depths:
        for decoding in (slots, slots[:1]):
            plans.append(StepPlan([Chunk(slot, position, 1 + each, True, each) for slot in decoding]))
            position += 1 + each
    return plans


def _run(steps: StepQueue, plans: list[StepPlan]) -> list[_Result]:
    runner = steps.runner
    steps.kv_cache.zero_()
    runner.requests.tokens.zero_()  # a pipeline's early stages hear of no new tokens here, and run these
    results = []
    for plan in plans:
        steps.submit(plan)
        step = steps.in_flight[-1]
        outputs = steps.collect()
        is_real = runner.plan[: len(step.chunks), REQUEST] >= 0  # a graph's padding may hold anything
        if runner.sender is None:  # only the last stage has logits for each round
            is_real = is_real.repeat_interleave(1 + step.shape.draft_depth)
        results.append(_Result(runner.logits[: len(is_real)][is_real].view(torch.int32), outputs))
    return results
