# SPDX-License-Identifier: Apache-2.0
"""The cases that a real cluster is slow to produce. tests/cluster/test_faults.py has the others."""

import json

import pytest

from hostler_operator.health.diagnosis import diagnose


def pod_that_exited(restarts=0, started=False, seconds=3, name="engine", **ended):
    times = {"startedAt": "2026-01-01T00:00:00Z", "finishedAt": f"2026-01-01T00:00:{seconds:02}Z"}
    container = {
        "name": name,
        "state": {"running": {}},
        "lastState": {"terminated": {"exitCode": 1, **times, **ended}},
        "restartCount": restarts,
        "started": started,
    }
    engine = {"name": "engine", "startupProbe": {"periodSeconds": 5, "failureThreshold": 6}}
    spec = {"containers": [{"name": "sidecar"}, engine]}
    return {"metadata": {}, "spec": spec, "status": {"containerStatuses": [container]}}


def report(reason):
    return json.dumps({"version": 7, "reason": reason, "message": "Because.", "addedLater": 1})


@pytest.mark.parametrize(
    ("pod", "reason", "final", "words"),
    [
        (pod_that_exited(message=report("FromANewerEngine")), "FromANewerEngine", True, "Because."),
        (pod_that_exited(message="│ No such option │\n╰──╯"), "EngineCrashed", False, "1: No such option"),
        (pod_that_exited(seconds=36, exitCode=137), "StartupTimedOut", True, "pod.startupTimeout"),
        (pod_that_exited(2, message=report("ModelDownloadFailed")), "ModelDownloadFailed", False, "Because."),
        (pod_that_exited(3, message=report("ModelDownloadFailed")), "ModelDownloadFailed", True, "Because."),
        (
            pod_that_exited(exitCode=139, message="loading\nSegfault\n"),
            "EngineCrashed",
            False,
            "139: Segfault",
        ),
        (pod_that_exited(1, message='{"reason": "cut sh'), "EngineCrashed", True, "status 1"),
        (pod_that_exited(exitCode=0, seconds=31), "StartupTimedOut", True, "pod.startupTimeout"),
        (pod_that_exited(exitCode=0, seconds=3), "EngineCrashed", False, "status 0."),
        (pod_that_exited(2, exitCode=139), "CrashLoop", True, "restarted 2 times"),
        (pod_that_exited(reason="OOMKilled"), "HostOutOfMemory", True, "ran its node out of memory"),
    ],
)
def test_an_exit_is_explained(pod, reason, final, words):
    fault = diagnose(pod, None)
    assert (fault.reason, fault.final, fault.blocked) == (reason, final, False)
    assert words in fault.message


def test_an_exit_is_forgotten_once_the_engine_has_started_again():
    assert diagnose(pod_that_exited(started=True, reason="OOMKilled"), None) is None


@pytest.mark.parametrize(
    ("ended", "sandbox_since", "reason"),
    [
        ({"exitCode": 255, "reason": "Unknown"}, 0, None),
        ({"exitCode": 137, "reason": "ContainerStatusUnknown"}, 0, None),
        ({"exitCode": 0, "reason": "Completed"}, 50, None),
        ({"exitCode": 0, "reason": "Completed"}, 1, "CrashLoop"),
        ({"exitCode": 139, "reason": "Error"}, 50, "CrashLoop"),
        ({"exitCode": 137, "reason": "OOMKilled"}, 50, "HostOutOfMemory"),
    ],
)
def test_an_engine_that_went_down_with_its_node_has_no_fault(ended, sandbox_since, reason):
    pod = pod_that_exited(restarts=2, **ended)
    sandbox = {
        "type": "PodReadyToStartContainers",
        "lastTransitionTime": f"2026-01-01T00:00:{sandbox_since:02}Z",
    }
    pod["status"]["conditions"] = [sandbox]
    assert getattr(diagnose(pod, None), "reason", None) == reason


def test_a_container_that_cannot_start_before_its_driver_only_waits():
    fault = diagnose(pod_that_exited(restarts=2, reason="StartError", message="driver not loaded"), None)
    assert (fault.reason, fault.blocked, fault.final) == ("PodSetupFailed", True, False)


def test_a_failed_pod_that_is_being_replaced_was_not_refused():
    assert diagnose(None, {"type": "Warning", "reason": "RecreatingFailedPod", "message": "It is."}) is None


def test_another_container_that_fails_is_not_taken_for_the_engine():
    fault = diagnose(pod_that_exited(name="own-nvme", message="chown: Read-only file system"), None)
    assert (fault.reason, fault.blocked) == ("PodSetupFailed", True)
    assert fault.message == "own-nvme exited with status 1: chown: Read-only file system"


def test_a_pod_that_the_scheduler_preempts_says_so():
    cause = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": "Made way",
    }
    fault = diagnose({"metadata": {"deletionTimestamp": ""}, "status": {"conditions": [cause]}}, None)
    assert (fault.reason, fault.message) == (
        "PodPreempted",
        "Made way. To prevent it, set pod.priorityClassName.",
    )


def test_a_full_quota_is_a_lack_of_room_and_a_normal_event_is_no_fault():
    assert diagnose(None, {"type": "Warning", "message": "forbidden: exceeded quota: gpus"}).lacks_room
    assert not diagnose(None, {"type": "Warning", "message": "forbidden: violates PodSecurity"}).lacks_room
    assert diagnose(None, {"type": "Normal", "message": "create Pod successful"}) is None
