# SPDX-License-Identifier: Apache-2.0
"""Runs `hostler serve` as a user does."""

import contextlib
import json
import subprocess
import sys
import time

import httpx

from tests.support.ports import free_port


@contextlib.contextmanager
def serving(name, spec, folder):
    """Yields a client once the gates have opened the port. `folder` takes the manifest and the log."""
    port = free_port()
    manifest, log = folder / f"{name}.yaml", folder / f"{name}.log"
    kind = {"apiVersion": "hostler.dev/v1alpha1", "kind": "InferenceDeployment"}
    manifest.write_text(json.dumps(kind | {"metadata": {"name": name}, "spec": spec}))
    command = [sys.executable, "-m", "hostler_operator", "serve", "-f", manifest, "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        try:
            while not _is_ready(http):
                assert process.poll() is None, log.read_text()[-1000:]
                time.sleep(0.2)
            yield http
        finally:
            process.terminate()
            print(log.read_text())


def _is_ready(http):
    try:
        return http.get("/ready").is_success
    except httpx.TransportError:
        return False
