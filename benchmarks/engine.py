# SPDX-License-Identifier: Apache-2.0
"""Starts `hostler serve`, on a spec or on a case's shape with random weights."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.cases import Case
from benchmarks.client import BenchmarkError, Client
from hostler_api.cards import POSE_VARIABLE
from hostler_api.deployment import API_VERSION, KIND

_START_SECONDS = 300
_STOP_SECONDS = 20
_KILL_SECONDS = 3


def write_model(config: dict[str, Any], folder: Path) -> None:
    """A model with no weights, whose tokenizer has a word for each token, so that each shows in a stream."""
    words = {f"t{token}": token for token in range(config.get("text_config", config)["vocab_size"])}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@contextmanager
def serve(
    case: Case,
    log: Path,
    kv_cache: dict[str, Any] | None = None,
    write: Callable[[dict[str, Any], Path], None] = write_model,
) -> Iterator[tuple[Client, float]]:
    """Yields a client once the engine is ready, and the seconds that took."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(case.config, folder)
        spec = {
            "model": {"source": folder.as_uri()},
            "resources": {"limits": {"nvidia.com/gpu": 1} if case.needs_gpu else {}},
            "engine": case.engine | {"loadFormat": "Dummy"},
            "kvCache": case.kv_cache | (kv_cache or {}),
            "pod": {"env": [{"name": POSE_VARIABLE, "value": case.pose}] if case.pose else []},
        }
        with serve_spec(spec, log) as started:
            yield started


@contextmanager
def serve_spec(spec: dict[str, Any], log: Path) -> Iterator[tuple[Client, float]]:
    """Serves the spec with no gates before its port, no restart after a crash, and no default drafts."""
    engine = {"speculation": {"method": "None"}} | spec.get("engine", {})
    spec = spec | {"engine": engine, "restartPolicy": {"maxRestarts": 0}, "qualification": {"enabled": False}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "bench"}, "spec": spec}
        (folder / "bench.yaml").write_text(json.dumps(manifest))
        command = [sys.executable, "-m", "hostler_operator", "serve", "-f", str(folder / "bench.yaml")]
        with Server(command, log) as server:
            yield server.client, server.wait_until(Client.is_ready, _START_SECONDS)


class Server:
    """Runs a command on a free port, until the end of its `with` block."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        port = _free_port()
        self.client = Client(f"http://127.0.0.1:{port}", "bench")
        self._log = log
        self._began = time.monotonic()
        with log.open("w") as output:
            try:
                self._process = subprocess.Popen(
                    [*command, "--port", str(port)], stdout=output, stderr=subprocess.STDOUT
                )
            except OSError as error:
                raise BenchmarkError(f"{command[0]} did not start: {error.strerror}") from None

    def wait_until(self, is_ready: Callable[[Client], bool], seconds: float) -> float:
        """Returns the seconds since its launch, of which it may take that many."""
        while not is_ready(self.client):
            if self._process.poll() is not None or time.monotonic() > self._began + seconds:
                cause = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise BenchmarkError(f"the engine did not start: {cause}; see {self._log}")
            time.sleep(0.1)
        return time.monotonic() - self._began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Ends its descendants too, since one that stayed would hold memory that the next server needs."""
        if self._process.poll() is not None:
            return
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, _KILL_SECONDS)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
