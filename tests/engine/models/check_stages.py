# SPDX-License-Identifier: Apache-2.0
"""Every family hands its stages the right tensors, on one rank and on several.

`make test-gpu-miniatures` runs it.
"""

import pytest

from tests.support.driving import worker_for
from tests.support.in_process import Engine
from tests.support.layouts import (
    FAMILIES,
    PP2,
    TP2,
    check_family,
    divisible_model,
    drafting,
    layout_name,
    prompts,
)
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
