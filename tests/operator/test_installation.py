# SPDX-License-Identifier: Apache-2.0
"""Hostler as a user installs it, away from the checkout. Only its dependencies are borrowed from here."""

import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.cluster import QUESTION, eventually
from tests.support.deployments import CHECKOUT
from tests.support.models import SMOLLM2, smollm2

pytestmark = pytest.mark.slow


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module", params=["wheel", "git"])
def home(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":  # By way of the source distribution, so that it is tested too.
        run(sys.executable, "-m", "build", "--outdir", home, CHECKOUT, cwd=home)
        (package,) = home.glob("*-py3-none-any.whl")
    elif (CHECKOUT / ".git").exists():
        package = f"git+file://{CHECKOUT}"
    else:
        pytest.skip("This checkout is no git repository.")
    venv.create(home / "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", package, cwd=home)
    # A folder named in a .pth file has its own .pth files passed over, so the checkout stays out of sight.
    (packages,) = home.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home


def test_it_carries_the_chart_and_the_crd(home):
    chart = Path(run("venv/bin/hostler", "chart", cwd=home))
    assert chart.is_relative_to(home)
    for name in ("Chart.yaml", "templates/_helpers.tpl", "files/inferencedeployments.yaml"):
        assert (chart / name).stat().st_size


def test_serve_answers_the_openai_client_and_stops_on_sigterm(home, monkeypatch):
    smollm2()
    (home / "msgspec.py").write_text("raise SystemExit('The working folder was imported from.')")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("HOSTLER_API_KEY", "secret")
    monkeypatch.setenv("HOSTLER_CACHE_DIR", str(home / "cache"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        ["venv/bin/hostler", "serve", SMOLLM2, "--port", str(port), "--skip-qualification"], cwd=home
    ) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: server.poll() is not None or httpx.get(f"{url}/ready").is_success)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret")
            answer = client.chat.completions.create(
                model=SMOLLM2, messages=QUESTION, max_tokens=10, temperature=0
            )
            assert "Paris" in answer.choices[0].message.content
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
