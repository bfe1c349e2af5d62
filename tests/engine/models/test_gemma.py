# SPDX-License-Identifier: Apache-2.0
"""Gemma 3 and 4 against `transformers`: tiny, with every mechanism, and at their published sizes."""

import json
import random
import re
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published import GEMMA3_27B, GEMMA4_26B_A4B, GEMMA4_31B, GEMMA4_E2B
from hostler_api.cache_groups import GroupLayout
from hostler_api.checkpoints.tensors import check_tensors
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, ModelFacts, StoredTensor, predict
from hostler_api.models.registry import describe
from hostler_engine.hardware import choose_dtype
from hostler_engine.layers import sandwich_norm
from tests.support.driving import worker_for
from tests.support.in_process import Engine
from tests.support.layouts import PP2, TP2, check_against_one_process, divisible_model, drafting, oracle_of
from tests.support.logits import check_against_transformers
from tests.support.meta_build import H100, check_no_reference_serves, sizing_of
from tests.support.models import tiny_model
from tests.support.quantized import LAYOUTS, check_logits

TOKENS = random.Random(1).choices(range(3, 500), k=100)
SLIDING, FULL = "sliding_attention", "full_attention"
# As the smallest models are: layers 3 and 4 read the caches of layers 2 and 1.
SHARED_KV_AND_PLE = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 512,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
}
VARIANTS = {
    "gemma3": ("gemma3_text", {"num_hidden_layers": 3, "attention_bias": True, "tie_word_embeddings": False}),
    "gemma4 dense": (
        "gemma4_text",
        {"num_hidden_layers": 3, "enable_moe_block": False, "attention_bias": True},
    ),
    "gemma4 with experts": ("gemma4_text", {"num_hidden_layers": 3}),
    "gemma4 with shared caches and PLE": ("gemma4_text", SHARED_KV_AND_PLE),
    "gemma4 with all": (
        "gemma4_text",
        SHARED_KV_AND_PLE | {"attention_k_eq_v": True, "enable_moe_block": True},
    ),
}
PUBLISHED = {"3-27B": GEMMA3_27B, "4-31B": GEMMA4_31B, "4-26B-A4B": GEMMA4_26B_A4B, "4-E2B": GEMMA4_E2B}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_random_chunks_and_batches_match_cold_and_cached(family, changes, tmp_path, exactly):
    """Short steps cut each prompt differently, and the windows' old blocks are freed."""
    oracle = AutoModelForCausalLM.from_pretrained(tiny_model(family, tmp_path, **changes))
    check_cold_and_cached(tmp_path, oracle, exactly)


def check_cold_and_cached(folder, oracle, exactly):
    worker = worker_for(folder, max_batch_tokens=23, **exactly)
    assert bool(worker.report.graph_sizes) == (exactly["device"] == "GPU") and not worker.report.fallbacks
    assert {group.window for group in worker.report.capacity.cache_groups} == {None, 24}
    engine = Engine(worker)
    prompts = [TOKENS[:81], TOKENS[30:68], TOKENS[90:]]
    for cached in ([0, 0, 0], [80, 32, 0]):
        answers = [engine.submit(prompt, 4, logprobs=512) for prompt in prompts]
        engine.finish()
        assert [answer.cached_tokens for answer in answers] == cached
        for prompt, answer in zip(prompts, answers, strict=True):
            with torch.no_grad():
                theirs = oracle(torch.tensor([prompt + answer.tokens[:-1]])).logits[0, -4:].log_softmax(-1)
            ours = torch.tensor([[value for _, value in sorted(position.top)] for position in answer.scored])
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_two_ranks_of_two_stages_with_every_mechanism(tmp_path):
    family, changes = VARIANTS["gemma4 with all"]
    model = divisible_model(family, tmp_path / "model", **changes)
    engine = drafting(family) | {"dtype": "float32"}
    check_against_one_process(model, tmp_path, PP2 | TP2, oracle_of(family, model), engine)


