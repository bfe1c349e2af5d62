# SPDX-License-Identifier: Apache-2.0
"""Judges `hostler tune` on a GPU, with real weights. Without `-m gpu`, the checks run on a simulated one.

The GPU's results stay in build/tune, from where a run that was cut off goes on.
"""

import asyncio
import json
import math
import os
from statistics import fmean
from types import SimpleNamespace

import pynvml
import pytest
import yaml

from hostler_api.checkpoints.advice import apply_changes
from hostler_api.fit import Hardware, predict
from hostler_operator.cli import app
from hostler_operator.commands import tune_machine
from hostler_operator.commands.local_engine import plan_launch
from hostler_operator.commands.start_output import StartOutput
from hostler_operator.qualify.suite import Suite
from hostler_operator.tune.goal import Objective
from hostler_operator.tune.state import State
from hostler_operator.tune.trials import describe_changes, key_of
from hostler_operator.tune.workload import PRESETS
from tests.support.deployments import CHECKOUT, deployment, manifest, merged
from tests.support.models import smollm2
from tests.support.simulated_gpu import H100, SimulatedGPU

BUDGET_SECONDS = 900
CONTEXT = 8192
POOR = {"engine.maxSequences": 1, "engine.maxBatchTokens": 128}


def by_hand(chunk, depth, **more):
    drafts = {"engine.speculation": {"method": "NGram", "depth": depth} if depth else {"method": "None"}}
    others = {f"engine.{field}": value for field, value in more.items()}
    return {"engine.maxSequences": 4, "engine.maxBatchTokens": chunk, **drafts, **others}


BY_HAND = [by_hand(8192, 0), by_hand(1024, 7), by_hand(4096, 15), by_hand(8192, 31, pacePrefill=False)]


@pytest.fixture(params=["simulated", pytest.param("GPU", marks=pytest.mark.gpu)])
def site(request, tmp_path, monkeypatch):
    spec = {"resources": {"limits": {"nvidia.com/gpu": 1}}, "engine": {"maxModelLen": CONTEXT}}
    if request.param == "simulated":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(
            tune_machine, "LocalMachine", lambda config, *_: SimulatedGPU(config, noise=0.005)
        )
        return SimpleNamespace(spec=spec, folder=tmp_path, memory=H100.memory)
    folder = CHECKOUT / "build/tune"
    folder.mkdir(parents=True, exist_ok=True)
    pynvml.nvmlInit()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
    return SimpleNamespace(
        spec=spec | {"model": {"source": f"file://{smollm2()}"}}, folder=folder, memory=memory
    )


def spec_with(site, changes):
    spec = merged({}, site.spec)
    apply_changes(spec, changes)
    return spec


def machine_for(spec):
    parsed = deployment(**spec)
    launch = plan_launch(parsed, os.environ)
    suite = Suite(parsed.spec.qualification)
    output = StartOutput(is_verbose=False)
    return tune_machine.LocalMachine(launch.config, parsed.spec, launch.environment, suite, output)


def tune(site, name, changes, *options):
    file = site.folder / f"{name}.yaml"
    file.write_text(yaml.safe_dump(manifest(**spec_with(site, changes))))
    command = ["tune", "-f", file, "--out", site.folder / f"{name}-tuned.yaml", f"--budget={BUDGET_SECONDS}s"]
    assert app([*map(str, command), *options], standalone_mode=False) == 0
    return State(site.folder / f"{name}-tuned-tuning/state")


def speed_of(site, changes):
    """Times the agent preset in a start that no search has seen."""
    file = site.folder / "speeds.json"
    speeds = json.loads(file.read_text()) if file.exists() else {}

    async def measure():
        workload = PRESETS["agent"].within(CONTEXT)
        async with machine_for(site.spec).start(changes) as engine:
            await engine.warm_up(workload, workload.clients, 60)
            return fmean([(await engine.run_round(number, 60)).speed(Objective.SPEED) for number in range(5)])

    if key_of(changes) not in speeds:
        speeds[key_of(changes)] = asyncio.run(measure())
        file.write_text(json.dumps(speeds))
    print(f"{speeds[key_of(changes)]:,.1f} tokens/s with {describe_changes(changes)}")
    return speeds[key_of(changes)]


def test_a_poor_manifest_comes_within_5_percent_of_the_best_by_hand(site):
    state = tune(site, "poor", POOR)
    assert sum(trial.seconds for trial in state.trials()) <= BUDGET_SECONDS
    best = max(speed_of(site, changes) for changes in BY_HAND)
    assert speed_of(site, POOR | state.outcome().winner) >= 0.95 * best


def test_the_best_manifest_yields_no_gain(site):
    known = [*BY_HAND, POOR | tune(site, "poor", POOR).outcome().winner]
    best = max(known, key=lambda changes: speed_of(site, changes))
    assert tune(site, "best", best).outcome().winner == {}


def test_a_faster_lossy_cache_that_fails_the_gates_is_not_chosen(site):
    """With room for few sequences, a cache of four bits serves three times as many at once."""
    changes = {"engine.maxSequences": 128, "engine.maxBatchTokens": 2048}
    machine = machine_for(spec_with(site, changes))
    planned = predict(machine.config, machine.model_facts(), Hardware(site.memory, is_gpu=True)).budget
    changes["engine.gpuMemoryUtilization"] = (
        math.ceil(1000 * (planned.outside_cache + 2**30 * 3 // 2) / site.memory) / 1000
    )
    options = [
        "--lossy=nvfp4",
        "--workload=batch",
        "--prompt-tokens=3000",
        "--output-tokens=400",
        "--budget=7m",
    ]
    state = tune(site, "lossy", changes, *options)
    start, *others = state.trials()
    lossy = next(trial for trial in others if trial.changes.get("kvCache.dtype") == "nvfp4")
    ours, theirs = (trial.rounds[0].speed(Objective.THROUGHPUT) for trial in (lossy, start))
    assert (ours > theirs, lossy.passed) == (True, False)
    assert "kvCache.dtype" not in state.outcome().winner
    assert "fails the gates" in (site.folder / "lossy-tuned-tuning/report.md").read_text()
