# SPDX-License-Identifier: Apache-2.0
"""Around each boundary where a sequence can resume, a hit equals a cold run, wherever it comes from."""

import random

import pytest

from hostler_api.kv_cache_settings import KVCacheSettings
from hostler_engine.cache.tiers.tiers import Tiers
from tests.support.driving import runner_for
from tests.support.in_process import Engine
from tests.support.sparse_models import CONFIGS, VOCABULARY, sparse_model

pytestmark = pytest.mark.slow
GRID = 16
TEXT = random.Random(0).choices(range(VOCABULARY), k=80)


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    sparse_model(request.param, made := tmp_path_factory.mktemp("model"))
    return made


def runner_of(folder, drafts, blocks=64):
    speculation = {"speculation": {"method": "MTP", "depth": 2}} if drafts else {}
    cache = {"block_size": GRID, "blocks": blocks, "state_interval": GRID}
    return runner_for(folder, kv_cache=cache, max_model_len=96, **speculation)


def check_hit(hit, cold, shared, drafts):
    assert (hit.cached_tokens, hit.tokens) == (max(0, shared // GRID - drafts) * GRID, cold.tokens)
    assert hit.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "mtp"])
@pytest.mark.parametrize("place", ["device", "dram", "nvme"])
def test_cached_equals_cold(folder, drafts, place, tmp_path):
    runner = runner_of(folder, drafts, blocks=400)
    nvme = {"nvme": {"size": "64Mi", "path": str(tmp_path)}} if place == "nvme" else {}
    settings = KVCacheSettings(block_size=GRID, dram={"size": "16Mi"}, restore="Always", **nvme)

    def open_tiers():
        return None if place == "device" else Tiers(settings, runner.pages, runner.cache_abi, lambda: None)

    lengths = GRID - 1, GRID, GRID + 1, 2 * GRID, 2 * GRID + 1, 3 * GRID + 1
    prompts = {shared: [*TEXT[:shared], TEXT[shared] ^ 1] for shared in lengths}
    cold = {shared: Engine(runner).generate(prompt, 3, logprobs=3) for shared, prompt in prompts.items()}
    engine = Engine(runner, tiers := open_tiers())
    for shared in lengths:
        engine.generate(TEXT[: shared + 2], 1, salt=str(shared))
    if place == "nvme":
        tiers.close()
        tiers = open_tiers()
    if tiers:
        runner.pages[0].random_()
        engine = Engine(runner, tiers)
    for shared, prompt in prompts.items():
        check_hit(engine.generate(prompt, 3, salt=str(shared), logprobs=3), cold[shared], shared, drafts)
    if tiers:
        assert tiers.stats()[place].hit_tokens == sum(
            max(0, shared // GRID - drafts) * GRID for shared in lengths
        )
        tiers.close()


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "mtp"])
def test_a_donor_that_is_aborted_and_evicted_at_once(folder, drafts):
    runner, prompt = runner_of(folder, drafts), [*TEXT[: 3 * GRID], 5]
    cold, engine = Engine(runner).generate(prompt, 3, logprobs=3), Engine(runner)
    donor = engine.submit(TEXT[: 3 * GRID + 2], 40)
    while not donor.tokens:
        engine.turn()
    hit = engine.submit(prompt, 3, logprobs=3)
    engine.scheduler.abort(0)
    for number in range(2):  # their states and pages go round the whole pool
        engine.submit([number] * 90, 1)
    engine.finish()
    check_hit(hit, cold, 3 * GRID, drafts)
