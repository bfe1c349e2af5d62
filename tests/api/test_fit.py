# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from benchmarks.cases import DENSE, MOE
from hostler_api.engine_config import EngineConfig
from hostler_api.fit import Hardware, ModelFacts, StoredTensor, further_graph_bytes, predict
from hostler_api.models.registry import describe
from hostler_api.sizing import Sizing
from tests.support.chat_models import CONFIG
from tests.support.exl3 import SLICED
from tests.support.full_size import GLM

GIB = 2**30
H100 = Hardware(int(79.18 * GIB), is_gpu=True)


def config(**fields):
    return EngineConfig.model_validate(
        {"version": 1, "model": {"source": "file:///m", "names": ["m"]}} | fields
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", "auto"), ("qwen3_moe", "bfloat16"), ("granitemoe", "float16")]
)
def test_the_prediction_is_the_budget_that_the_engine_reports(tmp_path, family, dtype):
    from hostler_engine.worker.startup import start_worker
    from tests.support.models import tiny_model

    settings = config(device="CPU", engine={"dtype": dtype, "maxModelLen": 300, "maxSequences": 3})
    report = start_worker(settings, tiny_model(family, tmp_path)).report
    facts = ModelFacts.of(describe(json.loads((tmp_path / "config.json").read_text())), {})
    fit = predict(settings, facts, Hardware(report.budget.total, is_gpu=False))
    assert fit.capacity == report.capacity
    assert fit.budget.model_dump(exclude={"runtime"}) == report.budget.model_dump(exclude={"runtime"})
    assert (
        predict(settings, facts, Hardware(64 * GIB, False), at_best=True).budget.runtime
        < report.budget.runtime
    )


@pytest.mark.parametrize(("shape", "parameters", "workspace"), [(DENSE, 8.19e9, 2.21), (MOE, 30.53e9, 2.24)])
def test_the_benchmarks_shapes_against_their_published_sizes_and_an_h100(shape, parameters, workspace):
    facts = ModelFacts.of(describe(shape), {})
    settings = config(engine={"maxSequences": 64, "speculation": {"method": "None"}})
    budget = predict(settings, facts, H100).budget
    # The workspace was measured with graphs of up to 1,024 tokens.
    further = further_graph_bytes(Sizing(settings, facts.model, on_gpu=True), itemsize=2)
    assert budget.weights == pytest.approx(2 * parameters, rel=1e-3)
    assert budget.row_state / GIB == pytest.approx(0.12, abs=0.005)
    assert (budget.workspace - further) / GIB == pytest.approx(workspace, rel=0.1)
    assert predict(config(), facts, H100, at_best=True).budget.workspace / GIB < workspace


def test_one_byte_decides():
    settings, facts = (
        config(kvCache={"blocks": 100, "dram": {"size": "1Gi"}}),
        ModelFacts.of(describe(CONFIG), {}),
    )
    needed = predict(settings, facts, Hardware(GIB, is_gpu=False)).needed + GIB
    assert predict(settings, facts, Hardware(needed, is_gpu=False)).capacity.blocks == 100
    short = predict(settings, facts, Hardware(needed - 1, is_gpu=False))
    assert (short.capacity, short.room_in_blocks) == (None, 99)


def test_packed_weights_count_as_stored_and_floats_as_loaded():
    experts = {
        "model_type": "qwen3_moe",
        "num_key_value_heads": 1,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 32,
    }
    model = describe(CONFIG | experts | {"num_key_value_heads": 2, "head_dim": 32})
    tensors = {
        "model.embed_tokens.weight": StoredTensor("F32", 512 * 64 * 4),
        "visual.patch.weight": StoredTensor("U8", GIB),
        "model.layers.0.self_attn.q_proj.trellis": StoredTensor("I16", 1500),
        "model.layers.0.self_attn.q_proj.signs": StoredTensor("F16", 128),
    }
    for expert in range(2):
        tensors[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"] = StoredTensor("U8", 1024)
        tensors[f"model.layers.0.mlp.experts.{expert}.up_proj.weight_scale"] = StoredTensor("F8_E4M3", 128)
    facts = ModelFacts.of(model, tensors)
    up = 2 * (1024 + 128 + 32 * 4)  # A device repeats NVFP4's factor for each row.
    assert facts.packed == {"0.q": 1628, "0.up": up}
    saved = 2 * (64 * 64 + 2 * 32 * 64) - 1628 - up
    assert facts.weights_bytes(2) == ModelFacts.of(model, {}).weights_bytes(2) - saved


def test_a_sliced_expert_of_glm_takes_its_published_bytes():
    sizes = {"hidden_size": 6144, "moe_intermediate_size": 2048, "num_experts": 256}
    sliced = SLICED | {"bits": 3, "experts_per_layer": 256, "moe_layers": [3, 3]}
    packed = ModelFacts.of(describe(MOE | sizes | {"hybrid_tr3_tail": sliced}), {}).packed
    assert packed.keys() == {"3.gate", "3.up", "3.down"}
    assert sum(packed.values()) == 256 * (14_315_568 - 12 * 4)  # the markers stay on disk


def test_online_quantization_the_arena_and_a_quantized_cache_count():
    facts = ModelFacts.of(describe(MOE), {})

    def fit(rows, **fields):
        kernels = {"enable": ["online.exl3"], "onlineBits": 4, "prefillArenaRows": rows}
        return predict(config(engine={"kernels": kernels}, **fields), facts, H100)

    assert fit(1024).budget.weights / predict(config(), facts, H100).budget.weights == pytest.approx(
        0.268, abs=0.002
    )
    assert fit(2048).budget.workspace - fit(1024).budget.workspace == 1024 * 8 * (10 * 768 + 4 * 2048)
    entries = 48 * 2 * 4 * 64
    assert [fit(16, kvCache={"dtype": each}).block_bytes // entries for each in ("auto", "fp8", "nvfp4")] == [
        256,
        132,
        76,
    ]


def test_the_workspace_counts_a_single_dense_layer():
    def workspace(dense_layers):
        changes = {"first_k_dense_replace": dense_layers, "mlp_layer_types": None, "intermediate_size": 2**17}
        facts = ModelFacts.of(describe(GLM | changes), {})
        return predict(config(), facts, Hardware(2**41, is_gpu=True)).budget.workspace

    assert workspace(0) < workspace(1) == workspace(2)
