# SPDX-License-Identifier: Apache-2.0
"""An engine with an unset `engine.speculation` starts wherever one without drafts does, and answers alike."""

import itertools

import pytest
from safetensors.torch import load_file, save_file

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing
from hostler_engine.scheduler.depth_policy import DepthPolicy
from hostler_engine.weights.parameters import Parameters
from hostler_engine.worker import startup
from tests.engine.core.test_draft_depths import PROMPT, REPETITIVE
from tests.support.default_speculation import choose_as_on_a_gpu
from tests.support.driving import worker_for
from tests.support.forked_core import ForkedCore
from tests.support.in_process import Engine
from tests.support.layouts import PP2, SIZES
from tests.support.sparse_models import sparse_model
from tests.support.wandering import wander

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def posing(monkeypatch):
    choose_as_on_a_gpu(monkeypatch.setattr)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sparse_model("glm4_moe", folder, num_hidden_layers=5)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return worker_for(folder)


def answer(worker):
    return Engine(worker).generate(PROMPT, 24, **REPETITIVE).tokens


def test_a_draft_layer_joins_and_shares_no_stored_block(folder, plain, monkeypatch):
    wander(monkeypatch.setattr)
    worker = worker_for(folder, speculation=...)
    assert worker.report.speculation == "MTP with a depth of 31, by default"
    assert answer(worker) == answer(plain)
    assert worker.cache_abi["layout"] != plain.cache_abi["layout"]


def test_a_next_turn_resumes_from_a_state_that_was_saved_between_steps_with_drafts(tmp_path, monkeypatch):
    sparse_model("qwen3_5", tmp_path)
    depths = itertools.chain([-1] * 3, itertools.repeat(0))
    monkeypatch.setattr(DepthPolicy, "choose", lambda self, _, count, choices: choices[next(depths)])
    cache = {"block_size": 16, "blocks": 99, "state_interval": 32}
    engine = Engine(worker_for(tmp_path, kv_cache=cache, speculation=...))
    prompt = list(range(9, 14))
    prompt += engine.generate(prompt, 48, logit_bias={5: 9, 6: 9}).tokens
    assert sum(engine.scheduler.stats().accepted) > 0
    hit, cold = (engine.generate(prompt, 2, salt=salt, logprobs=3) for salt in ("", "cold"))
    assert (hit.cached_tokens, cold.cached_tokens, hit.tokens) == (32, 0, cold.tokens)
    assert hit.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def test_half_a_draft_layer_leaves_lookup_and_the_stored_blocks(folder, plain, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.5.self_attn.o_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    worker = worker_for(tmp_path, speculation=...)
    assert worker.report.speculation.startswith("NGram with a depth of 31, by default, since the checkpoint")
    assert worker.cache_abi == plain.cache_abi


def test_it_starts_without_drafts_if_they_take_more_than_was_predicted(folder, monkeypatch):
    capacity = Sizing.capacity

    def no_room_for_drafts(sizing, room, itemsize):
        return capacity(sizing, 0 if sizing.draft_depth and not sizing.on_gpu else room, itemsize)

    monkeypatch.setattr(Sizing, "capacity", no_room_for_drafts)
    report = worker_for(folder, speculation=...).report
    assert report.speculation.startswith("None, by default, since a start with NGram failed (The KV cache")
    with pytest.raises(HostlerError, match="The KV cache needs"):
        worker_for(folder, speculation={"method": "NGram"})


def damage_the_draft_layer():
    """For a core, before it starts its ranks. Only the last stage loads that layer."""
    load = Parameters.load
    build = startup.build_model_runner

    def refuse(parameters, on_progress):
        raise HostlerError(Reason.CORRUPT_WEIGHTS, "A scale is NaN.")

    def build_and_damage(ctx, sizing, parallel_state):
        Parameters.load = refuse if sizing.model.drafts and sizing.stage.is_last else load
        return build(ctx, sizing, parallel_state)

    choose_as_on_a_gpu()
    startup.build_model_runner = build_and_damage


def test_all_ranks_start_again_if_one_cannot_load_the_draft_layer(folder, plain, tmp_path):
    settings = {"parallelism": PP2, "engine": SIZES, "kvCache": {"blockSize": 16, "blocks": 64}}
    with ForkedCore(folder, tmp_path, prepare=damage_the_draft_layer, **settings) as core:
        tokens = core.ready().generate(PROMPT, 8).tokens
        assert core.report["speculation"].endswith("since a start with MTP failed (A scale is NaN)")
        assert core.report["capacity"]["draftDepth"] and not core.report["capacity"]["draftLayer"]
    assert tokens == Engine(plain).generate(PROMPT, 8).tokens
