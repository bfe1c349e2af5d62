# SPDX-License-Identifier: Apache-2.0
"""Integers, each spelling of FP8, and mixtures of formats: from a folder's headers to its logits."""

import contextlib
import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.cases import DENSE, MOE
from hostler_api.checkpoints.headers import Folder, read_model, read_tensors
from hostler_api.checkpoints.tensors import check_tensors
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts
from hostler_api.models.registry import describe
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.distributed.state import ParallelState
from hostler_engine.models.decoder import Decoder
from hostler_engine.weights.checkpoint import Checkpoint
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.weights.shards import Shards
from hostler_engine.worker.build import make_build_context
from hostler_kernels.runtime.device import CPU, Device
from tests.support import exl3
from tests.support.driving import kernel_device, logits_at_chunk_ends, worker_for
from tests.support.integers import INTEGER_LAYOUTS, compressed, gptq
from tests.support.layouts import divisible_model
from tests.support.models import tiny_model
from tests.support.quantized import LAYOUTS, SLOW_TO_INTERPRET, TOKENS, check_logits, quantize

WEIGHTS = "model.safetensors"
UP = "model.layers.0.mlp.up_proj"
# Two ranks cut the MLP's 320 inputs inside a group of 64, 96 or 128, and the last such group is short.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 320, "vocab_size": 64}
SIZES |= {"moe_intermediate_size": 192, "num_experts": 3}


def renamed(layout, name, reshape=lambda scales: scales):
    """An FP8 layout, with its scales under another name or in another shape."""

    def encode(weight, module):
        tensors, values = LAYOUTS[layout][0](weight, module)
        codes, scales = tensors.values()
        return {"weight": codes, name: reshape(scales).contiguous()}, values

    return encode


def by_tensor(name, shape=()):
    def encode(weight, module):
        scale = weight.abs().max() / 400
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, name: scale.reshape(shape), "input_scale": scale + 1}, codes.float() * scale

    return encode


def mxfp8(name):
    def encode(weight, module):
        exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 448).log2().ceil()
        scales = 2 ** exponents.repeat_interleave(32, -1)
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, name: (exponents + 127).byte()}, codes.float() * scales

    return encode


def modelopt_mxfp4(weight, module):
    tensors, values = LAYOUTS["mxfp4"][0](weight, module)
    return {"weight": tensors.pop("weight_packed")} | tensors, values


def labelled(layout, **settings):
    return layout[0], layout[1] | settings


def groups_of(*groups):
    listed = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": listed}


def group(targets="Linear", **weights):
    return {"targets": [targets], "weights": {"type": "float", "num_bits": 8} | weights}


def mixed(weight, module):
    """Attention's matrices cannot be fused, and an expert's projections differ."""
    layouts = {"q": "fp8-rows", "k": "w8a8", "v": "w4a16", "o": "nvfp4", "down": "gptq-rows-8"}
    name = layouts.get(module.rpartition(".")[2].removesuffix("_proj"), "gptq-act-order")
    return (LAYOUTS | INTEGER_LAYOUTS)[name][0](weight, module)


