# SPDX-License-Identifier: Apache-2.0
"""The sparse families at their published dimensions: they build, and weigh what their checkpoints do."""

import pytest
import torch

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts
from hostler_api.models.registry import describe
from hostler_api.sizing import Sizing, host_table_bytes
from hostler_engine.models.decoder import Decoder
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.worker.build import make_build_context
from hostler_kernels.runtime.device import Device
from tests.support.full_size import DEEPSEEK, GLM, GLM_EXL3, QWEN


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
def test_it_builds_and_registers_every_weight(config, published, within):
    sizing = sizing_of(config)
    model, device = sizing.model, Device(torch.device("meta"), "meta", 90, 132, 227 * 1024)
    ctx = make_build_context(sizing, DummyWeights(model), device)
    Decoder(ctx, model, range(model.num_layers))
    assert ctx.parameters.bytes + host_table_bytes(model, 2) == pytest.approx(published, rel=within)
    assert ModelFacts.of(model, {}).weights_bytes(2) == pytest.approx(ctx.parameters.bytes, rel=1e-5)


def test_gates_leave_their_products_a_multiple_of_eight_outputs():
    sizing = sizing_of(QWEN | {"num_hidden_layers": 4})
    ctx = make_build_context(
        sizing, DummyWeights(sizing.model), Device(torch.device("meta"), "meta", 90, 132)
    )
    Decoder(ctx, sizing.model, range(4))
    outputs = {
        kernel.problem.out_features for kernel in ctx.library.kernels if kernel.operator.name == "linear"
    }
    assert {520, 328} <= outputs and not any(size % 8 for size in outputs)


def test_the_published_hash_and_cache_sizes():
    (ngrams,) = (layer.ngram_embedding for layer in describe(QWEN).layers if layer.ngram_embedding)
    assert ngrams.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (ngrams.head_rows[0], ngrams.head_rows[-1], ngrams.num_rows) == (
        20_000_003,
        20_000_171,
        320_001_536,
    )
    assert sizing_of(GLM, dtype="nvfp4").block_bytes(2) == 64 * (79 * 368 + 22 * 132)
    assert sizing_of(QWEN).block_bytes(2) == 64 * 25_344 * 13 // 12
    assert sizing_of(DEEPSEEK).block_size == 128
    with pytest.raises(HostlerError, match="blockSize of 128 or more"):
        sizing_of(DEEPSEEK, block_size=64)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (GLM, {"n_group": 7}),
        (GLM, {"rope_interleave": False}),
        (QWEN, {"output_gate_type": "tanh"}),
        (QWEN, {"indexer_budget": 2047}),
        (DEEPSEEK, {"compress_ratios": [0, 4]}),
        (DEEPSEEK, {"n_shared_experts": 2}),
    ],
)
def test_an_option_that_is_not_implemented_is_named(config, change):
    with pytest.raises(HostlerError, match=next(iter(change))):
        describe(config | change)
