# SPDX-License-Identifier: Apache-2.0
"""Mixed traffic under seeded faults, for `make soak`. Its name keeps it out of `make test`."""

import random
import time
from contextlib import ExitStack

import pytest

from hack.testcluster.commands import succeeds
from hack.testcluster.node import nodes
from tests.soak.faults import FAULTS, Stage
from tests.soak.lookout import Lookout
from tests.soak.rounds import SECONDS, SEED, check_answers, inject, recover, report
from tests.soak.traffic import Traffic
from tests.soak.workload import Workload
from tests.support.checkpoints import good_and_scrambled, tiny_chat_model
from tests.support.cluster import container_processes
from tests.support.models import smollm2
from tests.support.waiting import eventually

EVERY_KIND = "statefulsets,pods,services,configmaps,controllerrevisions,pvc,pdb,networkpolicies"
EVICTED_SOON = [
    {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"}
    | {"tolerationSeconds": 5}
]

pytestmark = pytest.mark.usefixtures("default_timers")


@pytest.fixture(scope="module")
def folder():
    with good_and_scrambled(smollm2()) as checkpoints:
        root = checkpoints["good"].parent
        tiny_chat_model(root / "tiny")
        (root / "nvme").mkdir()
        for node in nodes():
            node.machine.run("mount", "--types=tmpfs", "--options=size=160m", "nvme", root / "nvme")
        yield root
        for node in nodes():
            succeeds(*node.machine.enter(), "umount", "--lazy", root / "nvme")


@pytest.fixture(scope="module")
def models(privileged_namespace, folder):
    def deploy(name, checkpoint, pod, cache, **spec):
        return privileged_namespace.deploy(
            name,
            model={"source": (folder / checkpoint).as_uri()},
            engine={"dtype": "float32", "maxModelLen": 1024, "maxSequences": 8, **spec.pop("engine", {})},
            kvCache={"blockSize": 32, "blocks": 48, "restore": "Always", **cache},
            qualification={"enabled": True}
            | ({"ceilings": {"bitsPerByte": 1000}} if checkpoint == "tiny" else {}),
            pod=pod,
            **spec,
        )

    on_a_claim = {"dram": {"size": "16Mi"}, "nvme": {"size": "32Mi"}}
    on_the_tmpfs = {"dram": {"size": "32Mi"}, "nvme": {"size": "72Mi", "path": str(folder / "nvme")}}
    drafts = {"speculation": {"method": "NGram"}}
    movable = {"tolerations": EVICTED_SOON}
    on_node1 = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
    return [
        deploy("single", "good", movable, on_the_tmpfs, engine=drafts),
        deploy("group", "tiny", movable, on_a_claim, parallelism={"pipeline": 2, "nodes": 2}),
        # No fault touches its processes or its node, so it must never fail, and lives long enough to leak.
        deploy("spared", "tiny", on_node1, on_a_claim, engine=drafts),
    ]


def is_whole(model):
    status, pods = model.wait_for("Progressing", "Settled", seconds=0), model.children("pods")
    assert status["readyReplicas"] == 1 and "failedRevision" not in status, status
    assert len(pods) == (2 if model.name == "group" else 1), pods
    return all("deletionTimestamp" not in pod["metadata"] for pod in pods) and all(
        pod["status"]["containerStatuses"][0]["ready"] for pod in pods
    )


@pytest.mark.timeout(SECONDS + 3600)
def test_every_answer_is_right_or_an_error_and_nothing_is_left_behind(models, folder, privileged_namespace):
    single, group, _ = models
    real, tiny = Workload(folder / "good", SEED), Workload(folder / "tiny", SEED)
    sources = ((folder / name).as_uri() for name in ("good", "scrambled"))
    stage = Stage(single, group, folder / "nvme", *sources, random.Random(SEED))
    with ExitStack() as stack:
        lookout = stack.enter_context(Lookout(privileged_namespace))
        for model in models:
            model.wait_until_settled()
        traffic = {
            model.name: stack.enter_context(
                Traffic(model.client(), model.name, workload, SEED, clients=2, pause=pause)
            )
            for model, workload, pause in zip(models, (real, tiny, tiny), (2.5, 1, 0.7), strict=True)
        }

        def are_whole():
            return all(map(is_whole, models))

        recover(are_whole, traffic, time.monotonic())
        outages = inject(FAULTS, stage, are_whole, traffic)
    trends = lookout.footprints.trends(least_seconds=SECONDS / 5)
    report(traffic, outages, trends)

    check_answers(traffic)
    assert not traffic["spared"].having("error")
    assert list(lookout.verdicts.values()) == ["Pass"] * (len(models) + stage.edits)
    assert sum(trend.name.startswith("spared") for trend in trends) == 2  # Its server, and its core.
    assert [str(trend) for trend in trends if not trend.is_flat] == []
    assert [len(model.children("statefulsets")) for model in models] == [1, 1, 1]

    for model in models:
        model.delete()
    eventually(lambda: not privileged_namespace.get(EVERY_KIND, "--selector=hostler.dev/deployment"))
    commands = [process.cmdline() for found in container_processes().values() for process in found]
    assert not [command for command in commands if "hostler_engine.core" in command]