def test_gemma3_as_its_first_release_spells_it(tmp_path):
    config = read_config(tiny_model("gemma3_text", tmp_path))
    del config["rope_parameters"], config["layer_types"]
    older = {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    write_config(tmp_path, config | older | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
    check_against_transformers(tmp_path, TOKENS)


def test_gemma4_as_it_is_published(tmp_path):
    """Its config has no `per_layer_config`, and layers that share a cache have weights that nothing reads."""
    config = read_config(tiny_model("gemma4_text", tmp_path, **SHARED_KV_AND_PLE))
    del config["per_layer_config"]
    write_config(tmp_path, config | {"global_head_dim": 32, "num_global_key_value_heads": 1})
    tensors = load_file(tmp_path / "model.safetensors")
    for module in ("k_proj", "v_proj", "k_norm"):
        own = tensors[f"model.layers.2.self_attn.{module}.weight"]
        tensors[f"model.layers.3.self_attn.{module}.weight"] = torch.randn_like(own)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    check_against_transformers(tmp_path, TOKENS)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "towers"),
    [
        ("gemma3", {"vision_config": _TOWER | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4}),
        (
            "gemma4",
            {
                "vision_config": _TOWER
                | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
                "audio_config": _TOWER | {"output_proj_dims": 16},
            },
        ),
        (
            "gemma4_unified",
            {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}, "audio_config": {}},
        ),
    ],
)
def test_a_multimodal_checkpoint_serves_as_its_text_model(model_type, towers, tmp_path):
    text = read_config(tiny_model(f"{model_type[:6]}_text", tmp_path / "text"))
    del text["architectures"], text["model_type"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, text_config=text, **towers))
    assert type(model).__name__.endswith("ForConditionalGeneration")
    model.save_pretrained(tmp_path)
    check_against_transformers(tmp_path, TOKENS)


@pytest.mark.parametrize("config", PUBLISHED.values(), ids=PUBLISHED)
def test_at_full_size_it_has_the_tensors_of_transformers_and_no_reference_serves_on_an_h100(config):
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).state_dict()
    stored = {
        name: StoredTensor("BF16", 2 * each.numel(), tuple(each.shape)) for name, each in theirs.items()
    }
    sizing = sizing_of(config)
    model = sizing.model
    check_tensors(model, stored)
    assert ModelFacts.of(model, stored).weights_bytes(2) == check_no_reference_serves(sizing).parameters.bytes


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [r"re:.*\.mlp\."]},
        {"quant_method": "fp8"},
        {"quant_method": "awq", "group_size": 32},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ],
    ids=["block-fp8", "fp8", "int4", "nvfp4"],
)
@pytest.mark.parametrize("config", [GEMMA4_31B, GEMMA4_26B_A4B], ids=["31B", "26B-A4B"])
def test_no_reference_serves_two_ranks_of_a_quantized_gemma4(config, quantization):
    config = config | {"num_hidden_layers": 2, "quantization_config": quantization}
    check_no_reference_serves(sizing_of(config, parallelism={"tensor": 2}, kv_cache={"dtype": "fp8"}))


def test_block_fp8_serves_mlps_and_experts_that_end_inside_a_block(tmp_path):
    """Every matrix but the router is quantized, and each expert apart, as llm-compressor does it."""
    family, changes = VARIANTS["gemma4 with all"]
    sizes = {"intermediate_size": 192, "moe_intermediate_size": 192, "hidden_size_per_layer_input": 32}
    folder = tiny_model(family, tmp_path / "model", **changes | sizes)
    twin = shutil.copytree(folder, tmp_path / "twin")
    encode, settings = LAYOUTS["fp8"]
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in plain.items():
        module, _, leaf = name.rpartition(".")
        if tensor.ndim == 3:
            parts = leaf.split("_")[:-1]
            matrices = {
                f"{module}.{expert}.{part}_proj": matrix
                for expert, stack in enumerate(tensor)
                for part, matrix in zip(parts, stack.chunk(len(parts)), strict=True)
            }
        elif tensor.ndim == 2 and not re.search("embed|router", name):
            matrices = {module: tensor}
        else:
            matrices, stored[name] = {}, tensor
        for module, matrix in matrices.items():
            leaves, values = encode(matrix, module)
            matrix.copy_(values)
            stored |= {f"{module}.{leaf}": each for leaf, each in leaves.items()}
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors").unlink()  # `plain` maps it.
    save_file(stored, folder / "model.safetensors")
    write_config(folder, read_config(folder) | {"quantization_config": settings})
    check_logits(worker_for(folder), twin)


def test_a_tier_is_not_shared_with_an_engine_that_groups_the_layers_otherwise(tmp_path, monkeypatch):
    folder = tiny_model("gemma4_text", tmp_path, num_hidden_layers=3)
    abi = worker_for(folder).cache_abi
    monkeypatch.setattr(
        "hostler_api.sizing.divide_into_groups", lambda stages, _: [GroupLayout(None, stages)]
    )
    other = worker_for(folder).cache_abi
    assert [key for key in abi if abi[key] != other[key]] == ["layout"]


