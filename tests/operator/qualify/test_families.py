# SPDX-License-Identifier: Apache-2.0
"""The whole suite on every family, under a published tokenizer and the family's published chat template."""

import asyncio
import functools

import pytest

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.models.registry import FAMILIES
from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.qualify.bounds import explicit_breaches
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import Endpoint
from hostler_operator.qualify.verdict import judge
from tests.support.default_speculation import choose_as_on_a_gpu
from tests.support.forked_server import forked_server
from tests.support.miniature import BOUNDS, TEMPLATES, family_model
from tests.support.models import TINY_FAMILIES

pytestmark = pytest.mark.slow

SETTINGS = BOUNDS | {"needles": {"tokens": [256]}}
# These would make `make test` too long, so check_families.py runs them.
OUTSIDE_CI = ["qwen3_5", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe", "glm5_next", "gemma3_text", "gpt_oss"]
OUTSIDE_CI += ["deepseek_v3", "deepseek_v32", "kimi_k25", "kimi_linear", "glm4_moe", "glm4_moe_lite"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: family_model(family, tmp_path_factory.mktemp(family)))


def test_every_family_has_a_template():
    """A family has two names if it is published both with a vision tower and without."""
    assert {FAMILIES[name] for name in TEMPLATES} == set(FAMILIES.values())


@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "speculating"])
@pytest.mark.parametrize("family", [family for family in TEMPLATES if family not in OUTSIDE_CI])
def test_the_suite_passes(family, speculates, model_of, tmp_path):
    check_suite(family, speculates, model_of(family), tmp_path)


def test_acceptance_is_measured_whatever_depths_the_steps_pick(model_of, tmp_path, monkeypatch):
    settings = QualificationSettings.model_validate({"floors": {"acceptanceLength": 1}})
    sent = []
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    with forked_server(model_of("qwen2"), tmp_path, engine={"speculation": {"method": "NGram"}}) as server:
        submit = server.state.engine.submit
        monkeypatch.setattr(
            server.state.engine, "submit", lambda *args: sent.append(args[0]) or submit(*args)
        )
        evidence, refused = (
            asyncio.run(qualify(Endpoint(server.url, token=token), Suite(settings), gates=["performance"]))
            for token in ("token", "wrong")
        )
    assert [TOKEN_VARIABLE in each.gates[0].detail for each in (evidence, refused)] == [False, True]
    assert explicit_breaches(evidence, settings) == {}
    streams = [message for message in sent if message.max_tokens == 17]
    assert [message.wants_all_drafts for message in streams] == [False] * 5 + [True] * 5 + [False] * 5
    assert len({message.cache_salt for message in streams}) == 15  # so none drafts from another's answer


def test_the_defaults_drafts_run_only_where_they_are_compared(model_of, tmp_path, monkeypatch):
    """Everywhere else, neither a gate's answers nor its speeds may depend on the steps' timing."""
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    with forked_server(model_of("qwen2"), tmp_path, prepare=choose_as_on_a_gpu) as server:
        endpoint = Endpoint(server.url, token="token")
        speeds = asyncio.run(qualify(endpoint, Suite(QualificationSettings()), gates=["performance"]))
        drafts_before = server.state.engine.metrics.stats.drafts
        compared = asyncio.run(qualify(endpoint, Suite(QualificationSettings()), gates=["consistency"]))
        assert drafts_before == 0 < server.state.engine.metrics.stats.drafts
    assert "acceptance" not in [item.id for item in speeds.gate("performance").items]
    consistency = compared.gate("consistency")
    assert consistency.status == "passed" and "drafts" in [item.id for item in consistency.items]


def check_suite(family, speculates, model, tmp_path):
    method = "NGram" if family in TINY_FAMILIES else "MTP"
    engine = {"speculation": {"method": method, "minDepth": 3}} if speculates else {}
    settings = QualificationSettings.model_validate(SETTINGS)
    # The profiles' miniatures have the default state interval, which costs a CPU eight times as much.
    with forked_server(model, tmp_path, engine=engine, kvCache={"stateInterval": 256}) as server:
        evidence = asyncio.run(qualify(Endpoint(server.url), Suite(settings)))
    print(
        *(f"{gate.name}: {gate.status} in {gate.seconds} s; {gate.detail}" for gate in evidence.gates),
        sep="\n",
    )
    verdict = judge(evidence, None, settings)
    assert verdict.outcome == "Pass", verdict.message
    assert {gate.name for gate in evidence.gates if gate.status == "skipped"} <= {"auth", "longPassage"}
    assert not {gate.name for gate in evidence.gates if "skipped" in gate.detail}
    assert "cached" in [item.id for item in evidence.gate("consistency").items]
