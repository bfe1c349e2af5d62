# SPDX-License-Identifier: Apache-2.0
"""Runs a whole model with FP8 activations, on a GPU or through the routes' references, and scores it."""

import gc
import statistics

import torch
from transformers import AutoTokenizer

from hostler_engine.core.cache_check import _changes
from hostler_kernels.formats.fp8_activations import quantize
from hostler_kernels.library import FP8_ROUTE_NAMES, ROUTE_NAMES
from hostler_kernels.ops.activation.reference import activation
from hostler_kernels.ops.linear.reference import fp8_linear, quantized_linear
from hostler_kernels.ops.moe.experts.reference import fp8_project_down, fp8_project_up
from hostler_kernels.runtime.device import find_gpu
from hostler_operator.qualify.gates.long_passage import long_text
from tests.support.driving import INTERPRETED_H100, prefilled_logits, worker_for
from tests.support.in_process import Engine

SCORED = 512  # the tokens at each end of a text that count as short and as long range
KL_NOISE = 1.2  # Rounding amplifies any last bit, so two right runs of one recipe differ in their mean KL.
_STOOD_IN_FOR = ("linear.split-k", "linear.fp8", "linear.fp8-lossy", "experts.fp8-lossy")


def fp8_experts(problem, x, topk_ids, topk_weights, gate_up, down, gate_up_bias=None, down_bias=None):
    intermediate = activation(
        problem.activation_problem, fp8_project_up(problem, x, topk_ids, gate_up, gate_up_bias)
    )
    return fp8_project_down(problem, intermediate, topk_ids, topk_weights, down, down_bias)


def round_inputs(model, scheme):
    """Makes a `transformers` model round the inputs of its dense projections, as a recipe does."""

    def rounded(_, inputs):
        (x,) = inputs
        return quantize(x.flatten(0, -2), scheme).decode().view(x.shape).to(x.dtype)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    return model


def fp8_worker(folder, tokens, monkeypatch, *, enable=(), disable=()):
    """Without a GPU, an H100's choice of routes stays, and each one's reference does its work."""
    settings = {
        "dtype": "bfloat16",
        "max_model_len": tokens + 64,
        "max_batch_tokens": tokens,
        "max_sequences": 8,
    }
    settings["kv_cache"] = {"block_size": 64, "blocks": 8 * (tokens // 64 + 1)}
    gc.collect()
    if find_gpu():
        worker = worker_for(folder, device="GPU", kernels={"enable": enable, "disable": disable}, **settings)
        assert not worker.report.fallbacks
        return worker
    monkeypatch.setattr("hostler_kernels.runtime.kernel.screen", lambda *_: None)
    monkeypatch.setattr("hostler_kernels.ops.linear.split_k.linear_split_k", quantized_linear)
    monkeypatch.setattr("hostler_kernels.ops.linear.fp8.linear_fp8", fp8_linear)
    monkeypatch.setattr("hostler_kernels.ops.moe.experts.fp8.experts_fp8", fp8_experts)
    disable = [*disable, *(name for name in ROUTE_NAMES if name not in _STOOD_IN_FOR)]
    return worker_for(folder, on=INTERPRETED_H100, kernels={"enable": enable, "disable": disable}, **settings)


def fp8_routes(worker):
    return {each.route for each in worker.report.routes if each.route in FP8_ROUTE_NAMES}


def log_of(folder, tokens):
    """The ship's log of the `longPassage` gate, whose later days quote earlier ones."""
    return AutoTokenizer.from_pretrained(folder).encode(long_text(6 * tokens))[:tokens]


def _ends(rows):
    return torch.cat([rows[:SCORED], rows[-SCORED:]])


def our_predictions(worker, tokens, monkeypatch):
    """[2 x SCORED, vocabulary]: the log-probabilities at both ends of the text."""
    return prefilled_logits(worker, tokens, monkeypatch, _ends).log_softmax(-1).cpu()


@torch.no_grad()
def their_predictions(model, tokens):
    kept = _ends(torch.arange(len(tokens), device=model.device))
    inputs = torch.tensor([tokens], device=model.device)
    return model(inputs, logits_to_keep=kept, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def kl_by_range(exact, other):
    """The mean KL divergence at short range and at long range."""
    by_token = [
        (one.exp() * (one - two)).sum(-1) for one, two in zip(exact.split(64), other.split(64), strict=True)
    ]
    return torch.cat(by_token).view(2, SCORED).mean(1).tolist()


def changes_between_row_counts(worker, text):
    """The `consistency` gate's medians, in the two cases where only one of the runs rounds to FP8."""
    engine = Engine(worker)

    def ask(prompts, salt):
        answers = [engine.submit(prompt, 1, salt=salt, logprobs=5) for prompt in prompts]
        engine.finish()
        return answers

    def median_change(these, those):
        pairs = [(one.scored[0], other.scored[0]) for one, other in zip(these, those, strict=True)]
        return statistics.median(
            statistics.median(_changes(one, other) + _changes(other, one)) for one, other in pairs
        )

    short = [text[100 * number :][:30] for number in range(8)]
    alone = [answer for prompt in short for answer in ask([prompt], "alone")]
    long = [text[150 * number :][:140] for number in range(5)]
    cold = ask(long, "long")
    hits = ask(long, "long")
    assert [answer.cached_tokens for answer in cold + hits] == [0] * 5 + [128] * 5
    return {
        "alone and batched": median_change(alone, ask(short, "batched")),
        "cold and cached": median_change(cold, hits),
    }
