# SPDX-License-Identifier: Apache-2.0
"""A machine for `hostler tune` with no engine and no clock. Memory is the plan's, and speed is a formula."""

import asyncio
import functools
import math
import random
from contextlib import asynccontextmanager

from benchmarks.cases import DENSE
from hostler_api.checkpoints.advice import changed
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.models.registry import describe
from hostler_operator.tune.search import TrialError
from hostler_operator.tune.trials import EngineFacts, Round
from tests.support.fake_openai import FakeOpenAI

H100 = Hardware(81559 * 2**20, is_gpu=True)
START_SECONDS = 27
ROUND_SECONDS = 4
GATE_SECONDS = 40
_BEST_CHUNK = 4096
_DRAFT_GAINS = {0: 1, 1: 1.05, 3: 1.1, 7: 1.14, 15: 1.22, 31: 1.19}


@functools.cache
def evidence(*faults):
    with FakeOpenAI(*faults) as server:
        return server.qualify()


def true_speed(config, clients=4):
    """A user's tokens a second. The best has a slot for each client, a chunk of 4,096 and a depth of 15."""
    engine = config.engine
    waiting = max(1, clients / (engine.max_sequences or 64))
    chunk = 1 + 0.03 * math.log2((engine.max_batch_tokens or 8192) / _BEST_CHUNK) ** 2
    drafts = _DRAFT_GAINS[engine.asked_speculation.depth if engine.asked_speculation else 0]
    cache = {"auto": 1, "fp8": 1.1, "nvfp4": 1.3}[config.kv_cache.dtype]
    return 120 * drafts * cache / (waiting * chunk * (1 + clients / 100))


class SimulatedGPU:
    """An nvfp4 cache fails the gates. `before_start` may raise, as a crash or an interruption does."""

    def __init__(self, config, *, model=DENSE, hardware=H100, noise=0.0, seed=0, before_start=lambda _: None):
        self.config = config
        self.started = []
        self.gated = []
        self.seconds = 0
        self.hardware = hardware
        self.noise = noise
        self.rng = random.Random(seed)
        self._facts = ModelFacts.of(describe(model), {})
        self._before_start = before_start

    def now(self):
        return self.seconds

    def model_facts(self):
        return self._facts

    @asynccontextmanager
    async def start(self, changes):
        self._before_start(changes)
        self.started.append(changes)
        self.seconds += START_SECONDS
        config = changed(self.config, changes)
        fit = predict(config, self._facts, self.hardware)
        if fit.capacity is None:
            raise TrialError("InsufficientMemory: It does not fit.")
        yield _Engine(self, changes, config, fit)


class _Engine:
    download_seconds = 0

    def __init__(self, machine, changes, config, fit):
        self.facts = EngineFacts(device="Simulated", capacity=fit.capacity, budget=fit.budget)
        self._machine = machine
        self._changes = changes
        self._config = config
        self._luck = math.exp(machine.rng.gauss(0, machine.noise))  # It lasts for all rounds of a start.

    async def warm_up(self, workload, clients, max_seconds):
        self._clients = clients
        self._machine.seconds += 2

    async def run_round(self, number, max_seconds):
        machine = self._machine
        machine.seconds += ROUND_SECONDS
        luck = self._luck * math.exp(machine.rng.gauss(0, machine.noise / 2))
        waited = 10_000 / (true_speed(self._config, self._clients) * luck)
        gap = self.facts.capacity.max_batch_tokens / 40_000
        return Round(
            seconds=waited / self._clients, tokens=10_000, waited=waited, first_token=0.2, token_gap=gap
        )

    async def qualify(self, gates=None):
        if gates is None:
            self._machine.gated.append(self._changes)
            self._machine.seconds += GATE_SECONDS
        return await asyncio.to_thread(evidence, *["dull"] * (self._config.kv_cache.dtype == "nvfp4"))
