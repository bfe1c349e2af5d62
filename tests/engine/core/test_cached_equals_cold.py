# SPDX-License-Identifier: Apache-2.0
"""A real model's first layers in a real core: no hit and no preemption may change a log-probability."""

import os
import random

import pytest
from tokenizers import Tokenizer

from tests.support.models import first_layers, smollm2
from tests.support.tier_checks import (
    BLOCK,
    PREFIX,
    assert_hit,
    assert_same,
    check_hits_from_every_tier,
    tiered_core,
)

pytestmark = pytest.mark.slow

DRAM = "2730Ki"  # two prefixes
TEXT = (
    "The night shift at the engine shed began at ten. Marta checked the water in each boiler, raked the ash"
    " from the pits, and chalked the number of every engine that was fit to run on the board by the door."
    " Number 41 had a leaking gland, number 7 a cracked spring, and number 19 was only cold. By four the"
    " fires were lit, and by five the first drivers came in from the rain, read the board, and signed for"
    " their engines. The foreman asked her which one had the cracked spring, and she said that it was number"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return first_layers(smollm2(), 8, tmp_path_factory.mktemp("smollm2") / "model")


@pytest.fixture(scope="module")
def prompt():
    return Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(TEXT).ids[-PREFIX - 5 :]


def test_hits_from_every_tier_and_after_kill_9_and_with_damaged_files(model, prompt, tmp_path):
    with tiered_core(model, tmp_path, DRAM) as core:
        cold = check_hits_from_every_tier(core, prompt)
        assert core.generate(prompt, cache_salt="another tenant").cached_tokens == 0
    (stamp,) = (tmp_path / "kv").glob("stamp-*")
    stamp.write_text("another build")
    with tiered_core(model, tmp_path, DRAM) as core:
        assert_hit(core, prompt, cold, "nvme")
        assert core.report["inheritedCache"]["isKept"]

    chance = random.Random(0)
    with tiered_core(model, tmp_path, "1Mi") as core:  # too small to keep a prefix
        core.wait(lambda: core.stats.tiers)
        for damage in (flip_a_bit, truncate, delete) * 2:
            for path in (tmp_path / "kv").glob("*.data"):
                if chance.random() < 0.5:
                    damage(path, chance)
            assert_same(core.generate(prompt), cold)
            core.generate(chance.choices(range(100, 500), k=PREFIX + 5), 1)
            core.wait(lambda: core.stats.kv_cache_usage == 0)
        assert core.stats.tiers["nvme"].rejected >= 3 and core.stats.tiers["nvme"].enabled


def flip_a_bit(path, chance):
    if data := bytearray(path.read_bytes()):
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)


def truncate(path, chance):
    os.truncate(path, chance.randint(0, path.stat().st_size))


def delete(path, _):
    path.unlink()


def test_a_preempted_request_resumes_from_the_tiers_with_the_same_answer(model, prompt, tmp_path):
    prompts, tokens = [prompt[: 3 * BLOCK - 4], prompt[-3 * BLOCK + 4 :]], 2 * BLOCK + 8
    with tiered_core(model, tmp_path, DRAM) as core:
        cold = core.generate(prompts[1], tokens, cache_salt="alone")
        numbers = [core.submit(each, tokens) for each in prompts]
        assert_same(core.answer(numbers[1]), cold)
        assert core.stats.preemptions == 1
        assert core.stats.tiers["dram"].hit_tokens > 0
