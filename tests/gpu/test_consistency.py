# SPDX-License-Identifier: Apache-2.0
"""In BF16 a batch can flip an expert, and the consistency gate must not take that for a fault."""

import asyncio

import pytest

from benchmarks.cases import MOE
from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import Endpoint
from tests.support.chat_models import chat_model
from tests.support.engine_process import EngineProcess
from tests.support.shapes import write_config

pytestmark = pytest.mark.gpu

RUNS = 20


def test_twenty_runs_on_a_bf16_mixture_of_experts_reject_nothing(tmp_path):
    model = chat_model(tmp_path / "model")
    write_config(MOE, model)
    engine = {"loadFormat": "Dummy", "dtype": "bfloat16", "maxModelLen": 16384}
    suite = Suite(QualificationSettings())
    with EngineProcess(
        tmp_path,
        model.as_uri(),
        env={TOKEN_VARIABLE: "token"},
        device="GPU",
        engine=engine,
        kvCache={"blocks": 2048},
    ) as served:
        target = Endpoint(served.wait_ready().url, token="token")
        runs = [asyncio.run(qualify(target, suite, gates=["consistency", "audit"])) for _ in range(RUNS)]
    results = [evidence.gate("consistency") for evidence in runs]
    print(*(result.detail for result in results), sep="\n")
    assert [gate.status for evidence in runs for gate in evidence.gates] == ["passed"] * 2 * RUNS
    # Drafts are compared too, where the card has room for them.
    assert all(len({item.id for item in result.items} - {"drafts"}) == 5 for result in results)
    assert all("two chunks work" in result.detail and "skipped" not in result.detail for result in results)