BLOCKS = groups_of(group(strategy="block", block_structure=[128, 128]))
MIXED = groups_of(group("re:.*self_attn.*"), group("re:.*mlp.*", num_bits=4, group_size=16))
FORMATS = INTEGER_LAYOUTS | {
    "fp8-block": (renamed("fp8", "weight_scale"), BLOCKS),
    "fp8-block-modelopt": (
        renamed("fp8", "weight_scale", lambda scales: scales[:, None, :, None]),
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    ),
    "fp8-vector": (
        renamed("fp8-rows", "weight_scale", torch.flatten),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "fp8-modelopt": (by_tensor("weight_scale"), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "fp8-no-blocks": (by_tensor("weight_scale", (1,)), {"quant_method": "fp8"}),
    "fp8-no-blocks-inverse": (
        by_tensor("weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
    "mxfp8": (mxfp8("weight_scale"), groups_of(group(group_size=32))),
    "mxfp8-inverse": (mxfp8("weight_scale_inv"), {"quant_method": "mxfp8"}),
    "mxfp4-modelopt": (modelopt_mxfp4, {"quant_method": "modelopt", "quant_algo": "W4A8_MXFP4_FP8"}),
    # Qwen3.5-27B-GPTQ-Int4 is symmetric, and has the second version's zero points under the first's name.
    "gptq-mislabelled": labelled(
        gptq(4, 64, version="gptq_v2", symmetric=True), checkpoint_format="gptq", sym=True
    ),
    "mixed": (mixed, MIXED),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_model("qwen3_moe", tmp_path_factory.mktemp("plain"), **SIZES)


@pytest.fixture
def write(plain, tmp_path):
    def quantized(layout):
        layout = FORMATS[layout] if isinstance(layout, str) else layout
        return quantize(shutil.copytree(plain, tmp_path / "model"), layout, tmp_path / "twin")

    return quantized


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)
    return folder


def admitted(folder):
    """The check before a download."""
    model, tensors = read_model(Folder(folder), {}), read_tensors(Folder(folder))
    check_tensors(model, tensors)
    return ModelFacts.of(model, tensors)


def shards_of(folder, rank=0, ranks=1):
    shards = Shards(Checkpoint(folder, read_model(Folder(folder), {})), ProcessGroup(rank, ranks))
    weights = shards.weights()
    packed = list(shards.read_all(weights, CPU.torch_device, torch.float32))
    return [(weight, shards.format_of(weight), own) for weight, own in zip(weights, packed, strict=True)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_rank_holds_exactly_the_published_values(name, write, tmp_path):
    folder = write(name)
    facts = admitted(folder)
    for rank, ranks in [(0, 1)] if "block" in name else [(0, 1), (0, 2), (1, 2)]:
        pairs = zip(shards_of(folder, rank, ranks), shards_of(tmp_path / "twin", rank, ranks), strict=True)
        held = 0
        for (weight, format, packed), (_, _, (expected,)) in pairs:
            torch.testing.assert_close(format.decode(packed), expected, rtol=2e-7, atol=0, msg=weight.name)
            if weight.is_quantizable:
                assert [(each.shape, each.dtype) for each in packed] == format.tensors(expected.shape)
            held += format.bytes(expected.shape)
        if name != "mixed":  # Its config does not declare act-order, which no header shows.
            assert facts.weights_bytes(4, ranks) == held


@pytest.mark.parametrize(("symmetric", "zero_point"), [(True, 128), (False, 129)])
def test_equal_zero_points_count_unless_the_config_is_symmetric(symmetric, zero_point, write):
    layout = gptq(8, 32, version="gptq_v2", symmetric=True)
    shards = shards_of(write(labelled(layout, checkpoint_format="gptq", sym=symmetric)))
    ((format, packed),) = (shard for weight, *shard in shards if weight.name == "0.q")
    assert format.unpack_scales(packed[1])[1].unique().tolist() == [zero_point]


@pytest.mark.slow
def test_the_kernels_give_the_logits_of_transformers(write, tmp_path):
    off = {"disable": [*SLOW_TO_INTERPRET, "experts.unsorted"]}
    worker = worker_for(write("mixed"), on=kernel_device(), dtype="float32", max_batch_tokens=32, kernels=off)
    check_logits(worker, tmp_path / "twin")
    routes = {each.route for each in worker.report.routes if each.operator in ("linear", "experts")}
    assert routes == {"linear.cublas", "linear.split-k", "experts.grouped"}


def test_granites_experts_are_served_as_llm_compressor_takes_them_apart(tmp_path):
    folder = tiny_model("granitemoe", tmp_path / "model")
    whole = shards_of(shutil.copytree(folder, tmp_path / "whole"))

    def take_apart(tensors):
        for module in [
            name.removesuffix(".input_linear.weight") for name in tensors if "input_linear" in name
        ]:
            gates, ups = tensors.pop(f"{module}.input_linear.weight").chunk(2, 1)
            parts = {"gate": gates, "up": ups, "down": tensors.pop(f"{module}.output_linear.weight")}
            for part, stack in parts.items():
                tensors |= {
                    f"{module}.experts.{i}.{part}_proj.weight": each.clone() for i, each in enumerate(stack)
                }

    admitted(edit(folder, take_apart))
    assert all(
        torch.equal(*ours[2], *theirs[2]) for ours, theirs in zip(shards_of(folder), whole, strict=True)
    )


def test_figures_for_activations_and_the_cache_are_left_unread(write, tmp_path):
    spare = ("q_scale", "kv_scale", "k_scale", "k_zero_point", "v_zero_point", "q_proj.input_zero_point")
    tensors = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in spare}
    folder = edit(write("gptq"), lambda own: own.update(tensors, **{f"{UP}.bias": torch.zeros(320)}))
    admitted(folder)
    check_logits(worker_for(folder), tmp_path / "twin")


@pytest.mark.parametrize(
    ("layout", "leaf", "change", "words"),
    [
        ("awq", "qzeros", lambda _: None, "lack the tensor"),
        ("awq", "scales", lambda scales: scales * torch.inf, "not a number from -255 to 255"),
        ("awq", "scales", lambda scales: scales.repeat(8, 1), "has 8 scales for 128 inputs, in groups of 16"),
        ("awq", "qweight", lambda codes: codes[:, :7].clone(), "has the shape [128, 7]"),
        ("gptq", "qweight", lambda codes: codes[:12], "is quantized to 3 bits"),
        ("gptq", "bias", lambda _: torch.ones(320), "no place for"),
        ("gptq-act-order", "g_idx", lambda groups: groups + 1, "does not put the inputs into groups of 64"),
        ("gptq-act-order", "g_idx", lambda groups: groups[1:], "has the shape [127]"),
        ("w4a16", "weight_scale", lambda scales: scales.int(), "is stored as I32"),
        ("mxfp8", "weight_scale", lambda scales: torch.full_like(scales, 255), "not a number"),
    ],
)
def test_a_bad_tensor_is_named(layout, leaf, change, words, write):
    def damage(tensors):
        if (changed := change(tensors.pop(f"{UP}.{leaf}", None))) is not None:
            tensors[f"{UP}.{leaf}"] = changed

    with pytest.raises(HostlerError, match=f"{UP}.*{re.escape(words)}|{re.escape(words)}.*{UP}"):
        shards_of(edit(write(layout), damage))


def test_an_order_that_nothing_announces_is_refused(write):
    name = "model.layers.1.mlp.experts.2.up_proj.g_idx"
    folder = edit(write("gptq-v2-8"), lambda tensors: tensors.update({name: tensors[name].flip(0)}))
    with pytest.raises(HostlerError, match=f"{name} reorders the inputs"):
        shards_of(folder)


def built(source, tp_size=1, capability=90, dtype="auto"):
    engine = {"dtype": dtype, "max_model_len": 256}
    model = {"source": "file:///m", "names": ["m"]}
    config = EngineConfig(version=1, model=model, engine=engine, parallelism={"tensor": tp_size})
    sizing = Sizing(config, source.model, on_gpu=True)
    device = Device(torch.device("meta"), "meta", capability, 132, 227 * 1024)
    ctx = make_build_context(sizing, source, device, ParallelState(ProcessGroup(0, tp_size)))
    Decoder(ctx, sizing.shard, range(source.model.num_layers))
    return ctx


def test_only_matrices_of_one_order_are_fused(write):
    folder = write("gptq-act-order")
    parameters = built(Checkpoint(folder, read_model(Folder(folder), {}))).parameters
    assert (parameters.can_fuse("0.k", "0.v"), parameters.can_fuse("0.q", "0.k")) == (True, False)


@pytest.mark.parametrize(
    ("gate", "up", "words"),
    [
        ("awq", "mxfp8", "is in int4, but model.layers.1.mlp.experts.0.up_proj is in mxfp8"),
        ("awq", "w4a16", "has other groups or another act-order than model.layers.1.mlp.experts.0.up_proj"),
        ("fp8-block", "fp8-block", "has 192 outputs on a rank, which end inside a block of 128"),
    ],
)
def test_experts_that_cannot_be_fused_say_why(gate, up, words, write):
    def encode(weight, module):
        return FORMATS[gate if module.endswith("gate_proj") else up][0](weight, module)

    folder = write((encode, MIXED))
    with pytest.raises(HostlerError, match=re.escape(f"experts.0.gate_proj {words}")):
        built(Checkpoint(folder, read_model(Folder(folder), {})))


@pytest.mark.parametrize("layout", [LAYOUTS["nvfp4"], FORMATS["fp8-modelopt"]], ids=["nvfp4", "fp8"])
def test_tensors_decide_where_config_json_declares_nothing(layout, write, tmp_path):
    """Many of ModelOpt's checkpoints have their recipe only in hf_quant_config.json."""
    folder = write((layout[0], None))
    held = built(Checkpoint(folder, read_model(Folder(folder), {})), dtype="bfloat16").parameters.bytes
    assert admitted(folder).weights_bytes(2) == held
    check_logits(worker_for(folder), tmp_path / "twin")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "w4a16", "w8a8", "mxfp8"])
@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_an_h100_has_its_fastest_routes_at_published_sizes(config, name, dtype):
    model = describe(config | {"num_hidden_layers": 1, "quantization_config": FORMATS[name][1]})
    ctx = built(DummyWeights(model), tp_size=2, dtype=dtype)
    routes = {each.route for kernel in ctx.library.kernels for each in kernel.route_ranges()}
    assert "reference" not in routes
    assert routes >= {"linear.thin", "linear.warpgroup", "linear.expanded"}
    assert config is DENSE or routes >= {"experts.thin", "experts.warpgroup"}
    # The plan counts an order of the inputs for each matrix, where fused ones hold one together.
    fused = ("0.k", "0.v", "0.up") if name == "gptq-act-order" else ()
    orders = sum(4 * each.size // each.shape[-2] for each in model.weights() if each.name in fused)
    assert ModelFacts.of(model, {}).weights_bytes(2, 2) - orders == ctx.parameters.bytes


def test_a_v100_has_a_route_for_int4_experts():
    model = describe(MOE | {"num_hidden_layers": 1, "quantization_config": FORMATS["awq"][1]})
    kernels = built(DummyWeights(model), tp_size=4, capability=70).library.kernels
    (experts,) = (kernel for kernel in kernels if kernel.operator.name == "experts")
    assert [each.route for each in experts.route_ranges()] == ["experts.thin", "experts.qpn-grouped"]


def test_a_mixed_config_gives_each_module_its_format():
    model = describe(MOE | {"quantization_config": MIXED | {"ignore": ["model.layers.0.self_attn.o_proj"]}})
    formats = {weight.name: model.default_quantization(weight) for weight in model.weights()}
    chosen = [formats[name] and formats[name].format for name in ("0.q", "0.o", "1.o", "0.down", "0.router")]
    assert chosen == ["fp8-rows", None, "fp8-rows", "nvfp4", None]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up_proj": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size [64, 64]"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        (compressed(5, 128)[1], "num_bits 5"),
        (BLOCKS | {"transform_config": {"u": 1}}, "transform_config {'u': 1}"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation 'hadamard'"),
        (
            {"quant_method": "awq", "rotation_config": {"block_size": 32}},
            "rotation_config {'block_size': 32}",
        ),
        ({"quant_method": "fp8", "transform_config": {"u": 1}}, "transform_config {'u': 1}"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics 'inverse'"),
        (BLOCKS | {"config_groups": [1]}, "config_groups [1]"),
    ],
)
def test_a_refusal_prints_the_value(settings, words):
    with pytest.raises(HostlerError, match=re.escape(words)) as caught:
        describe(MOE | {"quantization_config": settings})
    assert caught.value.reason == Reason.UNSUPPORTED_MODEL


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "modelopt_fp8", "quant_algo": "FP8"}, "fp8-rows"),
        (
            {
                "quant_method": "modelopt_mixed",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"}},
            },
            "fp8",
        ),
    ],
)
def test_other_names_for_modelopt_and_its_formats_are_known(settings, format):
    assert describe(MOE | {"quantization_config": settings}).quantization.format == format


