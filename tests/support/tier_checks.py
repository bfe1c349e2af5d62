# SPDX-License-Identifier: Apache-2.0
"""What the tiers must do on any device."""

import random
import threading
from hashlib import sha256

import pytest

from hostler_api.kv_cache_settings import KVCacheSettings
from hostler_engine.cache.offload import Copy
from hostler_engine.cache.tiers.tiers import Tiers
from tests.support.core_process import CoreProcess

BLOCK = 16
PREFIX = 6 * BLOCK


class TierBench:
    """Real tiers under a KV cache with no model. It waits for each copy."""

    def __init__(self, kv_cache, abi="one", **settings):
        self.kv_cache = kv_cache
        self._woken = threading.Semaphore(0)
        settings = KVCacheSettings.model_validate({"blockSize": BLOCK, "restore": "Always"} | settings)
        self.tiers = Tiers(settings, kv_cache, {"weights": abi}, self._woken.release)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tiers.close()

    def wait(self, condition):
        while not (result := condition()):
            assert self._woken.acquire(timeout=60)
        return result

    def store(self, name, count):
        """Stores new random bytes under the chain `name`, down to the disk, and returns them."""
        contents = self.kv_cache[:count].random_().cpu().clone()
        self.tiers.store(Copy(chain(name, count), list(range(count)), 0))
        self.wait(self.tiers.finished)
        if self.tiers.nvme is not None:
            self.tiers.nvme.flush(60)
        return contents

    def restore(self, name, contents):
        """How many blocks came back, into other blocks. Each must be exact."""
        hashes = chain(name, len(contents))
        found = self.tiers.num_restorable(hashes)
        blocks = random.sample(range(len(self.kv_cache)), found)
        assert not self.kv_cache.zero_().any()  # which also waits for the device
        self.tiers.restore(copy := Copy(hashes[:found], blocks, 0))
        self.wait(self.tiers.finished)
        assert self.kv_cache[blocks[: copy.num_restored]].cpu().equal(contents[: copy.num_restored])
        return copy.num_restored

    def stats(self, tier):
        return self.tiers.stats()[tier]


def chain(name, count):
    return [sha256(f"{name} {index}".encode()).digest() for index in range(count)]


def tiered_core(model_dir, folder, dram):
    """The device holds one prefix. A cold run's last chunk is a hit's only chunk, so both round alike."""
    tiers = {"dram": {"size": dram}, "nvme": {"size": "1Gi", "path": str(folder / "kv")}, "restore": "Always"}
    engine = {"maxSequences": 2, "maxBatchTokens": 2 * BLOCK, "speculation": None}
    return CoreProcess(
        model_dir,
        folder,
        engine=engine,
        kvCache={"blockSize": BLOCK, "blocks": 7} | tiers,
    )


def assert_same(answer, cold):
    assert answer.tokens == cold.tokens
    assert answer.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def assert_hit(core, prompt, cold, place):
    """The whole prefix comes from `place`, and the answer is the cold run's."""

    def hits():
        return core.stats.prefix_hits if place == "device" else core.stats.tiers[place].hit_tokens

    core.wait(lambda: core.stats.tiers)
    before = hits()
    answer = core.generate(prompt)
    assert (answer.cached_tokens, hits() - before) == (PREFIX, PREFIX)
    assert_same(answer, cold)


def check_hits_from_every_tier(core, prompt):
    """`prompt` has PREFIX tokens and a few more. Returns its cold answer, with its prefix on the disk."""

    def other_prompts(count):
        for _ in range(count):
            core.wait(lambda: core.stats.tiers["nvme"].stored == core.stats.tiers["dram"].stored)
            stored = core.stats.tiers["dram"].stored
            answer = core.generate(random.choices(range(100, 500), k=PREFIX) + prompt[PREFIX:])
            assert answer.logprobs != pytest.approx(cold.logprobs, abs=1e-2)  # a wrong prefix would show
            core.wait(lambda stored=stored: core.stats.tiers["nvme"].stored == stored + PREFIX // BLOCK)

    cold = core.generate(prompt)
    assert (cold.cached_tokens, cold.finish) == (0, "length")
    core.wait(lambda: core.stats.tiers["nvme"].stored == PREFIX // BLOCK)
    assert_hit(core, prompt, cold, "device")
    other_prompts(1)
    assert_hit(core, prompt, cold, "dram")
    dram = core.stats.tiers["dram"]
    entry_bytes = dram.used_bytes // dram.stored
    other_prompts(-(-dram.capacity_bytes // (entry_bytes * PREFIX // BLOCK)))
    assert_hit(core, prompt, cold, "nvme")
    return cold
