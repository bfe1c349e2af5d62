# SPDX-License-Identifier: Apache-2.0
"""The benchmark's arithmetic, against streams whose speed is known and limits worked out elsewhere."""

import json

import pytest

from benchmarks import exl3, limits
from benchmarks.__main__ import select
from benchmarks.breakdown import Span, own_times
from benchmarks.cases import CASES, FAMILY_CASES, STANDARD_ROWS, SUITES
from benchmarks.client import BenchmarkError, parse_stream
from benchmarks.results import Results
from benchmarks.throughput import decode_rate
from tests.support.driving import kernel_device

MIXTURES = ["moe-bf16", "moe-fp8", "moe-nvfp4"]
LAYER = {"exl3-mixed": ["exl3-mixed"]}
ROWS = list(STANDARD_ROWS)
TARGET_ROWS = list(SUITES["targets"].rows)
FAMILY_ROWS = ["ttft-128", "ttft-3k", "ttft-12k", "decode-c1", "decode-c8"]


def stream(times, per_event=1, running_count=True):
    def line(**event):
        return b"data: " + json.dumps(event).encode()

    usages = [{"completion_tokens": per_event * number} for number in range(1, len(times) + 1)]
    chunks = [line(choices=[{"text": "x"}], usage=usage if running_count else None) for usage in usages]
    ending = [(99.0, line(choices=[], usage=usages[-1])), (99.0, b"\n"), (99.0, b"data: [DONE]")]
    return parse_stream(0.0, [*zip(times, chunks, strict=True), *ending], per_event * len(times))


@pytest.mark.parametrize(("per_event", "running_count"), [(1, True), (4, True), (4, False)])
def test_decode_speed_leaves_out_the_time_when_some_still_prefill_or_have_ended(per_event, running_count):
    early = [0.0, 1.0, 2.0] + [3 + step / 100 for step in range(97)]  # slowed by the other's prefill
    late = [3 + step / 100 for step in range(97)] + [3.961, 3.962, 3.963]  # faster once alone
    streams = [stream(times, per_event, running_count) for times in (early, late)]
    assert decode_rate(streams) == pytest.approx(200 * per_event)


def test_streams_that_ran_one_after_the_other_are_no_measurement():
    with pytest.raises(BenchmarkError, match="2 sequences at once"):
        decode_rate([stream(range(20)), stream(range(20, 40))])


@pytest.mark.parametrize("line", [b'data: {"error": {"message": "x"}}', b'data: {"choices": [{}]}', b""])
def test_a_stream_that_failed_or_fell_short_is_no_measurement(line):
    with pytest.raises(BenchmarkError):
        parse_stream(0.0, [(1.0, line)], 5)


@pytest.mark.parametrize(
    ("case", "shares"),
    [
        ("dense-bf16", [86, 90, 70, 70, 75, 73]),
        ("moe-fp8", [46, 77, 25, 54, 70, 37]),
        ("moe-nvfp4", [32, 59, 16, 38, 54, 30]),
        ("moe-bf16", [50, 76, 41, 71, 82, 50]),
    ],
)
def test_the_limits_give_vllm_the_shares_that_were_recorded_with_its_figures(case, shares, monkeypatch):
    monkeypatch.setattr(limits, "FP8_SPEED", 1)  # The record counts all products at the rate of 16 bits.
    case = CASES[case]
    found = [100 * case.vllm[row] / limits.tokens_per_second(case, case.rows[row]) for row in ROWS]
    assert found == pytest.approx(shares, abs=1)


def test_a_prefill_with_fp8_activations_has_the_limit_of_the_fp8_tensor_cores():
    """Qwen3-14B's layers have 13.2 billion weights, and its attention is small beside them at 128 tokens."""
    case = CASES["14b-fp8"]
    found = limits.tokens_per_second(case, case.rows["ttft-128"])
    assert found == pytest.approx(2 * 675e12 / (2 * 13.2e9), rel=0.01)


