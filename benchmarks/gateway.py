# SPDX-License-Identifier: Apache-2.0
"""Streams through one `hostler gateway`, beside the same load with no gateway."""

import asyncio
import contextlib
import functools
import io
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import aiohttp
import psutil
import typer

from benchmarks.gateway_load import BACKLOG, INTERNAL_TOKEN, KEY, PROMPT, TICK_SECONDS, Delays, Share, working
from hostler_api.gateway_config import Backend, GatewayConfig, KeyLimits, TeamKey
from hostler_operator.router.proxy import allow_open_files

_WARMUP_SECONDS = 2
_MAX_WORKERS = 4
_CORES_PER_WORKER = 4  # So that none shares a core with the gateway, even where a core has two threads.


def _family(process: psutil.Process | None) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)] if process else []


def _cpu_seconds(process: psutil.Process | None) -> float:
    return sum(sum(member.cpu_times()[:2]) for member in _family(process))


async def _peak_memory(process: psutil.Process | None, seconds: float) -> int:
    """Samples the resident memory of the process and its children for that long."""
    peak = 0
    end = time.monotonic() + seconds
    members = _family(process)
    while time.monotonic() < end:
        peak = max(peak, sum(member.memory_info().rss for member in members))
        await asyncio.sleep(0.02)
    return peak


async def _send_large_bodies(port: int, body: bytes, answered: asyncio.Event) -> None:
    """Each is parsed, and then refused for its model."""
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"x-api-key": KEY}
    async with aiohttp.ClientSession() as http:
        while True:
            async with http.post(url, data=io.BytesIO(body), headers=headers) as answer:
                if answer.status != 404:
                    raise SystemExit(f"A large body got {answer.status}: {await answer.text()}")
            answered.set()
            await asyncio.sleep(1)


@dataclass(frozen=True)
class Figures:
    delays: Delays
    seconds: float
    cpu_seconds: float
    memory: int

    @property
    def rate(self) -> float:
        return len(self.delays.tokens) / self.seconds

    @functools.cached_property
    def percentiles_ms(self) -> list[float]:
        return [delay / 1e6 for delay in statistics.quantiles(self.delays.tokens, n=100)]

    def row(self) -> dict[str, str]:
        return {
            "Tokens a second": f"{self.rate:,.0f}",
            "Token, median": f"{self.percentiles_ms[49]:.2f} ms",
            "Token, p99": f"{self.percentiles_ms[98]:.2f} ms",
            "Request to headers, median": f"{statistics.median(self.delays.heads) / 1e6:.2f} ms",
            "CPU for a token": f"{self.cpu_seconds / len(self.delays.tokens) * 1e6:.1f} µs"
            if self.memory
            else "",
            "Peak memory": f"{self.memory / 1e6:.0f} MB" if self.memory else "",
        }


async def _watch(
    pipes: Sequence[Connection],
    port: int,
    proxy: psutil.Process | None,
    seconds: float,
    large_body: bytes | None,
) -> Figures:
    def tell_workers() -> None:
        for pipe in pipes:
            pipe.send(None)

    for pipe in pipes:
        pipe.recv()
    tell_workers()
    async with asyncio.TaskGroup() as tasks:
        sender = None
        if large_body is not None:
            answered = asyncio.Event()
            sender = tasks.create_task(_send_large_bodies(port, large_body, answered))
            await answered.wait()  # The gateway now has its child process.
        await asyncio.sleep(_WARMUP_SECONDS)
        cpu_before = _cpu_seconds(proxy)
        start = time.monotonic()
        tell_workers()
        memory = await _peak_memory(proxy, seconds)
        tell_workers()
        figures = Figures(Delays(), time.monotonic() - start, _cpu_seconds(proxy) - cpu_before, memory)
        if sender is not None:
            sender.cancel()
    for pipe in pipes:
        failures, delays = pipe.recv()
        if failures:
            raise SystemExit(f"{failures} requests failed.")
        figures.delays.tokens += delays.tokens
        figures.delays.heads += delays.heads
    return figures


