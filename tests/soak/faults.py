# SPDX-License-Identifier: Apache-2.0
"""The faults. Each returns once its cause has ended; mending what it broke is left to Hostler."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

import psutil

from hack.testcluster.commands import run, succeeds
from hack.testcluster.machine import CONTROL
from hack.testcluster.node import Node
from tests.support.cluster import Deployed, active_operator, eventually, kill_9, processes_of


@dataclass
class Stage:
    single: Deployed
    """One pod with both tiers, on either node."""
    group: Deployed
    """One replica of two pods."""
    nvme: Path
    """A small tmpfs on each node."""
    good: str
    scrambled: str
    dice: Random
    edits: int = 0

    def disk(self):
        """The tmpfs of the single pod's node, as the host reaches it."""
        node = Node.named(self.single.pod()["spec"]["nodeName"])
        return node.machine.root / self.nvme.relative_to("/")

    def entries(self):
        slot = self.single.pod()["metadata"]["labels"]["hostler.dev/slot"]
        return sorted(self.disk().glob(f"*/{self.single.name}-{slot}/**/*.data"))


def _kill_core(pod):
    (core,) = [process for name, process in processes_of(pod) if name == "core"]
    core.kill()
    psutil.wait_procs([core], timeout=30)


def kill_the_engine(stage):
    _kill_core(stage.single.pod())


def kill_a_rank(stage):
    _kill_core(stage.dice.choice(stage.group.pods()))


def kill_a_pod(stage):
    model = stage.dice.choice([stage.single, stage.group])
    kill_9(pod := stage.dice.choice(model.pods()))
    model.namespace.remove("pod", pod["metadata"]["name"], "--now")


def kill_the_operator(stage):
    kill_9(active_operator())


def stop_a_kubelet(stage):
    """Until the node is given up, and its pods are evicted."""
    Node(2).stop_kubelet()
    try:
        run("kubectl", "wait", "--for=condition=Ready=Unknown", "node/node2", "--timeout=2m")
        time.sleep(stage.dice.uniform(5, 20))
    finally:
        Node(2).start_kubelet()
    run("kubectl", "wait", "--for=condition=Ready", "node/node2", "--timeout=2m")


def restart_the_api_server(stage):
    CONTROL.restart("kube-apiserver", after_seconds=stage.dice.uniform(0, 20))
    eventually(lambda: succeeds("kubectl", "get", "--raw=/readyz"))
    # A real one loses its lease and restarts. Ours would watch again so late that it took the nodes for lost.
    CONTROL.restart("kube-controller-manager")


def fill_the_nvme_volume(stage):
    """Then does what the manual asks for: frees the disk, and deletes the pod."""
    filler = stage.disk() / "filler"

    def is_reported():
        for entry in stage.entries():  # Else the tier would make room for each write by itself.
            entry.unlink(missing_ok=True)
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        return stage.single.metric("hostler_cache_tier_failures_total")

    try:
        eventually(is_reported)
    finally:
        filler.unlink()
    stage.single.namespace.remove("pod", stage.single.pod()["metadata"]["name"])


def damage_cache_files(stage):
    """Then kills the engine, since only a new one has to read them, and waits until that has met one."""
    before = stage.single.metric("hostler_cache_tier_rejected_total")
    eventually(lambda: len(stage.entries()) >= 8)
    for entry in stage.entries():
        with contextlib.suppress(FileNotFoundError), entry.open("r+b") as file:
            place = stage.dice.randrange(entry.stat().st_size)
            match stage.dice.randrange(8):
                case 0:
                    entry.unlink()
                case 1:
                    file.truncate(place)
                case _:
                    file.seek(place)
                    file.write(stage.dice.randbytes(64))
    kill_the_engine(stage)
    eventually(lambda: stage.single.metric("hostler_cache_tier_rejected_total") > before)


def edit_the_spec_mid_rollout(stage):
    """To scrambled weights, and while those are judged to a good change. The operator dies meanwhile."""
    stage.edits += 1
    stage.single.change(model={"source": stage.scrambled}, server={"maxQueue": 100 + stage.edits})
    stage.single.wait_for("Qualified", "Qualifying")
    kill_the_operator(stage)
    time.sleep(stage.dice.uniform(0, 60))
    stage.single.change(model={"source": stage.good})


FAULTS = [
    *(kill_the_engine, kill_a_rank, kill_a_pod, kill_the_operator, stop_a_kubelet, restart_the_api_server),
    *(fill_the_nvme_volume, damage_cache_files, edit_the_spec_mid_rollout),
]
