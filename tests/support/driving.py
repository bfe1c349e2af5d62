# SPDX-License-Identifier: Apache-2.0
"""Starts a worker, and steps given sequences through it without a scheduler."""

import os

import pytest
import torch

from hostler_api.engine_config import EngineConfig
from hostler_engine.hardware import posed, posed_gpu
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.protocol.step import BlockTableUpdate, Chunk, RequestStart, StepPlan
from hostler_engine.worker.startup import start_worker
from hostler_kernels.runtime.device import Device

INTERPRETED_H100 = Device(torch.device("cpu"), "interpreter", 90, 132, 227 * 1024, interpreted=True)


def kernel_device():
    """Where Triton kernels run on this machine, as the card that HOSTLER_POSE names if it is set."""
    return posed(INTERPRETED_H100) if os.environ.get("TRITON_INTERPRET") else posed_gpu()


def on_either_device(test):
    """Gives it a `device`: the interpreter in `make test`, and the GPU in `make test-gpu`."""
    marks = [] if os.environ.get("TRITON_INTERPRET") else [pytest.mark.gpu]
    return pytest.mark.parametrize("device", [pytest.param(kernel_device(), marks=marks, id="kernels")])(test)


def worker_for(folder, *, device="CPU", on=None, kv_cache=None, **engine):
    """It does not speculate unless told to. `speculation=...` leaves that to the default."""
    engine = {"max_model_len": 256, "max_sequences": 4, "speculation": None} | engine
    config = {
        "version": 1,
        "model": {"source": f"file://{folder}", "names": ["test"]},
        "device": device,
        "engine": {name: value for name, value in engine.items() if value is not ...},
        "kv_cache": kv_cache or {"block_size": 16, "blocks": 64},
    }
    return start_worker(EngineConfig.model_validate(config), folder, on)


class Uncaptured:
    """Runs what a graph would hold."""

    def __init__(self, model_runner, shapes):
        self.shapes = shapes
        self.served = set()
        self.finished = []
        self._runner = model_runner
        self._output = None

    def forward(self, shape):
        self.served.add(shape)
        self._output = self._runner.forward(shape.num_decodes + shape.num_prefills, shape.step_shape)
        return self._output

    def finish(self, shape, next_depth):
        self.finished.append(shape)
        num_chunks = shape.num_decodes + shape.num_prefills
        return self._runner.finish(num_chunks, shape.step_shape, self._output, next_depth)


def admit(worker, slot, tokens, sampling=None, prompt_length=None):
    """A start, and a block table for each cache group. Slots interleave their blocks, from the last down."""
    capacity = worker.report.capacity
    length = -(-capacity.max_model_len // capacity.block_size)
    updates = []
    for group in range(len(capacity.cache_groups)):
        first = group * capacity.blocks
        blocks = range(first + capacity.blocks - 1 - slot, first - 1, -capacity.max_sequences)
        updates.append(BlockTableUpdate(slot, group, 0, list(blocks)[:length]))
    return RequestStart(slot, tokens, prompt_length or len(tokens), 0, sampling or Sampling()), updates


def admit_all(worker, prompts, samplings=None):
    """The starts and the block tables of a prompt in each slot."""
    starts = []
    updates = []
    for slot, prompt in enumerate(prompts):
        start, tables = admit(worker, slot, prompt, samplings and samplings[slot])
        starts.append(start)
        updates += tables
    return starts, updates


def run(worker, plan):
    worker.submit(plan)
    return worker.collect().outputs


def logits_at_chunk_ends(worker, sequences, counts):
    """Slot i runs `sequences[i]` in chunks of `counts[i]`. Returns each one's logits by position."""
    starts, updates = admit_all(worker, sequences)
    results, done = [{} for _ in sequences], [0] * len(sequences)
    for step in range(max(map(len, counts))):
        chunks = [
            Chunk(slot, done[slot], own[step], False) for slot, own in enumerate(counts) if step < len(own)
        ]
        worker.submit(StepPlan(chunks, starts, updates))
        order, starts, updates = [chunk.slot for chunk in worker.steps.in_flight[-1].chunks], (), ()
        worker.collect()
        for chunk in chunks:
            done[chunk.slot] += chunk.num_tokens
            results[chunk.slot][done[chunk.slot] - 1] = worker.model_runner.logits[
                order.index(chunk.slot)
            ].clone()
    return results


def generate(worker, prompt, count, sampling=None, slot=0):
    start, updates = admit(worker, slot, prompt, sampling)
    outputs = run(worker, StepPlan([Chunk(slot, 0, len(prompt), True)], [start], updates))
    for position in range(len(prompt), len(prompt) + count - 1):
        outputs += run(worker, StepPlan([Chunk(slot, position, 1, True)]))
    return outputs


def prefilled_logits(worker, tokens, monkeypatch, choose=lambda rows: rows):
    """In two chunks, so that the second attends to a prefix."""
    features = []
    cut = 601 if len(tokens) > 601 else len(tokens) // 2
    start, updates = admit(worker, 1, tokens, Sampling(prompt_logprobs=0))
    with monkeypatch.context() as patch:
        patch.setattr(worker.steps, "_compute_prompt_logprobs", lambda step, own: features.append(own))
        run(worker, StepPlan([Chunk(1, 0, cut, False)], [start], updates))
        run(worker, StepPlan([Chunk(1, cut, len(tokens) - cut, False)]))
    return torch.cat(
        [worker.model_runner.model.logits(part) for part in choose(torch.cat(features)).split(256)]
    )
