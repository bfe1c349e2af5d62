# SPDX-License-Identifier: Apache-2.0
"""One rank of examples/glm52.yaml at full size, on dummy weights, under the real scheduler.

Local copies stand in for the other ranks, so the figures leave out communication.
"""

import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from benchmarks import limits
from benchmarks.cases import Case, Workload
from benchmarks.client import BenchmarkError
from benchmarks.glm_profile import GLM52, GLM_RANK, Profile
from benchmarks.results import Results
from hostler_api.engine_config import EngineConfig
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.models import describe
from hostler_engine.core.loop import StepLoop
from hostler_engine.logs import configure_logging
from hostler_engine.parallel import ParallelContext
from hostler_engine.parallel.seat import Seat
from hostler_engine.protocol.messages import Submit
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.runner.hardware import choose_device
from hostler_engine.runner.runner import Runner
from hostler_engine.runner.startup import start_runner
from hostler_engine.scheduler.scheduler import Scheduler

_REPEATED_TOKENS = 16384  # a shorter prefill runs several times
_GIB = 2**30


def local_peers(ranks: int, place: torch.device) -> ParallelContext:
    """Every other share is this one. Scores are a little less, so this rank wins its part of the choice."""
    numbers = torch.arange(ranks, dtype=torch.int8, device=place)

    def gather(share: torch.Tensor) -> torch.Tensor:
        if share.itemsize == 2:  # activations
            return torch.stack([share] * ranks)
        return share - numbers.view(-1, *[1] * share.ndim)

    return ParallelContext(0, ranks, gather=gather, exchange=torch.clone)


class _TimedScheduler(Scheduler):
    seconds = 0.0

    def plan(self) -> Any:
        began, step = time.perf_counter(), super().plan()
        self.seconds += time.perf_counter() - began
        return step

    def complete(self, *arguments: Any) -> None:
        began = time.perf_counter()
        super().complete(*arguments)
        self.seconds += time.perf_counter() - began


class _Rank:
    def __init__(self, runner: Runner, own_tokens: int) -> None:
        self.scheduler = _TimedScheduler(runner.report.capacity)
        self._loop, self._own_tokens = StepLoop(self.scheduler, runner, None), own_tokens

    def run(self, sequences: int, prompt: int, tokens: int) -> tuple[float, list[float]]:
        """The seconds that it took, and those of each step in which every sequence decoded."""
        # No other rank adds its embeddings, so its tokens would be zeros, and all take the same experts.
        prompts = [random.choices(range(self._own_tokens), k=prompt) for _ in range(sequences)]
        self.scheduler.seconds, began, times = 0, time.perf_counter(), []
        for number, own in enumerate(prompts):
            self.scheduler.add(Submit(number, own, tokens, Sampling()))
        while not self.scheduler.idle:
            self._loop.turn()
            outputs = self.scheduler.take_outputs()
            if errors := [output.error for output in outputs if output.error]:
                raise BenchmarkError(errors[0])
            times += [time.perf_counter()] * (len(outputs) == sequences)
        return time.perf_counter() - began, torch.tensor(times, dtype=torch.float64).diff().tolist()


def run(results: Results, rows: Collection[str] = (), profile: Profile = GLM52) -> None:
    """`rows` are the starts of names. With none, it runs all."""
    depth = profile.settings["engine"]["speculation"]["depth"]
    drafted = {
        f"mtp{depth}-c{each}": Workload(profile.context, each, profile.steps, draft_depth=depth)
        for each in (1, 2, 4, 8)
    }
    prefills = {row: Workload(tokens) for row, tokens in profile.prefills.items()}
    plain = {"decode-c1": Workload(profile.context, 1, profile.steps)}
    for workloads, speculates in ((drafted | prefills, True), (plain, False)):
        if chosen := {row: each for row, each in workloads.items() if row.startswith(tuple(rows) or "")}:
            _run_engine(results, profile, chosen, speculates=speculates)
            gc.collect()  # the next one needs the room


