# SPDX-License-Identifier: Apache-2.0
"""The sparse families at their published dimensions: they build, and weigh what their checkpoints do."""

import pytest
import torch

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts
from hostler_api.models import describe
from hostler_api.sizing import Sizing, host_table_bytes
from hostler_engine.models.families import build_model
from hostler_engine.runner.equipment import equip_workshop
from hostler_engine.weights.dummy import DummyWeights
from hostler_kernels.device import Device
from tests.support.exl3 import SLICED

GLM = {
    "model_type": "glm_moe_dsa", "vocab_size": 154880, "hidden_size": 6144, "num_hidden_layers": 78,
    "max_position_embeddings": 2**20, "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32,
    "index_head_dim": 128, "index_topk": 2048, "index_topk_freq": 4, "index_skip_topk_offset": 3,
    "intermediate_size": 12288, "n_routed_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048, "num_nextn_predict_layers": 1,
}  # fmt: skip
QWEN = {
    "model_type": "qwen4_exp", "vocab_size": 248320, "hidden_size": 2560, "num_hidden_layers": 48,
    "max_position_embeddings": 2**18, "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256,
    "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 48,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "output_gate_type": "sigmoid",
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
    "indexer_compress_ratio": 4, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640, "ple_layer_ids": [2], "split_ngram_parts": 128,
    "eos_token_id": 248044, "mtp_num_hidden_layers": 1,
}  # fmt: skip
DEEPSEEK = {
    "model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43,
    "max_position_embeddings": 2**20, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64,
    "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1, "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}  # fmt: skip
GLM_EXL3 = GLM | {"hybrid_tr3_tail": SLICED | {"experts_per_layer": 256, "moe_layers": [3, 78]}}


def sizing_of(config, **kv_cache):
    engine = {"speculation": {"method": "MTP"}}
    settings = EngineConfig(
        version=1, model={"source": "file:///m", "names": ["m"]}, engine=engine, kv_cache=kv_cache
    )
    return Sizing(settings, describe(config).speculating(settings.engine.speculation), on_gpu=True)


@pytest.mark.parametrize(
    ("config", "published", "within"),
    # Qwen's also holds a vision tower of under a gigabyte, and the EXL3 one has its draft layer all at K3.
    [
        (GLM, 1506659919872, 0),
        (GLM_EXL3, 315.9 * 2**30, 1e-3),
        (QWEN, 359999963128, 3e-3),
        (DEEPSEEK, 159609485896, 1e-5),
    ],
    ids=["glm", "glm-exl3", "qwen", "deepseek"],
)
def test_it_builds_and_claims_every_weight(config, published, within):
    sizing = sizing_of(config)
    model, device = sizing.model, Device(torch.device("meta"), "meta", 90, 132, 227 * 1024)
    shop = equip_workshop(sizing, DummyWeights(model), device)
    build_model(shop, model, range(model.layers))
    assert shop.parameters.bytes + host_table_bytes(model, 2) == pytest.approx(published, rel=within)
    assert ModelFacts.of(model, {}).weights_bytes(2) == pytest.approx(shop.parameters.bytes, rel=1e-5)


def test_the_published_hash_and_cache_sizes():
    (ngrams,) = describe(QWEN).ngrams
    assert ngrams.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (ngrams.head_rows[0], ngrams.head_rows[-1], ngrams.rows) == (20_000_003, 20_000_171, 320_001_536)
    assert sizing_of(GLM, dtype="nvfp4").block_bytes(2) == 64 * (79 * 368 + 22 * 132)
    assert sizing_of(QWEN).block_bytes(2) == 64 * 25_344 * 13 // 12
    assert sizing_of(DEEPSEEK).block_size == 128
    with pytest.raises(HostlerError, match="blockSize of 128 or more"):
        sizing_of(DEEPSEEK, block_size=64)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (GLM, {"n_group": 8}),
        (GLM, {"rope_interleave": False}),
        (QWEN, {"output_gate_type": "silu"}),
        (QWEN, {"indexer_budget": 2047}),
        (DEEPSEEK, {"compress_ratios": [0, 4]}),
        (DEEPSEEK, {"n_shared_experts": 2}),
    ],
)
def test_an_option_that_is_not_implemented_is_named(config, change):
    with pytest.raises(HostlerError, match=next(iter(change))):
        describe(config | change)
