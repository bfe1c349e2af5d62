# SPDX-License-Identifier: Apache-2.0
"""Changes to plant in a core before it forks its ranks. The core imports this, so it must not touch a GPU."""

import itertools
import sys

import torch.distributed as dist

from hostler_api import cache_gather, logit_candidates
from hostler_api.cache_gather import CacheGather
from hostler_engine.distributed import collectives, push_screen
from hostler_engine.models import decoder
from hostler_engine.worker.worker import StepQueue, Worker
from hostler_kernels.ops.collectives import op
from hostler_kernels.ops.collectives.push import PushCollectives
from tests.support.forked_core import share_one_gpu
from tests.support.push_ranks import emulate_peers, sum_wrongly_on_rank_1


def gather_in_two_steps_of_three():
    prepare = StepQueue.prepare
    turns = itertools.cycle([True, True, False])

    def blocks(gather, prefills, *, fits_graph):
        counts = tuple(-(-(position + tokens) // gather.block_size) for position, tokens in prefills)
        return counts if counts and next(turns) and sum(counts) <= gather.max_blocks else ()

    def logged(steps, plan):
        step = prepare(steps, plan)
        if step.shape.num_decodes < len(step.chunks):
            print(
                f"gathered={bool(step.shape.gathered_blocks)} drafts={step.shape.drafts > 0}",
                file=sys.__stderr__,
            )
        return step

    cache_gather.SLICE_TOKENS = 7
    CacheGather.blocks = blocks
    StepQueue.prepare = logged


def few_candidates():
    logit_candidates.NUM_CANDIDATES, logit_candidates.MAX_TOP_K, logit_candidates.MIN_RECEIVED_BYTES = 4, 4, 0
    end_logits = decoder.Decoder.end_logits

    def logged(model, shard, out, *, best_only):
        print(f"best_only={best_only}", file=sys.__stderr__)
        end_logits(model, shard, out, best_only=best_only)

    decoder.Decoder.end_logits = logged
    decoder.LOGIT_ROWS = 5  # so that whole logits go in pieces


def push_and_gather_and_log_gloo(folder):
    emulate_peers(folder)
    gather_in_two_steps_of_three()
    submit = Worker.submit
    calls = []

    def counted(function):
        return lambda *arguments, **options: calls.append(1) or function(*arguments, **options)

    def logged(worker, plan):
        calls.clear()
        submit(worker, plan)
        kind = "decode" if all(chunk.is_decode for chunk in plan.chunks) else "prefill"
        print(f"{kind} {'with' if calls else 'without'} gloo", file=sys.__stderr__)

    dist.all_reduce, dist.all_to_all_single = counted(dist.all_reduce), counted(dist.all_to_all_single)
    collectives._all_gather_into_tensor = counted(collectives._all_gather_into_tensor)
    Worker.submit = logged


def one_rank_sums_wrongly(folder):
    emulate_peers(folder)
    sum_wrongly_on_rank_1()


def links_cannot_be_timed_and_a_launch_fails(folder):
    emulate_peers(folder)

    def refuse(*_):
        raise RuntimeError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    dist.batch_isend_irecv = PushCollectives.all_gather_columns = refuse


def one_route_is_slow_and_then_a_rank_falls_silent(folder):
    emulate_peers(folder, rows_won=lambda route: {op.ALL_GATHER: 0, op.ALL_REDUCE: 2}.get(route, 8))
    submit = Worker.submit
    set_deadline = PushCollectives.set_deadline

    def logged(push, seconds):
        if dist.get_rank() == 0:
            print(
                f"deadline={seconds:g} communicators={len(dist.distributed_c10d._world.pg_map)}",
                file=sys.__stderr__,
            )
        set_deadline(push, seconds)

    def submit_or_not(worker, plan):
        if plan.chunks[0].position > 6:
            push = worker.model_runner.model.head._tp_group.push
            push.set_deadline(0.05)
            if dist.get_rank() == 1:
                push._launch = lambda *_: None
        submit(worker, plan)

    Worker.submit = submit_or_not
    PushCollectives.set_deadline = logged


def push_on_a_shared_card():
    """No timing means anything here, so every route that is right is kept."""
    share_one_gpu()
    seconds = push_screen._Trials.seconds

    def always_faster(trials, route, rows):
        if (route, rows) == (op.MERGE, 1):
            seconds(trials, route, rows)
        return [1.0, 2.0]

    push_screen._refusal = lambda state, ranks: None
    push_screen._Trials.seconds = always_faster
    push_screen.MAX_ROWS = 64


def push_wrongly():
    push_on_a_shared_card()
    sum_wrongly_on_rank_1()