def _run_engine(
    results: Results, profile: Profile, workloads: dict[str, Workload], *, speculates: bool
) -> None:
    engine = (
        profile.settings["engine"] | {"loadFormat": "Dummy"} | ({} if speculates else {"speculation": None})
    )
    document = {"version": 1, "model": {"source": "file:///", "names": [GLM_RANK]}} | profile.settings
    config = EngineConfig.model_validate(document | {"engine": engine})
    device, layout, began = choose_device(config), config.parallelism, time.monotonic()
    if device.capability and torch.accelerator.get_memory_info()[1] < profile.device_memory:
        raise BenchmarkError(
            f"it needs a GPU of {profile.device_memory / _GIB:.0f} GiB or more, such as an H200"
        )
    seat = Seat(local_peers(layout.tensor, device.place), local_peers(layout.decode_context, device.place))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(profile.model))
        runner = start_runner(config, Path(folder), device, seat, profile.device_memory)
    results.gpu, start_seconds = device.name, time.monotonic() - began
    if speculates:
        with results.attempt(GLM_RANK, "kv-tokens"):
            _check_memory(runner, config, profile, results)

    rank, case = _Rank(runner, profile.model["vocab_size"] // layout.tensor), Case(profile.model, {}, {}, 0)
    for row, workload in workloads.items():
        with results.attempt(GLM_RANK, row):
            _measure(
                rank,
                row,
                workload,
                limits.tokens_per_second(case, workload, device.name, layout.tensor),
                results,
            )
    stats = rank.scheduler.stats()
    results.add_engine(
        GLM_RANK, start_seconds, stats.compilations, stats.peak_memory, runner.report.budget.total
    )
    print(f"{GLM_RANK:18}{stats.ooms} steps out of memory; {stats.preemptions} preemptions", flush=True)
    if stats.ooms or stats.preemptions:
        raise BenchmarkError("a step ran out of memory, or a sequence was preempted")


def _measure(rank: _Rank, row: str, workload: Workload, limit: float, results: Results) -> None:
    sequences, tokens, verified = workload.sequences, workload.prompt, 1 + workload.draft_depth
    if workload.steps:
        _, steps = rank.run(sequences, tokens, workload.steps + 2 * sequences)
        runs = [sequences * verified / each for each in steps]
        results.add(GLM_RANK, row, runs, limit * verified, step_ms=1000 * statistics.median(steps))
    else:
        runs = [tokens / rank.run(1, tokens, 1)[0] for _ in range(min(5, -(-_REPEATED_TOKENS // tokens)))]
        results.add(GLM_RANK, row, runs, limit, scheduler_us_per_token=1e6 * rank.scheduler.seconds / tokens)


def _check_memory(runner: Runner, config: EngineConfig, profile: Profile, results: Results) -> None:
    report, on_gpu = runner.report, runner.device.type != "cpu"
    facts = ModelFacts.of(describe(profile.model), {})
    planned, budget = (
        predict(config, facts, Hardware(profile.device_memory, on_gpu)).budget.weights,
        report.budget,
    )
    others = budget.kv_cache + budget.row_state + report.arena_bytes
    # What the allocator holds beside those: the weights, and a few small tables.
    weights = torch.accelerator.memory_allocated() - others if on_gpu else budget.weights
    tokens = report.capacity.blocks * config.kv_cache.block_size
    sizes = {"weights_gib": weights, "planned_gib": planned, "kv_gib": runner.pages[0].nbytes}
    results.add(GLM_RANK, "kv-tokens", [tokens], None, **{name: size / _GIB for name, size in sizes.items()})
    if abs(weights / planned - 1) > 0.03:
        raise BenchmarkError("the weights differ from the plan by more than 3%")
    if report.fallbacks:
        raise BenchmarkError(f"some routes fell back: {report.fallbacks}")


if __name__ == "__main__":
    import sys

    configure_logging()
    outcome = Results(Path("build/bench-glm-rank.json"))
    with outcome.attempt(GLM_RANK, "engine"):
        run(outcome, sys.argv[1:])
    sys.exit(1 if outcome.failures else 0)
