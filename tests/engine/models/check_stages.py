# SPDX-License-Identifier: Apache-2.0
"""Every family hands its stages the right tensors, on one rank and on several.

`make test-gpu-miniatures` runs it.
"""

import json

import pytest
import torch

from benchmarks import in_process
from hostler_engine.protocol.messages import Submit
from hostler_engine.protocol.sampling import Sampling
from hostler_kernels.library import ROUTE_NAMES, Library
from tests.support.driving import INTERPRETED_H100, worker_for
from tests.support.in_process import Engine
from tests.support.layouts import (
    CACHE,
    FAMILIES,
    PP2,
    TP2,
    TP4_DCP4,
    check_family,
    divisible_model,
    drafting,
    layout_name,
    prompts,
)
from tests.support.sparse_models import VOCABULARY
from tests.support.stages import use_stages


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stages_change_no_bit_in_bfloat16(family, tmp_path, monkeypatch):
    cache = {"block_size": 16, "blocks": 200, "state_interval": 16}
    folder = divisible_model(family, tmp_path)
    worker = worker_for(folder, dtype="bfloat16", max_model_len=64, kv_cache=cache, **drafting(family))

    def answers():
        engine = Engine(worker)
        return [engine.generate(prompt, 4, logprobs=3).logprobs for prompt in prompts(11, 2)]

    expected = answers()
    calls = use_stages(monkeypatch)
    assert answers() == expected
    assert calls


def _use_stages_in_ranks():
    use_stages(pytest.MonkeyPatch())


@pytest.mark.parametrize("layout", [TP2, PP2], ids=layout_name)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen4_exp_text"])
def test_ranks_with_stages_match_one_process_without(family, layout, tmp_path):
    check_family(family, layout, tmp_path, prepare=_use_stages_in_ranks)


@pytest.mark.usefixtures("unscreened")
@pytest.mark.parametrize(
    ("family", "layout"),
    [("glm_moe_dsa", TP4_DCP4), ("deepseek_v3", TP4_DCP4), ("glm5_next", TP2), ("deepseek_v4", TP2)],
    ids=lambda value: value if isinstance(value, str) else layout_name(value),
)
def test_a_ranks_kernels_read_the_layers_own_tensors(family, layout, tmp_path, monkeypatch):
    """The routes run in the interpreter, beside the references. Its copies stand in for other ranks."""
    config = json.loads((divisible_model(family, tmp_path) / "config.json").read_text())
    config |= {"vocab_size": VOCABULARY}
    monkeypatch.setattr(in_process, "choose_device", lambda _: INTERPRETED_H100)
    slow = [name for name in ROUTE_NAMES if name.startswith(("linear.", "experts.", "sampling.", "delta."))]

    def steps(disabled):
        """The logits of a prefill, of a decode beside a second prefill, and of decodes with their drafts."""
        monkeypatch.setattr("hostler_engine.worker.build.Library", lambda *_: Library(disabled))
        engine = {"dtype": "float32", "maxModelLen": 64, "maxSequences": 2, "maxBatchTokens": 24}
        settings = {"device": "CPU", "parallelism": layout, "engine": engine, "kvCache": CACHE}
        rank = in_process.Rank(config, settings, draft_depth=2)
        for number, prompt in enumerate(prompts(21, 14)):
            rank.scheduler.add(Submit(number, [token % 16 for token in prompt], 4, Sampling()))
        runner = rank.worker.model_runner
        results = []
        while not rank.scheduler.idle:
            rank.turn()
            results.append((runner.logits.clone(), runner.requests.tokens.clone()))
        return results

    torch.testing.assert_close(steps(slow), steps(ROUTE_NAMES), rtol=1e-4, atol=1e-4)
