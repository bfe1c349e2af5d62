# SPDX-License-Identifier: Apache-2.0
"""The tier rows: time to the first token of a long prefix, from wherever it is kept."""

import mmap
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import limits
from benchmarks.cases import Case
from benchmarks.client import BenchmarkError, Client
from benchmarks.engine import serve
from benchmarks.results import Results
from benchmarks.throughput import fresh_prompt
from hostler_api.metrics import Metric

_BLOCK = 64
_WRITE_SECONDS = 60


def run(name: str, case: Case, results: Results) -> None:
    """The device holds two prefixes and DRAM three, so the order of requests decides where each is found."""
    blocks = case.prefix // _BLOCK
    prefix_bytes = case.prefix * limits.kv_bytes_per_token(case)
    device = {"blockSize": _BLOCK, "blocks": 2 * blocks + 1}
    prompts = [fresh_prompt(case, case.prefix) for _ in range(5)]

    def cold_runs(client: Client, prompts: list[list[int]]) -> list[float]:
        return [client.complete(prompt, 1).first_token_seconds for prompt in prompts]

    def add(row: str, seconds: list[float], limit: float | None = None, **notes: float) -> None:
        notes["times_cold"] = statistics.median(cold) / statistics.median(seconds)
        results.add(name, f"tiers-{row}", [case.prefix / each for each in seconds], limit, **notes)

    with tempfile.TemporaryDirectory(dir=results.folder) as disk:
        tiers = {
            "dram": {"size": int(3.1 * prefix_bytes) + 2**20},
            "nvme": {"size": 6 * prefix_bytes + 2**20, "path": str(Path(disk).resolve())},
            "restore": "Always",
        }
        with serve(case, results.folder / f"bench-{name}-tiers.log", device | tiers) as (client, _):
            results.gpu = client.get_json("/hostler/report")["device"]
            cold = cold_runs(client, prompts[:3])
            add("device", [_hit(client, prompts[2], None) for _ in range(5)])
            _wait_for_disk(client, 3 * blocks)
            link = limits.HOST_LINK_BYTES_PER_SECOND / limits.kv_bytes_per_token(case)
            add("dram", [_hit(client, prompt, "dram") for prompt in prompts[:3]], link)
            unread = sorted(Path(disk).glob("*.data"), key=lambda path: path.stat().st_mtime)[-blocks:]
            cold += cold_runs(client, prompts[3:])
            _wait_for_disk(client, 5 * blocks)
            seconds = [_hit(client, prompt, "nvme") for prompt in prompts[:2]]
            rate = _read_rate(unread)
            add("nvme", seconds, rate / limits.kv_bytes_per_token(case), disk_gb_per_second=rate / 1e9)

    with serve(case, results.folder / f"bench-{name}-no-tiers.log", device) as (client, _):
        plain = statistics.median(cold_runs(client, prompts))
    loss = 100 * (1 - plain / statistics.median(cold))
    results.add(
        name, "tiers-cold", [case.prefix / each for each in cold], case.prefix / plain, loss_percent=loss
    )


def _hit(client: Client, prompt: list[int], tier: str | None) -> float:
    """Seconds to the first token, once the server's counter shows that the prefix came from that place."""

    def hits() -> float:
        return client.metric(Metric.TIER_HITS, tier=tier) if tier else client.metric(Metric.PREFIX_HITS)

    before = hits()
    seconds = client.complete(prompt, 1).first_token_seconds
    if (found := hits() - before) < 0.95 * len(prompt) - 4 * _BLOCK:
        raise BenchmarkError(f"only {found:.0f} of {len(prompt)} tokens came from {tier or 'the device'}")
    return seconds


def _wait_for_disk(client: Client, entries: int) -> None:
    deadline = time.monotonic() + _WRITE_SECONDS
    while (stored := client.metric(Metric.TIER_STORED, tier="nvme")) < entries:
        if time.monotonic() > deadline or not client.metric(Metric.TIER_ENABLED, tier="nvme"):
            raise BenchmarkError(f"only {stored:.0f} of {entries} entries reached the disk")
        time.sleep(0.1)


def _read_rate(paths: list[Path]) -> float:
    """The disk's own bytes a second, over files that are not in the page cache."""

    def read(share: list[Path]) -> int:
        total = 0
        with mmap.mmap(-1, paths[0].stat().st_size) as buffer:  # aligned, as O_DIRECT needs
            for path in share:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
                total += os.readv(descriptor, [buffer])
                os.close(descriptor)
        return total

    began = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        total = sum(threads.map(read, [paths[start::8] for start in range(8)]))
    return total / (time.perf_counter() - began)
