# SPDX-License-Identifier: Apache-2.0
"""Whole real models, as the real tools quantize them, pass the default gates and answer rightly.

    make test-producers-gpu

It is not part of CI. Under pytest-xdist, `--dist=loadgroup` keeps the tests of one checkpoint together.
"""

import json
import shutil
from functools import cached_property, partial
from itertools import islice

import pytest
import torch
from transformers import AutoTokenizer

from hostler_engine.quantize.prose import PROSE
from tests.support.models import from_hub
from tests.support.produced import CASES, MODELS, compare_matrices, oracle, quantize, take_decoded
from tests.support.serving import serving

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]

CAPITALS = {
    "France": "Paris",
    "Germany": "Berlin",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Egypt": "Cairo",
}
SURE_LEAD = 0.5  # in logits, over the second token: far more than 16 bits can change
ANSWER_TOKENS = 12
SCORED_TOKENS = 96  # A step of more than 128 may round to FP8, which check_fp8_activations.py judges.
MAX_MEAN_CHANGE = 0.1
# Small enough that several engines share a card, and long enough for the `longPassage` gate.
SETTINGS = {
    "engine": {"maxModelLen": 2048, "maxBatchTokens": 512, "maxSequences": 8, "gpuMemoryUtilization": 1},
    "kvCache": {"blockSize": 64, "blocks": 64},
}


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def is_sure_of(model, tokenizer, country):
    """Whether the greedy answer names the capital, with no near tie on the way."""
    prompt = tokenizer.apply_chat_template(question(country), add_generation_prompt=True, return_tensors="pt")
    steps = model.generate(
        **prompt,
        do_sample=False,
        max_new_tokens=ANSWER_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(steps.logits).topk(2)
    is_sure = (best.values[:, 0] - best.values[:, 1] > SURE_LEAD).cumprod(0).bool()
    return CAPITALS[country] in tokenizer.decode(best.indices[is_sure, 0])


class Produced:
    """One tool's checkpoint of one model. Each part is made when a test first needs it."""

    def __init__(self, model, recipe, root):
        self.source = from_hub(MODELS[model])
        self.tokenizer = AutoTokenizer.from_pretrained(self.source)
        self.tokens = self.tokenizer.encode(PROSE)[:SCORED_TOKENS]
        self.recipe = recipe
        self.root = root

    @cached_property
    def folder(self):
        return quantize(self.source, self.recipe, self.root / self.recipe)

    @cached_property
    def matrices(self):
        return take_decoded(self.folder)

    @cached_property
    def expected(self):
        """Two countries whose capitals the decoded model knows, and its log-probabilities of `tokens[1:]`."""
        model = oracle(self.source, self.matrices)
        countries = list(islice(filter(partial(is_sure_of, model, self.tokenizer), CAPITALS), 2))
        tokens = torch.tensor(self.tokens)
        return countries, model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=pytest.mark.xdist_group("-".join(case))) for case in CASES],
    ids="-".join,
)
def produced(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("produced")
    yield Produced(*request.param, root)
    shutil.rmtree(root)


def test_the_tool_quantizes_every_projection(produced):
    config = json.loads((produced.source / "config.json").read_text())
    assert len(produced.matrices) == config["num_hidden_layers"] * (
        4 + 3 * config.get("num_local_experts", 1)
    )


def test_it_loads_as_the_tool_decodes_it_and_that_model_knows_an_answer(produced):
    equal = compare_matrices(produced.folder, produced.matrices)
    countries, _ = produced.expected
    print(f"{len(produced.matrices)} matrices, {equal:.2%} of weights equal; they know", *countries)
    assert countries


def test_it_passes_the_gates_and_answers_rightly_through_our_kernels(produced, tmp_path):
    countries, expected = produced.expected
    with serving("quantized", SETTINGS | {"model": {"source": produced.folder.as_uri()}}, tmp_path) as http:

        def ask(path, **fields):
            reply = http.post(f"/v1/{path}", json={"model": "quantized", "temperature": 0} | fields)
            assert reply.is_success, reply.text
            return reply.json()["choices"][0]

        replies = [
            ask("chat/completions", messages=question(each), max_tokens=ANSWER_TOKENS) for each in countries
        ]
        echo = ask("completions", prompt=produced.tokens, max_tokens=1, echo=True, logprobs=0)
        report = http.get("/hostler/report").json()
    answers = [reply["message"]["content"] for reply in replies]
    change = (torch.tensor(echo["logprobs"]["token_logprobs"][1:SCORED_TOKENS]) - expected).abs().mean()
    routes = {each["route"] for each in report["routes"]}
    print(f"It answers {answers}. Log-probabilities are {change:.3f} from the decoded model's.")
    print(report["dtype"], *sorted(each for each in routes if each.startswith(("linear", "experts"))))
    assert answers
    assert all(CAPITALS[country] in answer for country, answer in zip(countries, answers, strict=True))
    assert change < MAX_MEAN_CHANGE
    assert not report["fallbacks"]
    assert not [each["operator"] for each in report["routes"] if each["route"] == "reference"]
    assert report["graphSizes"]
