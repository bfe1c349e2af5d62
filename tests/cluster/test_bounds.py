# SPDX-License-Identifier: Apache-2.0
"""Bounds hold a first revision, which has no baseline, and a revision that already serves."""

import pytest

from tests.support.checkpoints import on_every_node, tiny_chat_model
from tests.support.cluster import NO_DRAIN_DELAY
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def model(privileged_namespace):
    with on_every_node() as scratch:
        source = tiny_chat_model(scratch / "random").as_uri()
        deployed = privileged_namespace.deploy(
            "bounded",
            model={"source": source},
            qualification={"enabled": True},
            resources={"requests": {"cpu": "500m"}},
            server=NO_DRAIN_DELAY,
        )

        def has_verdict():
            status = deployed.read()["status"]
            assert "verdict" in status, status["conditions"]
            return True

        eventually(has_verdict)
        yield deployed
        deployed.delete()


def test_a_first_revision_of_random_weights_takes_no_traffic(model):
    status = model.read()["status"]
    assert (status["verdict"]["outcome"], status["readyReplicas"]) == ("Fail", 0)
    assert "over the default of ceilings.bitsPerByte" in model.message("Qualified", "QualificationFailed")
    assert "hostler.dev/serving" not in model.pod()["metadata"]["labels"]


def test_a_floor_that_is_added_while_a_revision_serves_is_judged_and_stops_nothing(model):
    pod = model.pod()["metadata"]["uid"]
    model.change(qualification={"ceilings": {"bitsPerByte": 1000}})
    assert model.wait_until_settled()["verdict"]["outcome"] == "Pass"

    model.change(qualification={"floors": {"arithmetic": 1}})
    status = model.wait_for("Qualified", "QualificationFailed", seconds=30)
    assert "is under floors.arithmetic, 1" in status["verdict"]["message"]
    assert (status["reason"], status["readyReplicas"]) == ("QualificationFailed", 1)

    # This floor is on a gate that has not run.
    model.change(qualification={"needles": {"tokens": [256]}, "floors": {"arithmetic": None, "needles": 1}})
    assert "0 is under floors.needles, 1" in model.message("Qualified", "QualificationFailed")

    model.change(qualification={"floors": None})
    assert model.wait_for("Qualified", "Qualified")["reason"] == "Serving"
    assert model.pod()["metadata"]["uid"] == pod
