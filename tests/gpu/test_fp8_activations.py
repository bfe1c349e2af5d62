# SPDX-License-Identifier: Apache-2.0
"""A real model in FP8, through the kernels and the graphs. `make test-fp8` does so with llm-compressor's."""

import asyncio
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.cases import DENSE
from hostler_api.qualification_settings import QualificationSettings, default_consistency_bound
from hostler_engine.quantize.divergence import divergence
from hostler_kernels.formats.activation_scheme import PER_GROUP, PER_TOKEN
from hostler_kernels.runtime.device import find_gpu
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import Endpoint
from tests.support import fp8
from tests.support.driving import kernel_device, logits_at_chunk_ends, worker_for
from tests.support.engine_process import EngineProcess
from tests.support.models import smollm2
from tests.support.quantized import LAYOUTS, quantize
from tests.support.shapes import dummy_oracle, write_config

pytestmark = pytest.mark.gpu
TOKENS = 4096


def in_fp8(layout, folder):
    """Its twin beside it has the same values in float32."""
    shutil.copytree(smollm2(), folder / "model")
    encode, _ = LAYOUTS[layout]
    settings = {"quant_method": "fp8"} | ({"weight_block_size": [128, 128]} if layout == "fp8" else {})
    return quantize(
        folder / "model", (lambda weight, name: encode(weight.float(), name), settings), folder / "twin"
    )


@pytest.mark.parametrize(("layout", "scheme"), [("fp8", PER_GROUP), ("fp8-rows", PER_TOKEN)])
def test_it_stays_as_close_to_float32_as_its_recipe(layout, scheme, tmp_path, monkeypatch):
    def oracle(folder, dtype):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(find_gpu().torch_device)

    folder = in_fp8(layout, tmp_path)
    tokens = fp8.log_of(folder, TOKENS)
    exact = fp8.their_predictions(oracle(smollm2(), torch.float32), tokens)
    theirs = fp8.their_predictions(
        fp8.round_inputs(oracle(tmp_path / "twin", torch.bfloat16), scheme), tokens
    )
    worker = fp8.fp8_worker(folder, TOKENS, monkeypatch)
    if not fp8.fp8_routes(worker):
        pytest.skip("This card has no FP8 tensor cores.")
    assert {each.route for each in worker.report.routes} >= {"norm.fp8", "activation.fp8"}
    ours, bounds = (
        fp8.kl_by_range(exact, each) for each in (fp8.our_predictions(worker, tokens, monkeypatch), theirs)
    )
    changes = fp8.changes_between_row_counts(worker, tokens)
    print(f"mean KL at short and long range: the recipe {bounds}, ours {ours}; median changes: {changes}")
    assert all(own <= fp8.KL_NOISE * bound for own, bound in zip(ours, bounds, strict=True))
    assert max(changes.values()) <= default_consistency_bound("bfloat16")
    assert worker.report.graph_sizes and worker.watch.kernels == []


def test_it_passes_the_consistency_gate_where_a_hit_and_a_cold_run_round_differently(tmp_path):
    """With blocks of 256, the gate's cached prompt is a large step when it is cold."""
    model = in_fp8("fp8-rows", tmp_path).as_uri()
    cache = {"blockSize": 256, "blocks": 256}
    engine = {"maxModelLen": 4096, "speculation": None}
    with EngineProcess(tmp_path, model, device="GPU", engine=engine, kvCache=cache) as served:
        target = Endpoint(served.wait_ready().url)
        suite = Suite(QualificationSettings())
        results = [
            asyncio.run(qualify(target, suite, gates=["consistency"])).gate("consistency") for _ in range(5)
        ]
    print(*(result.detail for result in results), sep="\n")
    assert all(result.status == "passed" and len(result.items) == 5 for result in results)


def test_cublas_with_block_scales_serves_from_the_graphs(tmp_path):
    """SmolLM2 is too narrow for that route, so these are four random layers of Qwen3-8B."""
    if kernel_device().capability != 90:
        pytest.skip("Only on sm_90 has cuBLAS block scales.")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = write_config(DENSE | {"quantization_config": settings}, tmp_path)
    sizes = {"max_model_len": TOKENS, "max_batch_tokens": 256, "kv_cache": {"block_size": 64, "blocks": 256}}
    worker = worker_for(tmp_path, device="GPU", load_format="Dummy", dtype="bfloat16", **sizes)
    assert (fp8.fp8_routes(worker), worker.report.fallbacks) == ({"linear.fp8-cublas"}, {})
    tokens = random.Random(0).choices(range(config["vocab_size"]), k=20 * 200)
    (ours,) = logits_at_chunk_ends(worker, [tokens], [[200] * 20])
    assert worker.report.graph_sizes and worker.watch.kernels == []

    @torch.no_grad()
    def predictions(oracle):
        kept, inputs = (torch.tensor(each, device=worker.device) for each in (list(ours), [tokens]))
        return oracle(inputs, logits_to_keep=kept).logits[0].float().log_softmax(-1)

    exact = predictions(dummy_oracle(config, torch.float32, worker.device))
    theirs = predictions(fp8.round_inputs(dummy_oracle(config, torch.bfloat16, worker.device), PER_GROUP))
    own, bound = (
        divergence(exact, each)["meanKL"]
        for each in (torch.stack(list(ours.values())).log_softmax(-1), theirs)
    )
    print(f"mean KL: the recipe {bound:.3e}, ours {own:.3e}")
    assert own <= fp8.KL_NOISE * bound
