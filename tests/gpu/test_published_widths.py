# SPDX-License-Identifier: Apache-2.0
"""Four layers of each sparse family, in bfloat16, stay as close to float32 as `transformers` does."""

import copy
import functools
import json
import random
import shutil
import statistics

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from hostler_api.engine_settings import Speculation
from hostler_api.models import describe
from hostler_engine.quantize.divergence import divergence
from tests.support import full_size
from tests.support.driving import kernel_device, prefilled_logits, runner_for
from tests.support.resuming import PLACES, answers_after_hits, prompts_around

pytestmark = pytest.mark.gpu
TOKENS, GRID, MTP = 4096, 128, {"method": "MTP", "depth": 3}
SIZES = {"max_model_len": TOKENS + GRID, "max_batch_tokens": TOKENS, "max_sequences": 2, "dtype": "bfloat16"}
FEW_EXPERTS = {"n_routed_experts": 32}
FOUR_LAYERS = {
    "glm": full_size.GLM | FEW_EXPERTS | {"num_key_value_heads": 64},
    "qwen": full_size.QWEN
    | {"model_type": "qwen4_exp_text", "num_experts": 32, "ngram_vocab_size_base": 100_000},
    "deepseek": full_size.DEEPSEEK | FEW_EXPERTS | {"quantization_config": None},
}


def add_draft_layer(folder):
    """`transformers` has none. Any weights will do, since drafts must not change the output."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    model, tensors = describe(config), {}
    for weight in set(model.speculating(Speculation(**MTP)).weights()) - set(model.weights()):
        for expert in range(weight.stored_count):
            values = 0.02 * torch.randn(weight.stored.shape, device="cuda") + (weight.role == "norm")
            tensors[weight.stored.name.format(expert=expert)] = values.bfloat16()
    save_file(tensors, folder / "draft.safetensors")
    files = {
        name: path.name
        for path in folder.glob("*.safetensors")
        for name in safe_open(path, "pt").offset_keys()
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


class Oracle:
    def __init__(self, family, folder):
        config = AutoConfig.for_model(
            **{key: value for key, value in FOUR_LAYERS[family].items() if value} | {"num_hidden_layers": 4}
        )
        torch.manual_seed(0)
        with torch.device(kernel_device().place):
            theirs = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="eager"
            )
        for name, table in theirs.state_dict().items():
            if name.endswith("tid2eid"):
                table.copy_(torch.rand(len(table), 32).topk(table.shape[1]).indices)
        theirs.save_pretrained(folder)
        self._models, self.vocabulary = (copy.deepcopy(theirs).float(), theirs), range(config.vocab_size)

    @torch.no_grad()
    def predictions(self, tokens, last):
        """The log-probabilities after the last few tokens: in float32, and in bfloat16."""
        inputs = torch.tensor([tokens], device=kernel_device().place)
        return [each(inputs).logits[0, -last:].float().log_softmax(-1) for each in self._models]


def ask(engine, prompt, salt):
    """A bias makes every draft right for half of the prompts. For the others, they are all wrong."""
    return engine.generate(prompt, 12, salt=salt, logprobs=20, logit_bias={7: 100} if len(prompt) % 2 else {})


def drifts(predict, prompt, answer):
    """Ours and theirs for each token: the KL, as estimated from the likeliest tokens, which we report."""
    exact, theirs = predict((*prompt, *answer.tokens[:-1]), len(answer.tokens))
    for position, wanted, other in zip(answer.scored, exact, theirs, strict=True):
        top = dict(position.top)
        found = wanted.new_tensor(list(top.values())), other[list(top)]
        yield [float((each - wanted[list(top)]).square().mean() / 2) for each in found]


@pytest.mark.parametrize("family", FOUR_LAYERS)
def test_prefill_hits_and_speculation(family, tmp_path, monkeypatch, request):
    request.addfinalizer(functools.partial(shutil.rmtree, tmp_path))
    oracle = Oracle(family, tmp_path)
    add_draft_layer(tmp_path)
    text, predict = random.Random(0).choices(oracle.vocabulary, k=TOKENS), functools.cache(oracle.predictions)
    cache, figures = {"block_size": GRID, "blocks": 1200, "state_interval": GRID}, {}
    for name, speculation in (("plain", None), ("MTP", MTP)):
        runner = runner_for(tmp_path, device="GPU", kv_cache=cache, speculation=speculation, **SIZES)
        assert (runner.report.graph_sizes, runner.report.fallbacks) == ([1, 2], {})
        for place in PLACES:
            answers = answers_after_hits(runner, text, place, tmp_path / name, ask, room="1Gi")
            prompts = prompts_around(text, GRID)
            each = [pair for shared in prompts for pair in drifts(predict, prompts[shared], answers[shared])]
            figures[f"{name}, {place}"] = [statistics.median(side) for side in zip(*each, strict=True)]
        if not speculation:
            exact, theirs = oracle.predictions(text, TOKENS)
            ours = prefilled_logits(runner, text, monkeypatch).log_softmax(-1)
            figures["prefill"] = [divergence(exact, each)["medianKL"] for each in (ours, theirs)]
            del exact, theirs, ours
        assert runner.watch.kernels == []
        del runner
    for name, (ours, theirs) in figures.items():
        print(f"median KL, {name}: transformers {theirs:.2e}, ours {ours:.2e}")
    assert {name: ours / theirs for name, (ours, theirs) in figures.items() if not ours <= 1.5 * theirs} == {}
