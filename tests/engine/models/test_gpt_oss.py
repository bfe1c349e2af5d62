# SPDX-License-Identifier: Apache-2.0
"""gpt-oss in each form that it is stored in, and at its published size."""

import json
import math
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.published import GPT_OSS_20B
from hostler_api.checkpoints.tensors import check_tensors
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts, StoredTensor
from hostler_api.models.registry import describe
from hostler_api.parallelism import Parallelism
from hostler_api.sizing import Sizing
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.distributed.state import ParallelState
from hostler_engine.models.decoder import Decoder
from hostler_engine.weights.checkpoint import Checkpoint
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.weights.shards import Shards
from hostler_engine.worker.build import make_build_context
from hostler_kernels.runtime.device import CPU, Device
from tests.engine.models.test_gemma import check_cold_and_cached
from tests.engine.models.test_sparse_families import largest_error, random_batch
from tests.support.driving import INTERPRETED_H100, logits_at_chunk_ends, worker_for
from tests.support.models import tiny_model
from tests.support.quantized import LAYOUTS, SLOW_TO_INTERPRET, quantize


def rewrite(folder, tensors, **config):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def in_blocks(folder, twin):
    """Gives the experts random MXFP4 codes, and `twin` the values that `transformers` reads from those."""
    shutil.copytree(folder, twin)
    stored = load_file(folder / "model.safetensors")
    plain = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(twin, plain)
    rewrite(folder, stored, quantization_config=GPT_OSS_20B["quantization_config"])


def by_expert(folder, twin):
    """Gives each expert three linear modules, as the tools that quantize such modules do."""
    shutil.copytree(folder, twin)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        parent, _, leaf = name.rpartition(".")
        suffix = "bias" if leaf.endswith("bias") else "weight"
        for number, each in enumerate(tensors.pop(name)):
            rows = each if suffix == "bias" else each.T
            parts = {"down": rows} if "down" in leaf else {"gate": rows[::2], "up": rows[1::2]}
            tensors |= {f"{parent}.{number}.{part}_proj.{suffix}": parts[part].clone() for part in parts}
    rewrite(folder, tensors)


def as_saved(folder, twin):
    shutil.copytree(folder, twin)


each_form = pytest.mark.parametrize("form", [as_saved, in_blocks, by_expert])


def stored_as(form, folder):
    """Returns the checkpoint, and the same model in `transformers`."""
    form(tiny_model("gpt_oss", folder / "model"), folder / "twin")
    return folder / "model", AutoModelForCausalLM.from_pretrained(folder / "twin")


@each_form
def test_random_chunks_and_batches(form, tmp_path):
    folder, oracle = stored_as(form, tmp_path)
    worker = worker_for(folder)
    for seed, lengths in enumerate([[70], [9, 64, 50, 41]]):
        assert largest_error(worker, oracle, *random_batch(seed, lengths)) < 1e-4


def test_cold_and_cached(tmp_path, exactly):
    check_cold_and_cached(*stored_as(in_blocks, tmp_path), exactly)


@pytest.mark.slow
@pytest.mark.usefixtures("unscreened")
def test_packed_blocks_through_the_kernels(tmp_path):
    folder, oracle = stored_as(in_blocks, tmp_path)
    sizes = {"max_batch_tokens": 32, "max_sequences": 2, "max_model_len": 48}
    worker = worker_for(
        folder, on=INTERPRETED_H100, dtype="float32", kernels={"disable": SLOW_TO_INTERPRET}, **sizes
    )
    routes = {route.route for route in worker.report.routes if route.operator == "experts"}
    assert routes == {"experts.unsorted", "experts.grouped"}
    assert largest_error(worker, oracle, [random.Random(0).choices(range(512), k=20)], [[19, 1]]) < 1e-4


