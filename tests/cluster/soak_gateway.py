# SPDX-License-Identifier: Apache-2.0
"""Teams and intruders at a gateway under seeded faults, while models swap and roll out, for `make soak`."""

import random
import time
from contextlib import ExitStack

import openai
import pytest

from hack.testcluster.node import Node
from tests.soak.gateway_faults import FAULTS, Stage
from tests.soak.intruders import Intruders
from tests.soak.lookout import Lookout
from tests.soak.rounds import RECOVERY_SECONDS, SECONDS, SEED, check_answers, inject, recover, report
from tests.soak.traffic import Traffic
from tests.soak.workload import Workload
from tests.support.checkpoints import on_every_node, tiny_chat_model
from tests.support.cluster import Gateway
from tests.support.waiting import eventually

SHARED, OWN = "example.com/shared-card", "example.com/own-card"
KEYS = {name: f"the-key-of-{name}" for name in ("red", "blue", "resident")}

pytestmark = pytest.mark.usefixtures("default_timers")


def key_of(name):
    return {"secretRef": {"name": name, "key": "keys"}}


@pytest.fixture(scope="module")
def folder():
    """The models differ, so that an answer from the wrong one is a wrong answer."""
    with on_every_node() as root:
        for number, name in enumerate(KEYS):
            tiny_chat_model(root / name, intermediate_size=64 + 32 * number)
        yield root


@pytest.fixture(scope="module")
def gateway(privileged_namespace):
    for name, key in KEYS.items():
        privileged_namespace.set_secret(name, keys=key)
    return Gateway.create(privileged_namespace, keys=[{"name": name, **key_of(name)} for name in KEYS])


@pytest.fixture(scope="module")
def models(privileged_namespace, folder, gateway):
    def deploy(name, device, model=None, **spec):
        return privileged_namespace.deploy(
            name,
            model={"source": (folder / name).as_uri(), **(model or {})},
            auth=key_of(name),
            engine={"dtype": "float32", "maxSequences": 8, "speculation": {"method": "NGram"}},
            kvCache={"blockSize": 32, "blocks": 48, "restore": "Always", "nvme": {"size": "32Mi"}},
            qualification={"enabled": True, "ceilings": {"bitsPerByte": 1000}},
            resources={"limits": {device: 1}},
            **spec,
        )

    Node(1).advertise(SHARED, 1)
    Node(2).advertise(OWN, 1)
    sleepy = {
        "model": {"cache": {"size": "1Gi"}},
        "autoscaling": {"minReplicas": 0, "maxReplicas": 1, "minResidence": "10s", "yieldAfter": "10s"},
    }
    yield [deploy("red", SHARED, **sleepy), deploy("blue", SHARED, **sleepy), deploy("resident", OWN)]
    Node(1).advertise(SHARED, 0)
    Node(2).advertise(OWN, 0)


def is_current(model):
    document = model.read()
    status = document["status"]
    assert status["observedGeneration"] == document["metadata"]["generation"]
    assert "failedRevision" not in status and status["currentRevision"] == status["specRevision"], status
    return True


@pytest.mark.timeout(SECONDS + 3600)
def test_each_team_gets_right_answers_and_nobody_else_gets_any(models, gateway, folder, privileged_namespace):
    *sleepers, resident = models
    intruders = Intruders(gateway, models, KEYS, random.Random(SEED))
    stage = Stage(gateway, sleepers, resident, KEYS, intruders, random.Random(SEED))

    def are_whole():
        containers = [item for pod in gateway.pods() for item in pod["status"]["containerStatuses"]]
        return all(map(is_current, models)) and [item["ready"] for item in containers] == [True, True]

    with ExitStack() as stack:
        lookout = stack.enter_context(Lookout(privileged_namespace))
        eventually(are_whole, RECOVERY_SECONDS)
        stack.enter_context(intruders)
        traffic = {}
        for name, key in KEYS.items():
            gateway.wait_for_models([name], key)
            client = Gateway.client(openai.OpenAI, f"{gateway.url()}/v1", key)
            clients = Traffic(client, name, Workload(folder / name, SEED), SEED, clients=2, pause=1)
            traffic[name] = stack.enter_context(clients)
        recover(are_whole, traffic, time.monotonic())
        outages = inject(FAULTS, stage, are_whole, traffic)
    trends = lookout.footprints.trends(least_seconds=360)  # A woken engine goes before it has settled.
    report(traffic, outages, trends)
    print("Intruders were refused", dict(intruders.refusals))

    check_answers(traffic)
    assert intruders.served == []
    assert intruders.refusals.keys() == {"gateway", "gateway's pod", "service", "pod"}
    assert set(lookout.verdicts.values()) == {"Pass"}
    assert all(model.events("Yielded") for model in sleepers)
    assert trends, "No process lived for long enough to show a leak. Raise MINUTES."
    assert [str(trend) for trend in trends if not trend.is_flat] == []