@pytest.mark.parametrize(("case", "gigabytes"), [("qwen38-nvfp4", 9.99), ("deepseek-half", 6.25)])
def test_a_sparse_model_reads_what_its_published_sizes_add_up_to(case, gigabytes):
    steps = limits.tokens_per_second(CASES[case], CASES[case].rows["decode-c1"], "NVIDIA H200")
    assert 4300 / steps == pytest.approx(gigabytes, rel=0.02)


@pytest.mark.parametrize(
    ("filters", "chosen"),
    [
        ([], {"dense-bf16": [*ROWS, "tiers"], **dict.fromkeys(MIXTURES, ROWS)} | LAYER),
        (["exl3"], LAYER),
        (["exl3", "dense"], {"dense-bf16": ROWS} | LAYER),
        (["dense", "moe-bf16"], {"dense-bf16": ROWS, "moe-bf16": ROWS}),
        (["moe", "decode-c1", "prefill-3k"], {case: ["prefill-3k", "decode-c1"] for case in MIXTURES}),
        (["prefill"], dict.fromkeys(["dense-bf16", *MIXTURES], ROWS[:2])),
        (["qwen38"], {"qwen38-12": ROWS, "qwen38-nvfp4": [*ROWS, "mtp-c1"]}),
        (["families"], dict.fromkeys(FAMILY_CASES, FAMILY_ROWS)),
        (["targets", "moe-nv", "qwen38-12"], {"moe-nvfp4": TARGET_ROWS, "qwen38-12": TARGET_ROWS[:-1]}),
        (["targets", "gpt", "decode"], {"gpt-oss-20b": [f"decode-c{count}" for count in (1, 3, 8, 20)]}),
        (["targets", "burst"], {case: ["burst-c256"] for case in ("moe-nvfp4", "14b-fp8", "llama-1b")}),
        (["kernels", "llama", "sweep"], {"llama-1b": ["sweep-decode", "sweep-prefill", "kernels"]}),
        (["tiers"], {"dense-bf16": ["tiers"]}),
        (["tiny", "tiers"], {"tiny": ["tiers"]}),
        (["glm-"], {"glm-rank": ["glm-rank"]}),
    ],
)
def test_filters(filters, chosen):
    assert select(filters) == chosen


def test_a_filter_that_names_nothing_lists_the_names():
    with pytest.raises(ValueError, match=r"'dence'.*dense-bf16"):
        select(["dence"])
    with pytest.raises(ValueError, match="qwen38-12 has no row burst-c256"):
        select(["qwen38-12", "burst"])


@pytest.mark.parametrize(("compilations", "peak", "failures"), [(0, 8, 0), (1, 8, 1), (0, 9, 1)])
def test_a_late_compilation_or_a_broken_budget_is_a_failure(tmp_path, compilations, peak, failures):
    Results(tmp_path / "bench.json").add_engine("tiny", 1, compilations, peak, 8)
    assert len(json.loads((tmp_path / "bench.json").read_text())["failures"]) == failures


@pytest.mark.slow
def test_the_expert_layer_at_a_toy_size(tmp_path):
    layer = exl3.Layer(128, 128, 2, (2, 1), window=4, rows=(4,), traded_rows=(4,), arenas=(4, 8), encoded=128)
    exl3.run(Results(tmp_path / "bench.json"), layer, kernel_device())
    rows = {row["row"]: row for row in json.loads((tmp_path / "bench.json").read_text())["rows"]}
    assert list(rows) == ["experts-m4", "grid-m4", "serial-m4", "arena-4", "arena-8", "encode-k3"]
    assert rows["grid-m4"]["arena_mib"] == 0 < rows["arena-4"]["arena_mib"] < rows["arena-8"]["arena_mib"]
    assert 1.5 < rows["encode-k3"]["mse_percent"] < 3.3


def test_overlapping_kernels_share_the_time_that_they_took_together():
    spans = [Span(10, 0, "a"), Span(12, 4, "b"), Span(11, 9, "c"), Span(25, 20, "a")]
    assert own_times(spans) == {"a": 15_000, "c": 1000, "b": 1000}
