# SPDX-License-Identifier: Apache-2.0
"""A real allocation fails in a step, because something else has taken the device's memory."""

import random
import statistics
from contextlib import contextmanager, suppress

import pytest
import torch

from hostler_api.engine_config import EngineConfig
from hostler_engine.core.engine_core import StepLoop
from hostler_engine.scheduler.scheduler import Scheduler
from hostler_engine.worker.startup import start_worker
from tests.support.models import tiny_model
from tests.support.simulation import request

pytestmark = pytest.mark.gpu

MI = 2**20
TOKENS = 8192
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 128, "intermediate_size": 16384}


@contextmanager
def memory_taken(device, *, spare):
    kept, taken = torch.empty(spare, dtype=torch.uint8, device=device), []
    for size in (4096 * MI, 256 * MI, 16 * MI, 2 * MI):
        with suppress(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device=device))
    del kept
    try:
        yield
    finally:
        taken.clear()
        torch.accelerator.empty_cache()


def distance(one, other):
    """The median change in log-probability over the likeliest first tokens. One that drops out is far."""
    others = dict(other[0].logprobs[0].top)
    return statistics.median(abs(value - others.get(token, -100)) for token, value in one[0].logprobs[0].top)


def test_it_is_counted_and_the_step_is_retried_smaller(tmp_path):
    model = tiny_model("llama", tmp_path, max_position_embeddings=2 * TOKENS, **WIDE)
    engine = {"maxModelLen": TOKENS + 64, "maxSequences": 2, "maxBatchTokens": TOKENS, "speculation": None}
    settings = {"device": "GPU", "engine": engine, "kvCache": {"blocks": 400}}
    config = {"version": 1, "model": {"source": model.as_uri(), "names": ["wide"]}} | settings
    worker = start_worker(EngineConfig.model_validate(config), model)

    def generate(prompt):
        """The prompt's outputs, and the failed allocations. Another sequence decodes throughout."""
        scheduler = Scheduler(worker.report.capacity)
        loop = StepLoop(scheduler, worker, None)
        scheduler.add(request(0, [5, 6, 7], 40))
        loop.step()
        scheduler.add(request(1, prompt, 4, logprobs=20))
        while loop.step():
            pass
        scheduler.check()
        outputs = scheduler.take_outputs()
        assert [output.finish for output in outputs if output.finish] == ["length"] * 2
        assert sum(len(output.tokens) for output in outputs) == 44
        return [output for output in outputs if output.id == 1], scheduler.stats().ooms

    prompt, unrelated = (random.Random(seed).choices(range(512), k=TOKENS - 2) for seed in range(2))
    roomy, ooms = generate([*prompt, 9])
    assert ooms == 0
    torch.accelerator.empty_cache()
    with memory_taken(worker.device, spare=160 * MI):  # the whole prompt's activations need over 256
        squeezed, ooms = generate([*prompt, 9])
    assert ooms > 0
    # Other chunks round otherwise in 16 bits, but far less than another prefix would move the answer.
    assert distance(roomy, squeezed) < 0.1 < distance(roomy, generate([*unrelated, 9])[0])