def test_the_published_counts():
    weights = list(describe(GEMMA3_27B).weights())
    assert (len(weights), sum(weight.size for weight in weights)) == (808, 27_009_346_304)
    # The published index counts a vision tower too.
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    tower |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
    with torch.device("meta"):
        config = AutoConfig.for_model("gemma4", text_config=GEMMA4_26B_A4B, vision_config=tower)
        theirs = AutoModelForCausalLM.from_config(config).state_dict()
    vision = sum(tensor.numel() for name, tensor in theirs.items() if "vision" in name)
    assert 2 * (vision + sum(weight.size for weight in describe(GEMMA4_26B_A4B).weights())) == 51_611_872_412


def test_layers_that_share_caches_stay_on_the_last_stage():
    stages = sizing_of(GEMMA4_E2B, parallelism={"pipeline": 3}).stages
    assert [stage.layers for stage in stages] == [range(7), range(7, 13), range(13, 35)]
    with pytest.raises(HostlerError, match=r"pipeline is 15, but the layers from 13 on share KV.*up to 14"):
        sizing_of(GEMMA4_E2B, parallelism={"pipeline": 15})


@pytest.mark.parametrize(("config", "on_a_v100"), [(GEMMA3_27B, torch.float32), (GEMMA4_31B, torch.float16)])
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_it_is_not_run_in_float16_because_a_quantizer_saved_it_so(key, config, on_a_v100):
    model = describe(config | {key: "float16"})
    assert choose_dtype("auto", model, H100) == torch.bfloat16
    assert choose_dtype("auto", model, replace(H100, capability=70)) == on_a_v100


def test_gemma3_is_refused_in_float16():
    sizing_of(GEMMA4_31B, engine={"dtype": "float16"})
    with pytest.raises(HostlerError, match=r"engine\.dtype is float16, which .* gemma3_text overflow"):
        sizing_of(GEMMA3_27B, engine={"dtype": "float16"})


def test_the_plan_counts_the_rope_tables():
    def runtime(length, **options):
        sizing = sizing_of(GEMMA4_31B, engine={"max_model_len": length})
        card = Hardware(2**37, is_gpu=True)
        return predict(sizing.config, ModelFacts.of(sizing.model, {}), card, **options).budget.runtime

    assert runtime(2**18) - runtime(2**17) == 0.75 * 2**30 / 2
    assert runtime(2**18, at_best=True) > 0.75 * 2**30


@pytest.mark.parametrize(
    ("config", "change", "cause"),
    [
        (GEMMA3_27B, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3_27B, {"hidden_activation": "relu"}, "hidden_activation"),
        (GEMMA3_27B, {"rope_scaling": {"type": "linear", "factor": 8}}, "'linear', but no rope_type"),
        (GEMMA3_27B, {"rope_scaling": [1]}, "must be an object"),
        (GEMMA4_31B, {"rope_parameters": {"rope_theta": 5}}, "rope_theta.*each layer type"),
        (GEMMA4_31B, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4_31B, {"num_global_key_value_heads": 5}, "layer 5 has 5 KV heads"),
        (GEMMA4_31B, {"per_layer_config": {"3": {"sliding_window": 8}}}, "per_layer_config.3.sliding_window"),
        (GEMMA4_31B, {"enable_moe_block": True}, "needs num_experts"),
        (GEMMA4_E2B, {"num_kv_shared_layers": 35}, "num_kv_shared_layers is 35"),
        (GEMMA4_E2B, {"num_kv_shared_layers": 32}, "is 32, but no layer .* of layer 4"),
        (GEMMA4_E2B, {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input is 1000"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(config, change, cause):
    with pytest.raises(HostlerError, match=cause):
        describe(config | change)


def test_the_embeddings_scale_is_rounded_to_bfloat16_as_it_was_in_training(tmp_path):
    """This is a sixteenth of the 27B's width, whose root of 18.33 rounds as far."""
    folder = tiny_model("gemma3_text", tmp_path, hidden_size=336)
    with mock.patch.object(sandwich_norm, "AddRMSNorm", wraps=sandwich_norm.AddRMSNorm) as first_norm:
        worker_for(folder, dtype="bfloat16")
    embedding = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).get_input_embeddings()
    embedding.weight.data.fill_(1)
    assert first_norm.call_args.kwargs["scale"] == embedding(torch.tensor(0))[0].item() == 18.375
