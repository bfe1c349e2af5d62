# SPDX-License-Identifier: Apache-2.0
import pytest

from benchmarks import published
from benchmarks.cases import DENSE, MOE
from hostler_api.engine_settings import Speculation
from hostler_api.errors import HostlerError
from hostler_api.models.config import text_config
from hostler_api.models.registry import describe
from hostler_api.models.stages import split_into_stages
from hostler_api.reasons import Reason
from tests.support.exl3 import SLICED
from tests.support.full_size import DEEPSEEK, GLM, QWEN


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_the_parameter_count_is_that_of_transformers(config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        oracle = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    assert sum(weight.size for weight in describe(config).weights()) == oracle.num_parameters()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported. runtime: VLLM can carry it"),
        ({"model_type": ["llama"]}, "is not supported"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"quantization_config": "fp8"}, "a malformed config"),
        ({"quantization_config": {"quant_method": "exl3", "bits": 4, "codebook": "e8"}}, "the codebook 'e8'"),
        ({"quantization_config": {"quant_method": "exl3", "bits": "4"}}, "exl3 at '4' bits"),
        ({"hybrid_tr3_tail": SLICED | {"codebook": "e8"}}, "hybrid_tr3_tail.codebook"),
        ({"hybrid_tr3_tail": SLICED | {"k_values": []}}, "mixed bits need k_values"),
        (
            {"hybrid_tr3_tail": SLICED | {"bits_per_expert": "../tiers.json:k"}},
            "hybrid_tr3_tail.bits_per_expert",
        ),
        ({"hidden_act": "gelu"}, "hidden_act: Input should be 'silu' or 'swish'; it is 'gelu'"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights is 'tuned.safetensors'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_parameters.type"),
        ({"rope_scaling": {"type": "yarn", "factor": None}}, "yarn scaling needs a factor"),
        ({"head_dim": None, "hidden_size": 96}, "must be even"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers must name every layer"),
        ({"num_experts_per_tok": 200}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_run_is_named(change, words):
    with pytest.raises(HostlerError) as caught:
        describe(MOE | change)
    assert caught.value.reason == Reason.UNSUPPORTED_MODEL
    assert words in caught.value.message


@pytest.mark.parametrize(
    ("config", "change", "words"),
    [
        (MOE, {"num_key_value_heads": 5}, "(num_key_value_heads must divide num_attention_heads; "),
        (MOE, {"num_key_value_heads": 5}, "; num_key_value_heads is 5; num_attention_heads is 32)"),
        (MOE, {"num_experts_per_tok": 200}, "num_experts_per_tok is 200"),
        (MOE, {"rope_scaling": "yarn"}, "are 'yarn'"),
        (published.GPT_OSS_20B, {"layer_types": ["full_attention"] * 7}, "...], of length 7"),
        (published.GEMMA4_26B_A4B, {"top_k_experts": 129}, "128, 704 and 129"),
        (published.GEMMA3_27B, {"rope_scaling": [1]}, "are [1]"),
        (published.DEEPSEEK_V3, {"mlp_layer_types": ["dense"]}, "mlp_layer_types is ['dense']"),
        (DEEPSEEK, {"o_groups": 7}, "o_groups is 7"),
        (QWEN, {"split_ngram_parts": 4093}, "split_ngram_parts is 4093"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rule_over_several_keys_prints_their_values(config, change, words):
    with pytest.raises(HostlerError) as caught:
        describe(text_config(config) | {"text_config": None} | change)
    assert words in caught.value.message


def test_yarn_extends_the_positions():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert describe(DENSE | {"rope_scaling": scaling}).max_positions == 131072


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3"])
def test_absent_keys_mean_what_they_mean_to_transformers(family):
    from transformers import AutoConfig

    absent = {"head_dim", "num_key_value_heads", "rms_norm_eps", "rope_theta", "tie_word_embeddings"}
    config = {key: MOE[key] for key in MOE.keys() - absent} | {
        "model_type": family,
        "use_sliding_window": True,
    }
    assert describe(config) == describe(AutoConfig.for_model(**config).to_dict())


@pytest.mark.parametrize(
    ("config", "digest"),
    [
        (DENSE, "73c051a5e0735ab0"),
        (GLM, "e50704a5a6dc0c6f"),
        (QWEN, "e50704a5a6dc0c6f"),
        (DEEPSEEK, "5dccbe726e4a75cf"),
    ],
    ids=["dense", "glm", "qwen", "deepseek"],
)
def test_the_positions_digest_is_the_one_in_stored_evidence(config, digest):
    assert describe(config).positions_digest == digest


def test_the_positions_digest_tells_which_layers_have_no_rope():
    config = DENSE | {"model_type": "smollm3", "num_hidden_layers": 3}
    marks = ([1, 1, 1], [1, 0, 1], [1, 1, 0])
    assert len({describe(config | {"no_rope_layers": each}).positions_digest for each in marks}) == 3


def test_a_page_region_states_its_layers_window():
    windows = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1}
    regions = describe(DENSE | windows | {"num_hidden_layers": 2}).page_regions(16, "fp8")
    assert [(region.name, region.window) for region in regions] == [("0.kv", None), ("1.kv", 512)]


@pytest.mark.parametrize("config", [GLM, QWEN, DEEPSEEK], ids=["glm", "qwen", "deepseek"])
def test_each_weight_is_on_one_stage_but_the_embedding_that_drafts_need(config):
    model = describe(config).speculating(Speculation(method="MTP"))
    held = [weight.name for stage in split_into_stages(model, 3) for weight in stage.weights()]
    assert sorted(held) == sorted(["embedding", *(weight.name for weight in model.weights())])
