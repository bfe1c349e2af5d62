# SPDX-License-Identifier: Apache-2.0
"""Tiny models that four ranks can divide, and the check that a layout computes what one process does."""

import os
import random

import torch
from transformers import AutoModelForCausalLM

from hostler_engine.protocol.sampling import Sampling
from tests.support.forked_core import ForkedCore
from tests.support.models import TINY_FAMILIES, tiny_model
from tests.support.sparse_models import ALL_CONFIGS, VOCABULARY, randomized, sparse_model

FAMILIES = [*TINY_FAMILIES, *ALL_CONFIGS]
TP2, TP4, PP2 = {"tensor": 2}, {"tensor": 4}, {"pipeline": 2}
TP4_DCP4 = TP4 | {"decodeContext": 4}
SIZES = {"maxModelLen": 128, "maxSequences": 4, "maxBatchTokens": 24}
CACHE = {"blockSize": 16, "blocks": 32}

# Three layers make two stages uneven, and two KV heads are fewer than four ranks.
_DENSE = {"num_attention_heads": 8, "hidden_size": 128, "num_hidden_layers": 3, "vocab_size": VOCABULARY}
_CHANGES = {
    "granitemoe": {"vocab_size": VOCABULARY + 3},  # which ranks cannot divide
    "qwen4_exp_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 12, "split_ngram_parts": 4},
    "deepseek_v4": {"o_groups": 4},
}
_SCORED = {"logprobs": 2 * VOCABULARY, "prompt_logprobs": 2 * VOCABULARY}
# Among so few tokens, drafts are often right.
FEW_TOKENS = {"logit_bias": {5: 12.0, 6: 12.0}, "temperature": 3.0, "top_k": 2}


def own_loopback():
    """A leader listens on a fixed port, so each test takes an address of its own."""
    return f"127.{random.SystemRandom().randrange(64, 128)}.{os.getpid() >> 8 & 255}.{os.getpid() % 254 + 1}"


def layout_name(layout):
    return "-".join(f"{name}{size}" for name, size in layout.items())


def divisible_model(family, folder, **overrides):
    changes = _CHANGES.get(family, {}) | overrides
    if family in ALL_CONFIGS:
        sparse_model(family, folder, **changes)
        return folder
    return tiny_model(family, folder, **_DENSE | changes)


def oracle_of(family, folder, **overrides):
    if family in ALL_CONFIGS:
        return randomized(family, **_CHANGES.get(family, {}) | overrides)
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def drafting(family):
    return {"speculation": {"method": "MTP" if family in ALL_CONFIGS else "NGram", "minDepth": 3}}


def prompts(*lengths):
    return [random.Random(length).choices(range(VOCABULARY), k=length) for length in lengths]


def start(model, folder, layout, *, engine=None, kv_cache=None, **options):
    engine, kv_cache = SIZES | {"speculation": None} | (engine or {}), CACHE | (kv_cache or {})
    return ForkedCore(model, folder, parallelism=layout, engine=engine, kvCache=kv_cache, **options)


def logits_of(answer):
    """Of every token at each position, less their log-sum-exp."""
    return torch.tensor([[value for _, value in sorted(position.top)] for position in answer.scored])


def exercise(core):
    """Three sequences share steps of chunks, decodes and drafts. Then one runs alone, with nothing scored."""
    numbers = [
        core.submit(prompt, 14, sampling=Sampling(seed=seed, **_SCORED, **FEW_TOKENS))
        for seed, prompt in enumerate(prompts(70, 33, 2))
    ]
    answers = [core.answer(number) for number in numbers]
    before = core.stats
    # The others end in any order, and that order would decide between equal matches in their answers.
    alone = core.generate(prompts(21)[0], 30, sampling=Sampling(**FEW_TOKENS), cache_salt="alone")
    accepted = [now - then for now, then in zip(core.stats.accepted, before.accepted, strict=True)]
    return answers, (alone.tokens, core.stats.drafts - before.drafts, accepted)


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    error = float((ours - theirs).abs().max())
    assert error < 1e-4, f"logits differ by {error}"


def check_against_one_process(model, folder, layout, oracle, engine, **options):
    """That one runs on the CPU. Returns the report of the layout's engine."""
    # Drafts stop at a block's end, so its blocks hold as many tokens as the layout's.
    alike = {"blockSize": CACHE["blockSize"] * layout.get("decodeContext", 1)}
    with start(model, folder, {}, kv_cache=alike, engine=engine) as core:
        expected, expected_alone = exercise(core.ready())
    with start(model, folder, layout, engine=engine, **options) as core:
        answers, alone = exercise(core.ready())
    assert core.stats.compilations == 0
    for prompt, ours, theirs in zip(prompts(70, 33, 2), answers, expected, strict=True):
        assert (ours.tokens, len(ours.scored)) == (theirs.tokens, len(prompt) + 13)
        assert_close(logits_of(ours), logits_of(theirs))
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + ours.tokens[:-1]])).logits[0]
        assert_close(logits_of(ours), logits.log_softmax(-1))
    assert alone == expected_alone, (alone, expected_alone)  # so the drafts were the same too
    assert alone[2][0] > 0
    return core.report


def check_family(family, layout, folder, *, overrides=None, **options):
    model = divisible_model(family, folder / "model", **overrides or {})
    oracle = oracle_of(family, model, **overrides or {})
    engine = drafting(family) | {"dtype": "float32"}
    return check_against_one_process(model, folder, layout, oracle, engine, **options)


def check_transfers(folder, **options):
    """The cut comes before a layer that reuses an earlier one's choice, so three tensors cross it."""
    model, results = divisible_model("glm_moe_dsa", folder / "model"), {}
    for disable in ([], ["pipeline.static"]):
        engine = drafting("glm_moe_dsa") | {"dtype": "float32", "kernels": {"disable": disable}}
        with start(model, folder, PP2, engine=engine, **options) as core:
            answer = core.ready().generate(prompts(44)[0], 12, sampling=Sampling(logprobs=128, **FEW_TOKENS))
        routes = [each["route"] for each in core.report["routes"] if each["operator"] == "stage_transfer"]
        results[" ".join(routes)] = answer.scored
    assert list(results) == ["pipeline.static pipeline.general", "pipeline.general"]
    assert len(results["pipeline.general"]) == 12
    assert results["pipeline.static pipeline.general"] == results["pipeline.general"]
