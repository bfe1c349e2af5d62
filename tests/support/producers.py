# SPDX-License-Identifier: Apache-2.0
"""Has other projects' tools quantize a model, and decode their own result.

    python tests/support/producers.py MODEL RECIPE OUT < TEXT

It fills OUT with a checkpoint, calibrated on TEXT, and OUT.decoded with each quantized module's matrix.
It runs in the tools' own environment, and imports nothing of ours.
"""

import importlib.util
import json
import multiprocessing
import shutil
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load, load_file, save, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_IGNORED = ["lm_head", "re:.*router.*"]
_STACKED_EXPERTS = ("input_linear.weight", "output_linear.weight")
_DAMPING = 0.1  # With AutoGPTQ's default of 0.01, the solver overfits so short a text.
_jobs = {}  # Forked processes inherit them.


def _load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


def _calibration_tokens(source):
    return AutoTokenizer.from_pretrained(source)(sys.stdin.read(), return_tensors="pt").input_ids


def _whole_group_size(source):
    """The usual 128 where it divides a row. SmolLM2 is 576 wide."""
    return 64 if AutoConfig.from_pretrained(source).hidden_size % 128 else 128


def _linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def _tensors(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def llm_compressor(source, out, *, schemes, modifier="QuantizationModifier", **changes):
    """`schemes` gives a preset for each target, and `changes` go to the presets' weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    groups = {}
    for target, preset in schemes.items():
        scheme = preset_name_to_scheme(preset, [target])
        weights = scheme.weights.model_dump() | changes
        if weights["strategy"] == "group":
            weights["group_size"] = min(weights["group_size"], _whole_group_size(source))
        scheme.weights = type(scheme.weights)(**weights)
        groups[f"group_{len(groups)}"] = scheme
    recipe = getattr(quantization, modifier)(config_groups=groups, ignore=_IGNORED)
    (tokens,) = _calibration_tokens(source)
    data = torch.utils.data.DataLoader([{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}])
    is_calibrated = modifier != "QuantizationModifier" or {"FP8", "NVFP4"} & set(schemes.values())
    calibration = {"dataset": data, "num_calibration_samples": 1} if is_calibrated else {}
    model = oneshot(
        model=_load(source), tokenizer=AutoTokenizer.from_pretrained(source), recipe=recipe, **calibration
    )
    used = {
        name: each.quantization_scheme
        for name, each in model.named_modules()
        if hasattr(each, "weight_scale")
    }
    model.save_pretrained(out, save_compressed=True)
    stored = defaultdict(dict)
    for name, tensor in _tensors(out).items():
        module, _, leaf = name.rpartition(".")
        stored[module][leaf] = tensor
    return {
        module: BaseCompressor.get_value_from_registry(scheme.format).decompress(stored[module], scheme)[
            "weight"
        ]
        for module, scheme in used.items()
    }


def _run_job(name):
    layer, matrix = _jobs[name]()
    return save({leaf: each.contiguous() for leaf, each in (layer.state_dict() | {"matrix": matrix}).items()})


def _replace_linears(source, out, settings, pack):
    """`pack` takes a linear layer and its calibration inputs, and returns the tool's layer and its matrix.

    These tools know no stacked experts, and loop over columns in Python. So llm-compressor takes the experts
    apart, and several processes share the layers.
    """
    from llmcompressor.modeling.moe.linearize import linearize_moe

    def add_job(name, linear, inputs):
        _jobs[name] = partial(pack, linear, *inputs)

    model = linearize_moe(_load(source))
    for name, linear in _linears(model).items():
        linear.register_forward_pre_hook(partial(add_job, name))
    model.model(_calibration_tokens(source))
    stored = {
        name: each.half()
        for name, each in _tensors(source).items()
        if name.removesuffix(".weight") not in _jobs and not name.endswith(_STACKED_EXPERTS)
    }
    decoded = {}
    with multiprocessing.get_context("fork").Pool(
        torch.get_num_threads(), torch.set_num_threads, [1]
    ) as pool:
        for name, tensors in zip(_jobs, map(load, pool.imap(_run_job, _jobs)), strict=True):
            decoded[name] = tensors.pop("matrix")
            stored |= {f"{name}.{leaf}": each for leaf, each in tensors.items()}
    out.mkdir()
    save_file(stored, out / "model.safetensors")
    model.generation_config.save_pretrained(out)
    config = json.loads((source / "config.json").read_text())
    (out / "config.json").write_text(
        json.dumps(config | {"dtype": "float16", "quantization_config": settings})
    )
    return decoded


def _without_its_models(package):
    """An archived package imports model classes that `transformers` has dropped. Its quantizer needs none."""
    sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))


def _matrix_of(layer, inputs):
    """The layer decodes its matrix in float16, and multiplies in float32, in which a CPU is far quicker."""
    matmul = torch.matmul
    with mock.patch("torch.matmul", lambda one, other: matmul(one.float(), other.float()).half()):
        return layer(torch.eye(inputs).half()).T


def auto_gptq(source, out, *, bits, act_order):
    _without_its_models("auto_gptq")
    _without_its_models("auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    def pack(linear, inputs):
        solver = GPTQ(linear.float())
        solver.quantizer.configure(bits, perchannel=True, sym=True, mse=False)
        # The solver would erase an expert that the text never reaches.
        solver.add_batch(inputs if len(inputs) else torch.eye(linear.in_features), None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(percdamp=_DAMPING, group_size=128, actorder=act_order)
        layer = QuantLinear(bits, 128, linear.in_features, linear.out_features, bias=True)
        layer.pack(linear, *found)
        layer.scales = layer.scales.half()
        return layer, _matrix_of(layer, linear.in_features)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": act_order, "sym": True}
    return _replace_linears(source, out, settings, pack)


def auto_awq(source, out):
    """It rounds and packs. Its search for scales changes the weights that it rounds, and not their layout."""
    _without_its_models("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    size = _whole_group_size(source)

    def pack(linear, _):
        settings = mock.Mock(group_size=size, zero_point=True, w_bit=4)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            settings, linear.weight.half()
        )
        layer = WQLinear_GEMM.from_linear(
            linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        return layer, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    return _replace_linears(source, out, settings, pack)


def auto_round(source, out, *, format, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(
        str(source), iters=0, disable_opt_rtn=True, enable_torch_compile=False, device_map="cpu", **settings
    )
    _, folders = rounder.quantize_and_save(f"{out}.tool", format=format)
    shutil.move(folders if isinstance(folders, str) else folders[0], out)
    from transformers import AutoRoundConfig

    model = AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float16, quantization_config=AutoRoundConfig(backend="torch")
    )
    return {name: _matrix_of(each, each.infeatures) for name, each in _linears(model).items()}


def model_optimizer(source, out, *, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint, quant_utils

    tokens = _calibration_tokens(source)
    model = mtq.quantize(_load(source), getattr(mtq, preset), lambda own: own(tokens))
    format = quant_utils.get_quantization_format(next(iter(_linears(model).values())))
    export_hf_checkpoint(model, export_dir=out)
    stored = _tensors(out)
    return {
        name.removesuffix(".weight"): quant_utils.from_quantized_weight(
            weight, stored[f"{name}_scale"], format, model.dtype
        )
        for name, weight in stored.items()
        if f"{name}_scale" in stored
    }


def _preset(name, **changes):
    return partial(llm_compressor, schemes={"Linear": name}, **changes)


# The commonest of each kind come first.
RECIPES = {
    "w4a16": _preset("W4A16"),
    "fp8-dynamic": _preset("FP8_DYNAMIC"),
    "autoawq": auto_awq,
    "autogptq-act-order": partial(auto_gptq, bits=4, act_order=True),
    "w8a16": _preset("W8A16", group_size=128, strategy="group"),
    "fp8-block": _preset("FP8_BLOCK"),
    "mxfp8": _preset("MXFP8A16"),
    "fp8-and-nvfp4": partial(
        llm_compressor,
        schemes={"re:.*self_attn.*_proj": "FP8_DYNAMIC", "re:.*(gate|up|down)_proj": "NVFP4A16"},
    ),
    "mxfp4": _preset("MXFP4A16"),
    "w4a16-asymmetric": _preset("W4A16_ASYM", group_size=32),
    "fp8": _preset("FP8"),
    "w8a8": _preset("W8A8"),
    "nvfp4": _preset("NVFP4A16"),
    "autogptq-8": partial(auto_gptq, bits=8, act_order=False),
    "w4a16-gptq": _preset("W4A16", modifier="GPTQModifier"),
    "autoround": partial(auto_round, format="auto_round", group_size=64),
    "autoround-asymmetric": partial(auto_round, format="auto_round", group_size=32, sym=False),
    "modelopt-fp8": partial(model_optimizer, preset="FP8_DEFAULT_CFG"),
    "modelopt-int8": partial(model_optimizer, preset="INT8_WEIGHT_ONLY_CFG"),
}


@torch.no_grad()
def main(source, recipe, out):
    decoded = RECIPES[recipe](Path(source), Path(out))
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    save_file({name: each.contiguous() for name, each in decoded.items()}, f"{out}.decoded")


if __name__ == "__main__":
    main(*sys.argv[1:])