def measure(
    listeners: Sequence[socket.socket],
    port: int,
    proxy: psutil.Process | None,
    *,
    streams: int,
    rate: int,
    seconds: float,
    large_body: bytes | None = None,
) -> Figures:
    """A worker serves on each of `listeners`, and all of them ask on `port`."""
    ticks = max(1, round(streams / rate / TICK_SECONDS))
    has_own_core = _cores() >= _CORES_PER_WORKER * len(listeners)
    shares = [
        Share(listener, port, range(number, streams, len(listeners)), ticks, has_own_core)
        for number, listener in enumerate(listeners)
    ]
    with working(shares) as pipes:
        return asyncio.run(_watch(pipes, port, proxy, seconds, large_body))


def _cores() -> int:
    return len(psutil.Process().cpu_affinity())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(command: Sequence[str], port: int) -> Iterator[psutil.Process]:
    """Runs a proxy, from the moment at which it listens."""
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while True:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.1)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _write_config(folder: Path, address: str, deployments: int) -> Path:
    (folder / "keys").write_text(KEY)
    limits = KeyLimits(concurrent_requests=2**20, tokens_per_minute=2**40)
    names = ["model", *(f"model-{number}" for number in range(1, deployments))]
    config = GatewayConfig(
        backends=[
            Backend(deployment=name, names=[name], service=address, replicas=address, token=INTERNAL_TOKEN)
            for name in names
        ],
        keys=[TeamKey(name="team", keys_file=str(folder / "keys"), limits=limits)],
    )
    (folder / "gateway.json").write_text(config.model_dump_json())
    return folder / "gateway.json"


def main(
    streams: Annotated[int, typer.Option(min=1)] = 1000,
    rate: Annotated[int, typer.Option(min=1, help="Tokens a second, of all streams together.")] = 50_000,
    seconds: Annotated[float, typer.Option(min=1)] = 10,
    deployments: Annotated[int, typer.Option(min=1, help="In the gateway's config. One is asked.")] = 500,
    large_mib: Annotated[int, typer.Option(min=0, max=32, help="Adds a run with bodies of this size.")] = 0,
    workers: Annotated[int, typer.Option(min=0, help="Processes of the load. Default: by the cores.")] = 0,
) -> None:
    allow_open_files()
    run = functools.partial(measure, streams=streams, rate=rate, seconds=seconds)
    turns = [{"role": "user", "content": PROMPT}] * (large_mib * 2**20 // (len(PROMPT) + 40))
    large_body = json.dumps({"model": "absent", "messages": turns}).encode()
    workers = min(streams, workers or min(_MAX_WORKERS, max(1, _cores() // _CORES_PER_WORKER)))
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", free_port())
        listeners = [
            stack.enter_context(socket.create_server(address, reuse_port=True, backlog=BACKLOG))
            for _ in range(workers)
        ]
        rows = {"No gateway": run(listeners, address[1], None)}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = _write_config(folder, f"127.0.0.1:{address[1]}", deployments)
        port = free_port()
        flags = [f"--config={config}", "--host=127.0.0.1", f"--port={port}", f"--admin-port={free_port()}"]
        with running([sys.executable, "-m", "hostler_operator", "gateway", *flags], port) as gateway:
            rows["Gateway"] = run(listeners, port, gateway)
            if large_mib:
                name = f"Gateway, with bodies of {large_mib} MiB a second apart"
                rows[name] = run(listeners, port, gateway, large_body=large_body)
    columns = rows["Gateway"].row()
    print("| | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns))
    for name, figures in rows.items():
        print(f"| {name} | " + " | ".join(figures.row().values()) + " |")
    through = rows["Gateway"]
    busy = through.cpu_seconds / through.seconds
    added = through.percentiles_ms[49] - rows["No gateway"].percentiles_ms[49]
    print(
        f"\nThe gateway adds {added:.2f} ms at the median, and takes {busy:.0%} "
        f"of a core. Cores: {_cores()}. Processes of the load: {workers}."
    )


if __name__ == "__main__":
    typer.run(main)