def spoiled(value):
    """Yields it with each of its parts in turn replaced by something else."""
    yield from (None, True, -1, 2.5, 10**30, "re:(", "\ud800", [], [{}], {"re:(": [1]})
    if isinstance(value, dict):
        yield from (value | {key: other} for key, part in value.items() for other in spoiled(part))


@pytest.mark.parametrize(
    "settings",
    [
        FORMATS["gptq-act-order"][1] | {"dynamic": {"+:.*up_proj": {"bits": 8}, "-:.*q_proj": {}}},
        {"quant_method": "auto-round", "bits": 4, "extra_config": {"lm_head": {"bits": 16}}},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"mlp": {"quant_algo": "FP8"}},
            "ignore": ["a*"],
        },
        FORMATS["w4a16"][1],
        BLOCKS,
    ],
)
def test_a_spoiled_config_is_planned_or_refused(settings):
    config = DENSE | {"num_hidden_layers": 1}
    ModelFacts.of(describe(config | {"quantization_config": settings}), {})
    for each in spoiled(settings):
        with contextlib.suppress(HostlerError):
            assert ModelFacts.of(describe(config | {"quantization_config": each}), {}).weights_bytes(2, 2) > 0


@pytest.mark.parametrize("check", [admitted, shards_of])
@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("model.embed_tokens", "--embed_bits"),
        ("model.layers.1.ple.ple_embedding.ngram_embedding.shard_0", "the n-gram table"),
    ],
)
def test_a_trellis_table_is_refused_by_name(table, words, check, write):
    folder = edit(write("awq"), lambda tensors: tensors.update({f"{table}.trellis": torch.zeros(4).short()}))
    with pytest.raises(HostlerError, match=f"{table}.trellis .*{words}") as caught:
        check(folder)
    assert caught.value.reason == Reason.UNSUPPORTED_MODEL


