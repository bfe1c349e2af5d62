# SPDX-License-Identifier: Apache-2.0
"""`examples/glm52.yaml`, as far as it goes with no GPU and no download; and every profile's miniature."""

import random
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from hack.testcluster import layout
from hack.testcluster.commands import run
from hack.testcluster.node import Node
from hostler_operator.qualify.evidence import Evidence
from tests.support.cluster import ONE_THREAD, Deployed
from tests.support.deployments import CHECKOUT
from tests.support.miniature import PROFILES, miniature_manifest, miniature_model
from tests.support.waiting import eventually

EXAMPLE = CHECKOUT / "examples/glm52.yaml"
KEY = "profile-key"


@pytest.fixture(scope="module")
def miniatures(privileged_namespace):
    """They all start at once."""
    with tempfile.TemporaryDirectory(dir=layout.HOME) as scratch:
        Path(scratch).chmod(0o755)
        deployed = {}
        for profile in PROFILES:
            document = miniature_manifest(miniature_model(Path(scratch) / profile, profile), profile)
            document["spec"].setdefault("pod", {}).setdefault("env", []).append(ONE_THREAD)
            privileged_namespace.set_secret(document["spec"]["auth"]["secretRef"]["name"], apiKey=KEY)
            privileged_namespace.apply(document)
            deployed[profile] = Deployed(privileged_namespace, document["metadata"]["name"])
        yield deployed
        privileged_namespace.kubectl("delete", "infd", "--all")


@pytest.fixture
def four_gpus():
    Node(2).advertise("nvidia.com/gpu", 4)
    yield
    Node(2).advertise("nvidia.com/gpu", 0)


@pytest.mark.usefixtures("miniatures")  # They start meanwhile.
def test_the_profile_is_accepted_and_takes_no_gpu_before_its_model_is_there(namespace, four_gpus):
    namespace.set_secret("glm52-key", apiKey=KEY)
    namespace.kubectl("apply", "--filename", EXAMPLE)
    model = Deployed(namespace, "glm52")
    revision = eventually(lambda: model.read()["status"]["targetRevision"], 90)
    model.change(resources={"requests": {"memory": "1Gi"}})  # Few hosts have the profile's 200Gi.
    eventually(
        lambda: any(job["metadata"]["name"].endswith("-download") for job in model.children("jobs")), 90
    )
    assert not model.children("statefulsets")

    printed = run(sys.executable, "-m", "hostler_operator", "render", "-f", EXAMPLE, "-n", namespace.name)
    (replica,) = [item for item in yaml.safe_load_all(printed) if item["kind"] == "StatefulSet"]
    assert replica["metadata"]["name"] == f"{revision}-0"
    pod = {"apiVersion": "v1", "kind": "Pod", **replica["spec"]["template"]}
    pod["metadata"]["name"] = "rendered"
    admitted = yaml.safe_load(namespace.apply(pod, "--dry-run=server", "--output=yaml"))
    assert admitted["spec"]["containers"][0]["resources"]["requests"] == {
        "nvidia.com/gpu": "4",
        "memory": "200Gi",
    }
    model.delete()


@pytest.mark.parametrize(
    ("profile", "cacheable"),
    # Two blocks of 64 tokens on each of four ranks under MTP, or one state interval; and the last token.
    [("qwen38-flash-next-v100", 2049), ("deepseek-v4-v100", 2049), ("glm52", 513)],
)
def test_a_miniature_is_qualified_with_its_profiles_cache(miniatures, profile, cacheable, tmp_path):
    miniature = miniatures[profile]
    miniature.wait_for("Qualified", "Qualified")
    print(miniature.hostler("status", "--out", tmp_path / "evidence.json"))
    evidence = Evidence.parse((tmp_path / "evidence.json").read_bytes())
    assert {gate.name for gate in evidence.gates if gate.status == "skipped"} <= {"longPassage"}
    assert "cached" in [item.id for item in evidence.gate("consistency").items]
    miniature.wait_until_settled()
    headers = {"Authorization": f"Bearer {KEY}"}
    report = httpx.get(f"{miniature.url()}/hostler/report", headers=headers, trust_env=False).json()
    assert report["capacity"]["shortestCacheablePrompt"] == cacheable


def test_repeated_prompts_show_an_external_hit_rate(miniatures):
    """Together the prompts are larger than the devices' cache, so each finds its blocks gone."""
    miniature = miniatures["glm52"]
    miniature.wait_until_settled()
    for seed, name in zip([0, 1, 2] * 2, ["GLM-5.2", "local-primary"] * 3, strict=True):
        prompt = random.Random(seed).choices(range(1000, 9000), k=800)
        miniature.client(KEY).completions.create(model=name, prompt=prompt, max_tokens=1)

    print(eventually(miniature.table_with_external_hits, seconds=60))
