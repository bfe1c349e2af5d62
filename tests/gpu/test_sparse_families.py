# SPDX-License-Identifier: Apache-2.0
"""The sparse families through their graphs: speculation when tiny, and fidelity at the published widths."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hostler_engine.quantize.divergence import divergence, predictions
from tests.support import full_size
from tests.support.driving import kernel_device, runner_for
from tests.support.in_process import Engine
from tests.support.sparse_models import CONFIGS, VOCABULARY, sparse_model

pytestmark = pytest.mark.gpu
FEW_EXPERTS = {"n_routed_experts": 32}
FOUR_LAYERS = {
    "glm": full_size.GLM | FEW_EXPERTS | {"num_key_value_heads": 64},
    "qwen": full_size.QWEN
    | {"model_type": "qwen4_exp_text", "num_experts": 32, "ngram_vocab_size_base": 100_000},
    "deepseek": full_size.DEEPSEEK | FEW_EXPERTS | {"quantization_config": None},
}


@pytest.mark.parametrize("method", [None, "MTP", "NGram"])
@pytest.mark.parametrize("family", CONFIGS)
def test_graphs_and_hits_give_what_the_cpu_does(family, method, tmp_path):
    sparse_model(family, tmp_path)
    prompts = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (50, 3, 33)]

    def answers(engine):
        made = [engine.submit(prompt, 20, logprobs=1 if len(prompt) < 9 else None) for prompt in prompts]
        engine.finish()
        return [each.tokens for each in (*made, engine.generate(prompts[0], 20))]

    settings = {"speculation": method and {"method": method}, "dtype": "float32"}
    runner = runner_for(
        tmp_path, device="GPU", kv_cache={"block_size": 16, "blocks": 200, "state_interval": 16}, **settings
    )
    assert (runner.report.graph_sizes, runner.report.fallbacks) == ([1, 2, 4], {})
    assert (answers(Engine(runner)), runner.watch.kernels) == (answers(Engine(runner_for(tmp_path))), [])


@pytest.mark.parametrize("family", FOUR_LAYERS)
def test_four_layers_stay_as_close_to_float32_as_transformers(family, tmp_path):
    device, settings = kernel_device(), {key: value for key, value in FOUR_LAYERS[family].items() if value}
    config = AutoConfig.for_model(**settings | {"num_hidden_layers": 4})
    with torch.device(device.place):
        oracle = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    for name, table in oracle.state_dict().items():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), 32).topk(table.shape[1]).indices)
    oracle.save_pretrained(tmp_path)
    tokens = random.Random(0).choices(range(config.vocab_size), k=4096)
    with torch.no_grad():
        inputs = torch.tensor([tokens], device=device.place)
        theirs = oracle(inputs).logits[0].float().log_softmax(-1).cpu()
        exact = oracle.float()(inputs).logits[0].log_softmax(-1).cpu()
    del oracle
    figures = [
        divergence(exact, each)["medianKL"] for each in (theirs, predictions(tmp_path, tokens, device))
    ]
    print("median KL: transformers {:.3e}, ours {:.3e}".format(*figures))
    assert figures[1] <= 1.5 * figures[0]