def test_block_fp8_is_padded_to_whole_blocks(tmp_path):
    """The hidden size of 96 ends inside a block, as the published 2,880 does."""
    folder, _ = stored_as(by_expert, tmp_path)
    quantize(folder, "fp8", tmp_path / "decoded", keep=("q_proj", "k_proj", "v_proj", "o_proj"))
    ours, theirs = (
        logits_at_chunk_ends(worker_for(each), [list(range(3, 14))], [[10, 1]])
        for each in (folder, tmp_path / "decoded")
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@each_form
@pytest.mark.parametrize("tp_size", [2, 4])
def test_the_ranks_hold_every_value_once_and_then_zeros(form, tp_size, tmp_path):
    """Of 160 outputs, the second rank gets 32, and any later one none."""
    folder, oracle = stored_as(form, tmp_path)
    checkpoint = Checkpoint(folder, describe(json.loads((folder / "config.json").read_text())))
    experts = oracle.model.layers[0].mlp.experts
    expected = {
        "0.gate": experts.gate_up_proj[..., ::2].mT,
        "0.up": experts.gate_up_proj[..., 1::2].mT,
        "0.up.bias": experts.gate_up_proj_bias[..., 1::2],
        "0.down": experts.down_proj.mT,
    }
    for weight in (weight for weight in checkpoint.model.weights() if weight.name in expected):
        ranks = (Shards(checkpoint, ProcessGroup(rank=rank, world_size=tp_size)) for rank in range(tp_size))
        shards = [
            packed for rank in ranks for packed in rank.read_all([weight], CPU.torch_device, torch.float32)
        ]
        whole = torch.cat([checkpoint.format_of(weight).decode(each) for each in shards], weight.split_axis)
        values = expected.pop(weight.name)
        assert whole.shape[weight.split_axis] == 128 * tp_size
        assert torch.equal(whole[tuple(map(slice, values.shape))], values)
        assert whole.count_nonzero() == values.count_nonzero()
    assert not expected


def published_tensors():
    """The names of `openai/gpt-oss-20b`'s index, with the shapes that add up to its total size."""
    layer = {
        "input_layernorm.weight": (2880,),
        "post_attention_layernorm.weight": (2880,),
        "self_attn.sinks": (64,),
        "mlp.experts.gate_up_proj_blocks": (32, 5760, 90, 16),
        "mlp.experts.gate_up_proj_scales": (32, 5760, 90),
        "mlp.experts.gate_up_proj_bias": (32, 5760),
        "mlp.experts.down_proj_blocks": (32, 2880, 90, 16),
        "mlp.experts.down_proj_scales": (32, 2880, 90),
        "mlp.experts.down_proj_bias": (32, 2880),
    }
    linears = {"q": (4096, 2880), "k": (512, 2880), "v": (512, 2880), "o": (2880, 4096)}
    modules = {f"self_attn.{name}_proj": shape for name, shape in linears.items()} | {
        "mlp.router": (32, 2880)
    }
    for module, shape in modules.items():
        layer |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    shapes = {f"model.layers.{number}.{name}": layer[name] for number in range(24) for name in layer}
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (201088, 2880))
    shapes["model.norm.weight"] = (2880,)
    return {
        name: StoredTensor("U8", math.prod(shape), shape)
        if name.endswith(("_blocks", "_scales"))
        else StoredTensor("BF16", 2 * math.prod(shape), shape)
        for name, shape in shapes.items()
    }


def test_the_published_tensors_are_admitted_under_every_tp():
    tensors = published_tensors()
    assert sum(tensor.size for tensor in tensors.values()) == 13_761_264_768
    model = describe(GPT_OSS_20B)
    check_tensors(model, tensors)
    for tp_size in (2, 4, 8):
        ModelFacts.of(model, tensors).check_layout(Parallelism(tensor=tp_size))
    del tensors["model.layers.3.mlp.experts.down_proj_scales"]
    with pytest.raises(HostlerError, match=r"lack the tensor model.layers.3.mlp.experts.down_proj"):
        check_tensors(model, tensors)


@pytest.mark.parametrize(
    ("tp_size", "change"),
    [(1, {}), (4, {}), (2, {"quantization_config": LAYOUTS["fp8"][1]})],
    ids=["one rank", "four ranks", "block-FP8"],
)
def test_at_full_size_no_reference_serves_an_h100(tp_size, change):
    model = describe(GPT_OSS_20B | change)
    config = EngineConfig(
        version=1, model={"source": "file:///m", "names": ["m"]}, parallelism={"tensor": tp_size}
    )
    sizing = Sizing(config, model, on_gpu=True)
    h100 = Device(torch.device("meta"), "meta", 90, 132, 227 * 1024)
    ctx = make_build_context(sizing, DummyWeights(model), h100, ParallelState(ProcessGroup(0, tp_size)))
    Decoder(ctx, sizing.shard, range(model.num_layers))
    planned = ModelFacts.of(model, {}).weights_bytes(2, tp_size)
    assert planned == pytest.approx(ctx.parameters.bytes, rel=1e-5)
    routes = {each.route for kernel in ctx.library.kernels for each in kernel.route_ranges()}
    assert "reference" not in routes
    assert {"experts.thin", "experts.warpgroup"} <= routes
