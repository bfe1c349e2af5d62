# SPDX-License-Identifier: Apache-2.0
"""Runs producers.py in the Python that HOSTLER_PRODUCERS_PYTHON names, and reads what the tools wrote."""

import os
import re
import statistics
import subprocess
import sys

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hostler_api.checkpoints.headers import Folder, read_model, read_tensors
from hostler_api.checkpoints.tensors import check_tensors
from hostler_engine.quantize.prose import PROSE
from hostler_engine.weights.checkpoint import Checkpoint
from tests.support import producers
from tests.support.models import GRANITE, SMOLLM2, first_layers, from_hub

MODELS = {"smollm2": SMOLLM2, "granite": GRANITE}
# AutoRound saves the gate and up of granite's experts under one name, and cannot load them again itself.
CASES = [
    (model, recipe)
    for model in MODELS
    for recipe in producers.RECIPES
    if model == "smollm2" or not recipe.startswith("autoround")
]


def cut_model(model, folder):
    """Writes the first HOSTLER_CHECK_LAYERS layers: by default all of SmolLM2's, and two of granite's."""
    layers = os.environ.get("HOSTLER_CHECK_LAYERS", 30 if model == "smollm2" else 2)
    return first_layers(from_hub(MODELS[model]), int(layers), folder)


def quantize(source, recipe, folder):
    """The tools see no GPU, so that they take the same paths on every machine."""
    python = os.environ.get("HOSTLER_PRODUCERS_PYTHON", sys.executable)
    tool = subprocess.run(
        [python, "-P", producers.__file__, source, recipe, folder],
        input=PROSE,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert tool.returncode == 0, tool.stderr[-4000:]
    return folder


def take_decoded(folder):
    """Returns the tool's matrices by module. It deletes their file, which is as large as the whole model."""
    path = folder.with_suffix(".decoded")
    matrices = load_file(path)
    path.unlink()
    return matrices


def compare_matrices(folder, theirs):
    """Returns the share of weights that are equal, once ours are rounded to the 16 bits that theirs have."""
    model = read_model(Folder(folder), {})
    check_tensors(model, read_tensors(Folder(folder)))
    checkpoint = Checkpoint(folder, model)
    unseen = set(theirs)
    equal = []
    for weight in filter(lambda each: each.is_quantizable, checkpoint.model.weights()):
        modules = [weight.stored.modules(expert)[0] for expert in range(weight.stored_count)]
        ours = checkpoint.format_of(weight).decode(
            checkpoint.read(weight, torch.device("cpu"), torch.float32)
        )
        expected = torch.stack([theirs[module] for module in modules]).view(ours.shape)
        equal.append(int((ours.to(expected.dtype) == expected).count_nonzero()) / ours.numel())
        if equal[-1] < 1:
            precision = torch.finfo(expected.dtype)
            torch.testing.assert_close(
                ours, expected.float(), rtol=precision.eps, atol=precision.eps * precision.tiny
            )
        unseen -= set(modules)
    assert not unseen
    return statistics.mean(equal)


def oracle(source, theirs):
    """The model in `transformers`, with the tool's matrices."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    for module, matrix in theirs.items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", module):
            stacked = model.get_submodule(expert[1])
            gate, up = stacked.gate_up_proj[int(expert[2])].chunk(2)
            {"gate": gate, "up": up, "down": stacked.down_proj[int(expert[2])]}[expert[3]].copy_(matrix)
        else:
            model.get_submodule(module).weight.copy_(matrix)
    return model
