# SPDX-License-Identifier: Apache-2.0
import os
import signal

import psutil
import pytest

from tests.support.chat_models import chat_model, model_without_tokenizer
from tests.support.engine_process import EngineProcess, eventually
from tests.support.scripted_server import events

pytestmark = pytest.mark.slow

TEXT = "/v1/completions"
HELD = {"prompt": [3], "cache_salt": "hold", "stream": True}


def launch(folder, delay, **config):
    return EngineProcess(
        folder,
        f"file://{model_without_tokenizer(folder)}",
        unruly=True,
        server={"drainDelay": delay},
        **config,
    )


def begin_drain(engine, number):
    engine.process.send_signal(number)
    eventually(lambda: engine.http.get("/ready").status_code == 503)


def test_sigterm_goes_unready_but_accepts_a_little_longer_and_a_second_signal_ends_all(tmp_path):
    with launch(tmp_path, "2m") as engine:
        engine.wait_ready()
        with engine.http.stream("POST", TEXT, json=HELD) as stream:
            begin_drain(engine, signal.SIGTERM)
            late = engine.http.post(TEXT, json={"prompt": [3]})
            assert (late.status_code, late.headers["connection"]) == (200, "close")
            assert engine.http.get("/health").json()["status"] == "Draining"
            engine.process.terminate()
            stream.read()
        assert events(stream)[-1]["error"]["code"] == "shut_down"
        assert engine.process.wait(60) == 0


@pytest.mark.parametrize(("number", "delay"), [(signal.SIGTERM, "0s"), (signal.SIGINT, "2m")])
def test_streams_finish_and_then_everything_exits(tmp_path, number, delay):
    with launch(tmp_path, delay) as engine:
        [core] = engine.wait_ready().children()
        with engine.http.stream("POST", TEXT, json=HELD) as stream:
            begin_drain(engine, number)
            assert engine.http.post(TEXT, json={"prompt": [3]}).status_code == 503
            assert engine.http.get("/metrics").status_code == engine.http.get("/health").status_code == 200
            (tmp_path / "release").touch()
            stream.read()
        assert events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert engine.process.wait(60) == 0
        assert not core.is_running()
        assert not (tmp_path / "termination-log").exists()
        assert "ERROR" not in engine.log


def test_a_stream_that_outlasts_the_drain_gets_an_error(tmp_path):
    with launch(tmp_path, "0s", drainSeconds=1) as engine:
        with engine.wait_ready().http.stream("POST", TEXT, json=HELD) as stream:
            engine.process.terminate()
            stream.read()
        assert events(stream)[-1]["error"]["code"] == "shut_down"
        assert engine.process.wait(60) == 0


def test_an_engine_that_is_still_loading_exits_at_once(tmp_path):
    (tmp_path / "start").write_text("wait")
    with launch(tmp_path, "2m") as engine:
        [core] = eventually(engine.children)
        engine.process.terminate()
        assert engine.process.wait(60) == 0
        assert not core.is_running()


def test_the_core_starts_while_the_tokenizer_loads_and_a_stop_then_leaves_no_process(tmp_path):
    stall = "import sys, time; time.sleep(300 * ('hostler_engine.tokenizer_loader' in sys.orig_argv))"
    (tmp_path / "sitecustomize.py").write_text(stall)
    source = chat_model(tmp_path / "model").as_uri()
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with EngineProcess(tmp_path, source, unruly=True, env=path) as engine:
        engine.connect()
        eventually(lambda: "42" in engine.http.get("/ready").json()["detail"])
        eventually(lambda: len(psutil.Process(engine.process.pid).children()) == 2)
        core_and_loader = psutil.Process(engine.process.pid).children()
        assert engine.http.get("/ready").status_code == 503
        engine.process.terminate()
        assert engine.process.wait(60) == 0
        assert not any(child.is_running() for child in core_and_loader)
