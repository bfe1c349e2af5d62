# SPDX-License-Identifier: Apache-2.0
"""What a rank of the GLM-5.2 profile receives: counted in the engine, and as `hostler plan` says."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from benchmarks.glm_profile import GLM, GLM52
from benchmarks.traffic import CountedRank
from hostler_api.traffic import Collective, Link, decode_traffic, prefill_traffic, received_bytes
from hostler_engine.protocol.sampling import Sampling
from hostler_operator.cli import app
from tests.support.deployments import CHECKOUT
from tests.support.meta_build import sizing_of

# Every kind of layer, at its real width.
FEW_LAYERS = replace(GLM52, model=GLM | {"num_hidden_layers": 7})


@pytest.mark.slow
def test_the_plans_arithmetic_is_what_the_engine_does():
    rank = CountedRank(FEW_LAYERS)
    for sequences in (1, 8):
        assert rank.decode(sequences) == (decode_traffic(rank.sizing, 2, sequences), [])
    assert rank.prefill(0)[0] + rank.prefill(2048)[0] == prefill_traffic(rank.sizing, 2, 4096)
    whole, best = rank.decode(8)[0], rank.decode(8, Sampling())[0]
    assert whole - best == {Collective("all-gather", 4, 32 * 38720 * 4): 1}
    assert best - whole == {Collective("all-gather", 4, 32 * 128 * 8): 1}


@pytest.mark.slow
def test_a_decode_step_makes_no_nccl_call_where_peer_access_works():
    rank = CountedRank(FEW_LAYERS, has_peer_access=True)
    nccl, pushed = rank.decode(8)
    assert (nccl.total(), len(pushed)) == (0, decode_traffic(rank.sizing, 2, 8).total())


def test_prefill_at_32k_receives_at_most_4_mb_a_token():
    sizing = sizing_of(GLM52.model, **GLM52.settings)
    last_chunk = prefill_traffic(sizing, 2, 32768) - prefill_traffic(sizing, 2, 32768 - 2048)
    assert 2.9e6 < received_bytes(last_chunk) / 2048 < 4e6


def test_an_all_reduce_takes_one_trip_while_that_is_faster():
    link = Link(bandwidth=1e9, latency=1e-5)
    assert Collective("all-reduce", 4, 1000).seconds(link) == pytest.approx(13e-6)
    assert Collective("all-reduce", 4, 10**6).seconds(link) == pytest.approx(1520e-6)
    assert Collective("all-gather", 4, 10**6).seconds(link) == pytest.approx(3010e-6)


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GLM))
    words = ["plan", "-f", CHECKOUT / "examples/glm52.yaml", "--model-dir", tmp_path, "--card", "sm_120"]
    return lambda *options: CliRunner().invoke(app, list(map(str, [*words, *options])))


def test_the_guide_shows_what_the_plan_estimates(plan):
    estimate = "Over" + plan("--link-bandwidth", 25).output.partition("\nOver")[2]
    assert estimate.count("\n") == 4
    assert estimate in (CHECKOUT / "docs/guides/sizing.md").read_text()


def test_over_a_fast_link_the_plan_counts_the_exchange_of_queries(plan):
    assert "for 12.30 MB a token" in plan("--link-bandwidth", 300).output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--link-bandwidth", 0], "--link-bandwidth is 0."),
        (["--link-bandwidth", "nan"], "--link-bandwidth is nan."),
        (["--link-bandwidth", "25e9"], "--link-bandwidth is 2.5e+10."),
        (["--link-bandwidth", 25, "--link-latency", -1], "--link-latency is -1."),
        (["--link-bandwidth", 25, "--link-latency", "1e300"], "--link-latency is 1e+300."),
        (["--link-latency", 6], "needs --link-bandwidth"),
    ],
)
def test_a_link_that_cannot_be_is_refused(plan, options, words):
    assert words in plan(*options).exception.message
