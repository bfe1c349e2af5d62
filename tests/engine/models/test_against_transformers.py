# SPDX-License-Identifier: Apache-2.0
"""In float32, every family's logits are those of `transformers`."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from hostler_engine.quantize.prose import PROSE
from tests.support.driving import INTERPRETED_H100
from tests.support.logits import check_against_transformers
from tests.support.models import TINY_FAMILIES, first_layers, granite, smollm2, tiny_model


def random_tokens():
    return torch.randint(512, (100,), generator=torch.Generator().manual_seed(1)).tolist()


@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_tiny_model(family, tmp_path):
    check_against_transformers(tiny_model(family, tmp_path), random_tokens())


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3", {"original_max_position_embeddings": 64}),
        ("smollm3", {"no_rope_layers": [0, 1], "layer_types": ["full_attention"] * 2}),
        ("smollm3", {"no_rope_layers": None, "layer_types": None}),
    ],
    ids=[
        "windows by layer",
        "a stored head beside a tied config",
        "YaRN's length at the top",
        "NoPE first and no window",
        "NoPE and windows by interval",
    ],
)
def test_unusual_config(family, change, tmp_path):
    config = tiny_model(family, tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    check_against_transformers(tmp_path, random_tokens())


def check_on_prose(folder):
    check_against_transformers(folder, AutoTokenizer.from_pretrained(folder).encode(PROSE[:600]))


@pytest.mark.slow
def test_real_model():
    check_on_prose(smollm2())


@pytest.mark.slow
def test_the_first_layers_of_a_real_moe(tmp_path):
    """Its layers are all alike. `make test-published` takes the whole model."""
    check_on_prose(first_layers(granite(), 3, tmp_path / "model"))


@pytest.mark.slow
def test_tiny_model_through_the_triton_routes(tmp_path):
    folder = tiny_model("qwen3_moe", tmp_path)
    worker = check_against_transformers(
        folder, random_tokens(), on=INTERPRETED_H100, dtype="float32", max_batch_tokens=64
    )
    # A CPU has no cuBLAS.
    assert {route.operator for route in worker.report.routes if route.route == "reference"} <= {"linear"}