@pytest.mark.slow
def test_output_groups_that_exllamav3_stores_apart_are_served(tmp_path):
    folder = divisible_model("deepseek_v4", tmp_path / "model")
    num_groups = json.loads((folder / "config.json").read_text())["o_groups"]
    twin = shutil.copytree(folder, tmp_path / "twin")
    values = {}

    def slice_groups(tensors):
        for name in [name for name in tensors if name.endswith("wo_a.weight")]:
            drawn = [exl3.drawn(part.shape) for part in tensors.pop(name).chunk(num_groups)]
            values[name] = torch.cat([own for _, own in drawn])
            for number, (leaves, _) in enumerate(drawn):
                module = name.replace("weight", f"slice.{number}")
                tensors.update({f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()})

    admitted(edit(folder, slice_groups))
    edit(twin, lambda tensors: tensors.update(values))
    last = functools.partial(logits_at_chunk_ends, sequences=[TOKENS], counts=[[37]])
    assert values
    torch.testing.assert_close(last(worker_for(folder)), last(worker_for(twin)), rtol=0, atol=1e-4)


def test_stacked_fp8_experts_as_transformers_names_them_are_served(tmp_path):
    folder = divisible_model("qwen4_exp_text", tmp_path / "model")
    tensors = load_file(folder / WEIGHTS)
    module = "model.layers.0.mlp.experts"
    experts = sorted({int(name.split(".")[5]) for name in tensors if name.startswith(module)})
    values = {}

    def stack(tensors):
        def take(part):
            return torch.stack([tensors.pop(f"{module}.{expert}.{part}_proj.weight") for expert in experts])

        tensors[f"{module}.gate_up_proj"] = torch.cat([take("gate"), take("up")], 1)
        leaves, values["down"] = LAYOUTS["fp8"][0](take("down"), module)
        tensors[f"{module}.down_proj"], tensors[f"{module}.down_proj_scale_inv"] = leaves.values()

    admitted(edit(folder, stack))
    (down,) = (
        format.decode(packed) for weight, format, packed in shards_of(folder) if weight.name == "0.down"
    )
    assert torch.equal(down, values["down"])


@pytest.mark.parametrize("layout", ["w4a16", "w4a16-asymmetric", "mxfp4"])
def test_stacked_packed_experts_are_served(layout, tmp_path):
    """Gemma 4's and Qwen's are published as `gate_up_proj_packed`, `gate_up_proj_scale` and so on."""
    encode, settings = (LAYOUTS | INTEGER_LAYOUTS)[layout]
    folder = divisible_model("gemma4_text", tmp_path / "model", moe_intermediate_size=192)
    twin = shutil.copytree(folder, tmp_path / "twin")
    values = {}

    def pack(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
            leaves, values[name] = encode(tensors.pop(name), name)
            tensors.update({name + leaf.removeprefix("weight"): each for leaf, each in leaves.items()})

    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    admitted(edit(folder, pack))
    edit(twin, lambda tensors: tensors.update(values))
    assert values
    check_logits(worker_for(folder), twin)
    (twin / "config.json").write_text(json.dumps(config))  # Its ranks then pad their experts alike.
    for (_, format, packed), (_, _, (expected,)) in zip(
        shards_of(folder, 1, 2), shards_of(twin, 1, 2), strict=True
    ):
        assert torch.equal(format.decode(packed), expected)
