# SPDX-License-Identifier: Apache-2.0
"""In float32, every family's logits are those of `transformers`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hostler_engine.quantize.prose import PROSE
from tests.support.driving import INTERPRETED_H100, logits_at_chunk_ends, runner_for
from tests.support.models import TINY_FAMILIES, granite, smollm2, tiny_model

# Prefills, chunks after a prefix and decodes fall in the same steps, and cross pages and windows.
COUNTS = [[37, 1, 1, 20, 1], [5, 18, 1, 1, 1, 1], [1, 1, 46, 1]]


def check(folder, tokens, **options):
    sequences = [tokens[20 * row :][: sum(counts)] for row, counts in enumerate(COUNTS)]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = [oracle(torch.tensor([sequence])).logits[0] for sequence in sequences]
    del oracle
    runner = runner_for(folder, **options)
    alone = logits_at_chunk_ends(runner, sequences[:1], COUNTS[:1])
    mixed = logits_at_chunk_ends(runner, sequences, COUNTS)
    errors = [
        float((logits - theirs[position]).abs().max() / theirs[position].abs().max())
        for ours, theirs in zip(alone + mixed, expected[:1] + expected, strict=True)
        for position, logits in ours.items()
    ]
    print(f"largest relative error: {max(errors):.1e}")
    assert len(errors) == 20
    assert all(error < 1e-4 for error in errors), errors
    return runner


def random_tokens():
    return torch.randint(512, (100,), generator=torch.Generator().manual_seed(1)).tolist()


@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_tiny_model(family, tmp_path):
    check(tiny_model(family, tmp_path), random_tokens())


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3", {"original_max_position_embeddings": 64}),
    ],
    ids=["windows by layer", "a stored head beside a tied config", "YaRN's length at the top"],
)
def test_unusual_config(family, change, tmp_path):
    config = tiny_model(family, tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    check(tmp_path, random_tokens())


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [smollm2, granite])
def test_real_model(checkpoint):
    check(checkpoint(), AutoTokenizer.from_pretrained(checkpoint()).encode(PROSE[:600]))


@pytest.mark.slow
def test_tiny_model_through_the_triton_routes(tmp_path):
    folder = tiny_model("qwen3_moe", tmp_path)
    runner = check(folder, random_tokens(), on=INTERPRETED_H100, dtype="float32", max_batch_tokens=64)
    # A CPU has no cuBLAS.
    assert {route.operator for route in runner.report.routes if route.route == "reference"} <= {"linear"}
