# SPDX-License-Identifier: Apache-2.0
"""Which stages a model gets, and that its layers hand them the right tensors."""

from collections import Counter

import pytest
import torch

from benchmarks import published
from benchmarks.cases import CASES
from hostler_kernels.ops.attention.gqa.op import WRITE_AND_DECODE
from hostler_kernels.ops.stages import op
from hostler_kernels.runtime.kernel import Kernel
from tests.support.driving import logits_at_chunk_ends, worker_for
from tests.support.logits import check_against_transformers
from tests.support.meta_build import POSED, check_no_reference_serves, sizing_of
from tests.support.models import TINY_FAMILIES, tiny_model
from tests.support.sparse_models import randomized
from tests.support.stages import use_stages

ENDS = {"stage.embed", "stage.logits", "stage.logits-cublas"}
OF_MOE = ENDS | {"stage.norm", "stage.norm-rotary", "stage.top-k"}


def stages_of(case, card="sm_90", tensor=1, disable=()):
    """The most rows that each stage's route serves, in two layers of a benchmark's model."""
    engine = {"max_model_len": 4096, "dtype": "float16", "kernels": {"disable": list(disable)}}
    config = CASES[case].config | {"num_hidden_layers": 2}
    sizing = sizing_of(config, engine=engine, parallelism={"tensor": tensor})
    library = check_no_reference_serves(sizing, POSED[card]).library
    assert library.captures(8) and not any(kernel.fallbacks for kernel in library.kernels)
    ranges = [served for kernel in library.kernels for served in kernel.route_ranges()]
    return {served.route: served.max_rows for served in ranges if served.route.startswith("stage.")}


@pytest.mark.parametrize(
    ("case", "settings", "expected"),
    [
        ("moe-nvfp4", {}, OF_MOE),
        ("moe-nvfp4", {"card": "sm_120"}, OF_MOE),
        ("moe-nvfp4", {"card": "sm_80"}, OF_MOE - {"stage.norm-rotary"}),
        ("moe-nvfp4", {"card": "sm_70"}, ENDS - {"stage.logits"}),
        ("moe-nvfp4", {"disable": ["stage.norm"]}, OF_MOE - {"stage.norm", "stage.norm-rotary"}),
        ("moe-nvfp4", {"disable": ["linear.thin", "experts.thin"]}, ENDS - {"stage.logits"}),
        ("llama-1b", {"card": "sm_80", "disable": ["stage.norm"]}, ENDS | {"stage.gated"}),
    ],
    ids=lambda value: "" if isinstance(value, set) else str(value),
)
def test_the_stages_of_a_model(case, settings, expected):
    assert set(stages_of(case, **settings)) == expected


def test_a_large_matrix_leaves_the_norm_to_its_own_kernel(monkeypatch):
    monkeypatch.setattr(op, "_NORM_MAX_BYTES", 1 << 20)  # The router is smaller, and QKV larger.
    assert set(stages_of("moe-nvfp4")) == OF_MOE - {"stage.norm-rotary"}


def test_a_norm_stays_with_the_all_reduce_before_it():
    """Only the first layer's first norm follows none, and that feeds the projection of attention."""
    expected = {"stage.norm": 2, "stage.norm-rotary": 2, "stage.top-k": 1}  # A router's norm would take 8.
    stages = stages_of("moe-nvfp4", tensor=2)
    assert {name: rows for name, rows in stages.items() if name not in ENDS} == expected


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("moe-nvfp4", {"stage.norm-rotary": 2, "stage.norm": 8, "stage.top-k": 1}),  # Its heads have norms.
        ("llama-1b", {"stage.norm-rotary": 8, "stage.norm": 2, "stage.gated": 8}),
    ],
    ids=["moe-nvfp4", "llama-1b"],
)
def test_each_stage_stops_at_its_own_rows(case, expected):
    assert stages_of(case).items() >= expected.items()


@pytest.mark.parametrize(
    ("config", "joined"),
    [
        (published.GLM, [("q_down", "kv_down", "index_k", "index_weights")]),
        # The first two are in FP8, and the others in 16 bits.
        (
            published.DEEPSEEK,
            [("q_down", "kv_down"), ("values", "gates", "values", "gates", "index_weights")],
        ),
    ],
    ids=["glm", "deepseek"],
)
def test_products_of_one_input_share_a_gemm_where_their_formats_agree(config, joined):
    ctx = check_no_reference_serves(sizing_of(config, engine={"max_model_len": 4096}), layers=3)
    fused = [names for names in ctx.parameters._registered if names[0].startswith("2.")]
    for ends in joined:
        assert any(len(names) == len(ends) and all(map(str.endswith, names, ends)) for names in fused), fused


@pytest.mark.parametrize(
    ("family", "stages"),
    [
        ("llama", {"embed", "rotary_linear", "gated_linear", "logits"}),
        ("granitemoe", {"embed", "rotary_linear", "norm_linear", "routed_experts"}),
        # It has an output gate, a shared expert and zero-centered norms.
        ("qwen3_5_moe_text", {"embed", "norm_linear", "gated_linear", "routed_experts", "logits"}),
        ("qwen4_exp_text", {"embed", "feed_norm", "ngram_gate", "gated_linear", "routed_experts", "logits"}),
        (
            "glm_moe_dsa",
            {
                "embed",
                "latents",
                "absorb",
                "head_values",
                "norm_linear",
                "gated_linear",
                "routed_experts",
                "logits",
            },
        ),
    ],
)
def test_logits_through_the_stages_are_those_of_transformers(family, stages, tmp_path, monkeypatch):
    """The stages' references stand in for their routes, in steps of a few rows."""
    calls = use_stages(monkeypatch)
    if family in TINY_FAMILIES:
        tiny_model(family, tmp_path)
    else:
        randomized(family).save_pretrained(tmp_path)
    tokens = torch.randint(64, (100,), generator=torch.Generator().manual_seed(1)).tolist()
    check_against_transformers(tmp_path, tokens)
    assert set(calls) == stages


def test_a_quantized_cache_is_written_by_the_stage_only_in_decode(tmp_path, monkeypatch):
    folder = tiny_model("qwen3", tmp_path, num_hidden_layers=1)
    worker = worker_for(folder, kv_cache={"block_size": 16, "blocks": 64, "dtype": "fp8"})
    sequences = [list(range(3, 15)), list(range(20, 32))]
    counts = [(8, 1, 1, 1, 1), (5, 5, 1, 1)]
    expected = logits_at_chunk_ends(worker, sequences, counts)
    calls = Counter()
    call = Kernel.__call__

    def counted(kernel, *arguments, **keywords):
        calls[kernel.operator.name] += 1
        return call(kernel, *arguments, **keywords)

    monkeypatch.setattr(Kernel, "has_route", lambda kernel, rows: kernel.operator is WRITE_AND_DECODE)
    monkeypatch.setattr(Kernel, "__call__", counted)
    # In each other's slots, neither finds its entries from the first run.
    swapped = logits_at_chunk_ends(worker, sequences[::-1], counts[::-1])
    torch.testing.assert_close(swapped[::-1], expected)
    assert (calls["cache_write"], calls["write_and_decode"]) == (2, 3)
