# SPDX-License-Identifier: Apache-2.0
"""What the real tools quantize loads here as the matrices that they decode themselves. It is not part of CI.

    make test-producers

HOSTLER_PRODUCERS_PYTHON names a Python that has the tools. HOSTLER_CHECK_LAYERS cuts each model to its first
layers; granite is always cut, to two by default.
"""

import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hostler_api.checkpoints.headers import Folder, read_model, read_tensors
from hostler_api.checkpoints.tensors import check_tensors
from hostler_engine.quantize.prose import PROSE
from hostler_engine.weights.checkpoint import Checkpoint
from tests.support import producers
from tests.support.driving import logits_at_chunk_ends, worker_for
from tests.support.models import GRANITE, SMOLLM2, first_layers, from_hub

pytestmark = pytest.mark.timeout(7200)

MODELS = {"smollm2": (SMOLLM2, 30), "granite": (GRANITE, 2)}
# Only llm-compressor takes granite's stacked experts apart.
CASES = [
    (model, recipe)
    for model in MODELS
    for recipe in producers.RECIPES
    if model == "smollm2" or not recipe.startswith(("auto", "modelopt"))
]


@pytest.fixture(scope="module")
def produced(request, tmp_path_factory):
    """Runs the selected recipes, in one process for each model."""
    root = tmp_path_factory.mktemp("produced")
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    for model, (repository, layers) in MODELS.items():
        if recipes := [each["recipe"] for each in chosen if each["model"] == model]:
            source = root / model / "source"
            first_layers(from_hub(repository), int(os.environ.get("HOSTLER_CHECK_LAYERS", layers)), source)
            python = os.environ.get("HOSTLER_PRODUCERS_PYTHON", sys.executable)
            command = [python, "-P", producers.__file__, source, root / model, *recipes]
            with (root / f"{model}.log").open("w") as log:
                subprocess.run(command, check=True, stdout=log, stderr=log)
    return root


def compare_matrices(folder, theirs):
    """Returns the share of weights that are equal, once ours are rounded to the 16 bits that theirs have."""
    checkpoint = Checkpoint(folder, read_model(Folder(folder), {}))
    unseen = set(theirs)
    equal = []
    for weight in filter(lambda each: each.is_quantizable, checkpoint.model.weights()):
        modules = [weight.stored.modules(expert)[0] for expert in range(weight.stored_count)]
        ours = checkpoint.format_of(weight).decode(
            checkpoint.read(weight, torch.device("cpu"), torch.float32)
        )
        expected = torch.stack([theirs[module] for module in modules]).view(ours.shape)
        precision = torch.finfo(expected.dtype)
        torch.testing.assert_close(
            ours, expected.float(), rtol=precision.eps, atol=precision.eps * precision.tiny
        )
        equal.append((ours.to(expected.dtype) == expected).float().mean())
        unseen -= set(modules)
    assert not unseen
    return float(torch.stack(equal).mean())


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


@pytest.mark.parametrize(("model", "recipe"), CASES)
def test_it_matches_the_tools_own_decoding(model, recipe, produced):
    folder, source = produced / model / recipe, produced / model / "source"
    if (error := folder.with_suffix(".error")).exists():
        pytest.fail(error.read_text(), pytrace=False)
    theirs = load_file(folder.with_suffix(".decoded"))
    check_tensors(read_model(Folder(folder), {}), read_tensors(Folder(folder)))
    equal = compare_matrices(folder, theirs)

    tokens = AutoTokenizer.from_pretrained(source).encode(PROSE[:600])[:48]
    expected = oracle(source, theirs)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    (ours,) = logits_at_chunk_ends(worker_for(folder), [tokens], [[32, 8, 4, 2, 1, 1]])
    worst = max(float(expected[at].exp() @ (expected[at] - own.log_softmax(-1))) for at, own in ours.items())
    print(f"\n{model} {recipe}: {len(theirs)} matrices, {equal:.2%} of weights equal, KL at most {worst:.1e}")
    assert worst < 2e-3  # The tools round each decoded weight to 16 bits, and a CPU keeps 32.
