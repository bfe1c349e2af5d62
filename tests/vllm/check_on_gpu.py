# SPDX-License-Identifier: Apache-2.0
"""Real vLLM, started from the rendered files, and read by the gates and the scraper."""

import asyncio
import contextlib
import time

import httpx
import pytest

from hostler_api.metrics import Metric
from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.health.scraper import Scraper
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.server import Target
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.verdict import judge
from tests.support.models import smollm2
from tests.support.vllm_pod import KEY, vllm_pod

pytestmark = pytest.mark.gpu


def is_ready(http):
    with contextlib.suppress(httpx.TransportError):
        return http.get("/ready").is_success


def test_it_passes_the_gates_is_scraped_and_drains(tmp_path, capfd):
    spec = {
        "model": {"source": f"file://{smollm2()}"},
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "engine": {"maxModelLen": 4096, "maxSequences": 8},
        "vllm": {"args": ["--gpu-memory-utilization=0.3"]},
    }

    async def read_log():
        return capfd.readouterr().out

    async def examine(url):
        suite = Suite(QualificationSettings())
        evidence = await qualify(Target(url, ["demo"], KEY, read_log), suite)
        async with httpx.AsyncClient(trust_env=False) as http:
            return judge(evidence, None, suite.settings), await Scraper(http, 1).read(url, True)

    with vllm_pod(tmp_path, is_fake=False, **spec) as (process, http):
        while process.poll() is None and not is_ready(http):
            time.sleep(1)
        assert process.poll() is None, (tmp_path / "end").read_text()
        verdict, values = asyncio.run(examine(str(http.base_url).rstrip("/")))
        assert verdict.outcome == "Pass", verdict.message
        assert values[Metric.GENERATION_TOKENS, ""] > 0 and values[Metric.PREFIX_HITS, ""] > 0
        assert values[Metric.RESTARTS, "crash"] == 0
        process.terminate()
        assert process.wait(60) == 0
