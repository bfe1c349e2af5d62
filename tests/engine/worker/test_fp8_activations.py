# SPDX-License-Identifier: Apache-2.0
"""A checkpoint whose recipe asks for FP8 activations, from its config to its logits and its cache's ABI."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import published
from benchmarks.cases import DENSE
from hostler_api.models.quantization_config import read_recipe
from hostler_api.models.registry import describe
from hostler_engine.worker.reports import _lasting_digest, model_digest
from hostler_kernels.formats.activation_scheme import PER_GROUP, PER_TENSOR, PER_TOKEN, ActivationScheme
from hostler_kernels.library import ROUTE_NAMES
from tests.support.driving import on_either_device, prefilled_logits, worker_for
from tests.support.fp8 import round_inputs
from tests.support.meta_build import check_no_reference_serves, sizing_of
from tests.support.models import tiny_model
from tests.support.quantized import quantize

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}


def compressed(weights=FP8_WEIGHTS, **inputs):
    group = {"weights": weights, "input_activations": {"num_bits": 8, "type": "float"} | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark(**inputs):
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
    everywhere = {"weight": weight, "input_tensors": {"dtype": "fp8_e4m3"} | inputs}
    return {"quant_method": "quark", "global_quant_config": everywhere}


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        (BLOCKS, PER_GROUP),
        (BLOCKS | {"activation_scheme": "dynamic", "scale_fmt": "ue8m0"}, ActivationScheme("group", True)),
        (BLOCKS | {"activation_scheme": None}, None),
        (BLOCKS | {"activation_scheme": ["dynamic"]}, None),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, PER_TOKEN),
        ({"quant_method": "fp8", "activation_scheme": "STATIC"}, PER_TENSOR),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, PER_TOKEN),
        (compressed(strategy="token", dynamic=True), PER_TOKEN),
        (compressed(strategy="tensor", dynamic=False), PER_TENSOR),
        (compressed(), PER_TENSOR),
        (compressed(strategy="group", group_size=128, dynamic=True), PER_GROUP),
        (compressed(INT4_WEIGHTS, strategy="token", dynamic=True), PER_TOKEN),
        (compressed(strategy="group", group_size=32, dynamic=True), None),
        (compressed(strategy="token", type="int"), None),
        (compressed(strategy="tensor_group", num_bits=4, group_size=16, dynamic="local"), None),
        (quark(qscheme="per_tensor", is_dynamic=False), PER_TENSOR),
        (quark(qscheme="per_channel", is_dynamic=True), PER_TOKEN),
        (quark(qscheme="per_channel", is_dynamic=False), None),
        (quark(qscheme="per_tensor", dtype="fp8_e5m2"), None),
        ({"quant_algo": "FP8"}, PER_TENSOR),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, PER_TOKEN),
        ({"quant_algo": "FP8_BLOCK_SCALES"}, PER_GROUP),
        ({"quant_algo": "W4A8_NVFP4_FP8"}, PER_TENSOR),
        ({"quant_algo": "FP8_PB_WO"}, None),
        ({"quant_algo": "NVFP4"}, None),
        ({"quant_method": "awq"}, None),
    ],
)
def test_each_tools_spelling_is_read(settings, scheme):
    assert read_recipe({"quantization_config": settings}).main.activations == scheme


def test_the_scheme_is_in_a_cache_abi_only_through_the_routes():
    """So a card with no FP8 keeps the entries of a release that did not read it."""
    asked, unasked = (
        describe(DENSE | {"quantization_config": BLOCKS | {"activation_scheme": scheme}})
        for scheme in ("dynamic", None)
    )
    assert _lasting_digest(asked) == _lasting_digest(unasked)
    assert model_digest(asked) != model_digest(unasked)


def test_a_module_that_the_recipe_leaves_out_keeps_its_inputs_even_if_it_is_quantized_at_load():
    settings = compressed(strategy="token") | {"ignore": ["re:.*self_attn.*"]}
    config = DENSE | {"num_hidden_layers": 1, "quantization_config": settings}
    ctx = check_no_reference_serves(sizing_of(config, engine={"kernels": {"enable": ["online.qpn8"]}}))
    widths = {
        kernel.problem.in_features * kernel.problem.out_features
        for kernel in ctx.library.kernels
        if kernel.may_round_to_fp8
    }
    assert widths == {parts * DENSE["hidden_size"] * DENSE["intermediate_size"] for parts in (1, 2)}


@pytest.mark.parametrize(
    "config", [DENSE, published.QWEN3_8_27B, published.DEEPSEEK_V3], ids=["gqa", "delta", "mla"]
)
def test_an_h100_expands_no_fp8_matrix_and_rounds_in_the_kernels_before(config):
    ctx = check_no_reference_serves(
        sizing_of(config | {"num_hidden_layers": 4, "quantization_config": BLOCKS})
    )
    routes = {each.route for kernel in ctx.library.kernels for each in kernel.route_ranges()}
    assert routes >= {"linear.thin", "linear.warpgroup", "linear.fp8-cublas", "norm.fp8", "activation.fp8"}
    assert routes.isdisjoint({"linear.expanded", "experts.fp8"})


@pytest.mark.slow
@on_either_device
def test_only_a_large_step_rounds_and_the_kernels_before_do_it(device, tmp_path, monkeypatch, unscreened):
    from hostler_kernels.ops.activation import fp8

    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    folder = quantize(tiny_model("llama", tmp_path / "model", **sizes), "fp8", tmp_path / "twin")
    tokens = list(range(3, 23))
    kept = {"linear.fp8", "norm.fp8", "activation.fp8", "linear.thin"}

    def started(routes):
        """Without `linear.split-k`, nine rows are a large step."""
        kernels = {"disable": sorted(set(ROUTE_NAMES) - routes)}
        return worker_for(folder, on=device, dtype="float16", max_batch_tokens=32, kernels=kernels)

    def logits(worker, count):
        return prefilled_logits(worker, tokens[:count], monkeypatch).cpu()

    fused, unrounded = started(kept), started(kept - {"linear.fp8"})
    assert fused.cache_abi == unrounded.cache_abi | {"fp8_activations": "linear"}
    assert "fp8_activations" not in unrounded.cache_abi
    assert torch.equal(logits(fused, 4), logits(unrounded, 4))

    launches = []
    round_rows = fp8.round_rows
    monkeypatch.setattr(
        fp8, "round_rows", lambda *arguments: launches.append(len(arguments)) or round_rows(*arguments)
    )
    ours = logits(fused, 20)
    assert launches == [3, 4] * 2  # In each chunk: attention's result by itself, and then the activation.

    oracle = AutoModelForCausalLM.from_pretrained(tmp_path / "twin").requires_grad_(False)
    exact = oracle(torch.tensor([tokens])).logits[0]
    round_inputs(oracle, PER_GROUP)
    theirs = oracle(torch.tensor([tokens])).logits[0]
    assert 0.8 < (ours - exact).norm() / (theirs - exact).norm() < 1.25
