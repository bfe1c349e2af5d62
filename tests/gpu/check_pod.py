# SPDX-License-Identifier: Apache-2.0
"""The CUDA image in real Kubernetes, with one real GPU. `make test-gpu-pod` runs it.

The tests run in order, and the first five share one deployment. Every pod is held to the `restricted` level.
"""

import random
import re
import shutil
import time
from datetime import datetime

import httpx
import openai
import pytest
import yaml

from benchmarks.cases import CASES
from benchmarks.checkpoints import write_nvfp4
from hack.testcluster import images, layout, lifecycle
from hack.testcluster.device_plugin import nvidia_inventory
from hack.testcluster.node import Node
from tests.support.cluster import OPERATOR, Deployed, Gateway, Namespace, eventually, install_chart
from tests.support.deployments import CHECKOUT, manifest, merged
from tests.support.miniature import glm_miniature_for_one_gpu
from tests.support.models import smollm2

GPU = "nvidia.com/gpu"
PATIENCE = 240
PROMPT = random.Random(0).choices(range(1000, 9000), k=1000)
TOKENS_IN_WHOLE_BLOCKS = 960
WAKE_SECONDS = 20

pytestmark = pytest.mark.timeout(900, func_only=True)


@pytest.fixture(scope="module")
def namespace():
    smollm2()  # The mirror serves it from this machine's cache.
    inventory = nvidia_inventory()
    lifecycle.up(node_count=1)
    try:
        Node(1).plug_in(GPU, inventory | {"cards": inventory["cards"][:1]})
        images.build_and_load(images.GPU_TARGETS)
        OPERATOR.create("restricted")
        install_chart(timers={}, defaults={"pod": {"image": images.CUDA_IMAGE}})
        yield Namespace("models").create("restricted")
    finally:
        lifecycle.down()


@pytest.fixture(scope="module")
def model(namespace):
    example = yaml.safe_load((CHECKOUT / "examples/smollm2.yaml").read_text())
    # With a stated number of blocks, it leaves most of the card to whatever else runs on this machine.
    tiers = {"blocks": 1024, "dram": {"size": "256Mi"}, "nvme": {"size": "1Gi"}, "restore": "Always"}
    namespace.apply(merged(example, {"spec": {"resources": {"limits": {GPU: 1}}, "kvCache": tiers}}))
    return settled(Deployed(namespace, "smollm2"))


def settled(model):
    """Waits until the latest spec serves. GPU time is dear, so a fault ends the wait."""

    def check():
        document = model.read()
        assert document["status"]["observedGeneration"] == document["metadata"]["generation"]
        conditions = {item["type"]: item for item in document["status"]["conditions"]}
        if conditions["Degraded"]["status"] == "True" and conditions["Degraded"]["reason"] != "Unschedulable":
            pytest.fail(model.hostler("status"), pytrace=False)
        assert conditions["Progressing"]["reason"] == "Settled", conditions
        return True

    eventually(check, PATIENCE)
    model.wait_until_settled()
    return model


def served_on_kernels_and_graphs(model, key="none"):
    """Returns the engine's report."""
    model.wait_for("Qualified", "Qualified", seconds=0)
    print(model.hostler("status"))
    headers = {"Authorization": f"Bearer {key}"}
    report = httpx.get(f"{model.url()}/hostler/report", headers=headers, trust_env=False).json()
    print(report["device"], sorted({route["route"] for route in report["routes"]}))
    assert report["device"] != "cpu"
    assert "reference" not in {route["route"] for route in report["routes"]}
    assert report["fallbacks"] == {}
    assert report["graphSizes"][-1] >= report["capacity"]["maxSequences"]
    assert model.metric("hostler_compilations_after_warmup_total") == 0
    return report


def complete(model):
    answer = model.client().completions.create(model=model.name, prompt=PROMPT, max_tokens=4, temperature=0)
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens


def test_smollm2_qualifies_and_streams_a_right_answer(model):
    served_on_kernels_and_graphs(model)
    answer = model.ask()
    print(answer)
    assert answer.startswith("The capital of France is Paris.")
    assert model.namespace.kubectl("exec", model.pod()["metadata"]["name"], "--", "id", "-u").strip() != "0"
    assert 0 < model.metric("hostler_gpu_memory_used_bytes") <= model.metric("hostler_gpu_memory_total_bytes")


def test_a_setting_rolls_out_on_the_one_card(model):
    before = model.read()["status"]["currentRevision"]
    model.change(engine={"maxSequences": 8})
    assert settled(model).read()["status"]["currentRevision"] != before
    assert served_on_kernels_and_graphs(model)["capacity"]["maxSequences"] == 8
    assert any("no room" in message for message in model.events("ReplicaStopped"))
    assert "Paris" in model.ask()


def test_kill_9_of_the_core_is_mended_inside_the_container(model):
    model.kill_engine()
    eventually(lambda: model.metric("hostler_engine_restarts_total") == 1, PATIENCE)
    eventually(lambda: "Paris" in model.ask(), PATIENCE)
    assert model.pod()["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_next_pod_hits_the_nvme_tier(model):
    cold, cached = eventually(lambda: complete(model))
    assert cached == 0
    old = model.pod()["metadata"]
    model.namespace.remove("pod", old["name"])
    eventually(lambda: model.pod()["metadata"]["uid"] != old["uid"], PATIENCE)
    assert eventually(lambda: complete(model), PATIENCE) == (cold, TOKENS_IN_WHOLE_BLOCKS)
    eventually(lambda: model.metric("vllm:external_prefix_cache_hits_total") == TOKENS_IN_WHOLE_BLOCKS)


def test_kubectl_shows_the_hit_rate(model):
    print(eventually(model.table_with_external_hits, seconds=90))


def test_the_glm_miniature_qualifies_on_one_rank(namespace):
    namespace.kubectl("delete", "infd", "--all")
    folder = layout.STATE / "miniature"
    folder.mkdir()
    document = glm_miniature_for_one_gpu(folder)
    namespace.claim_folder("miniature", folder)
    document["spec"]["model"]["source"] = "pvc://miniature/model"
    namespace.set_secret("glm52-key", apiKey="profile-key")
    namespace.apply(document)
    report = served_on_kernels_and_graphs(settled(Deployed(namespace, "glm52")), key="profile-key")
    assert report["capacity"]["draftDepth"] == 3


def compiled_files(model):
    """All that the engine keeps in the model cache, with the time at which each file was written."""
    command = 'find "$HOSTLER_CACHE_DIR" -type f -printf "%p %T@\\n"'
    listing = model.namespace.kubectl("exec", model.pod()["metadata"]["name"], "--", "sh", "-c", command)
    return set(listing.splitlines())


def print_timeline(model, began):
    """The pod's conditions, which have whole seconds, and the engine's log, from the request on."""
    pod = model.pod()
    steps = [(pod["metadata"]["creationTimestamp"], "The pod is created")]
    steps += [
        (item["lastTransitionTime"], f"The pod is {item['type']}") for item in pod["status"]["conditions"]
    ]
    steps.append((model.read()["status"]["sleep"]["since"], "The operator sees it serve"))
    log = model.namespace.kubectl("logs", pod["metadata"]["name"], "--timestamps")
    steps += re.findall(r"^(\d{4}-\S+) (.*)", log, re.MULTILINE)
    for seconds, text in sorted((datetime.fromisoformat(at).timestamp() - began, text) for at, text in steps):
        print(f"{seconds:5.1f} s  {text[:150]}")


def test_a_sleeping_model_of_17_gb_wakes_within_20_seconds(namespace):
    namespace.kubectl("delete", "infd", "--all")
    folder = layout.STATE / "sleeper"
    write_nvfp4(folder / "model", CASES["moe-nvfp4"].config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2() / name, folder / "model" / name)
    assert sum(path.stat().st_size for path in folder.glob("model/*.safetensors")) > 17e9
    namespace.claim_folder("sleeper", folder)
    gateway = Gateway.create(namespace)
    spec = {
        "model": {"source": "pvc://sleeper/model", "cache": {"size": "2Gi"}},
        "resources": {"limits": {GPU: 1}},
        "engine": {"maxModelLen": 8192},
        "kvCache": {"blocks": 1024, "nvme": {"size": "1Gi"}, "restore": "Always"},
        "qualification": {"enabled": False},  # Its weights are random.
        "autoscaling": {"minReplicas": 0, "maxReplicas": 1},
    }
    namespace.apply(manifest("sleeper", **spec))
    model = settled(Deployed(namespace, "sleeper"))
    gateway.wait_for_models(["sleeper"])
    client = Gateway.client(openai.OpenAI, f"{gateway.url()}/v1")

    def first_token():
        """Returns when it came, and how many tokens of the prompt were cached."""
        options = {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
        stream = client.completions.create(model=model.name, prompt=PROMPT, **options)
        chunks = [(time.time(), chunk) for chunk in stream]
        return chunks[0][0], chunks[-1][1].usage.prompt_tokens_details.cached_tokens

    assert first_token()[1] == 0
    compiled = compiled_files(model)
    model.change(autoscaling={"scaleDownWindow": "1s"})
    eventually(lambda: not model.children("pods"), PATIENCE)
    model.change(autoscaling={"scaleDownWindow": "10m"})
    model.wait_for("Ready", "Asleep", PATIENCE)

    began = time.time()
    arrived, cached = first_token()
    print(f"The first token came after {arrived - began:.1f} s, with {cached} tokens cached.")
    model.wait_for("Ready", "Serving", PATIENCE)
    print_timeline(model, began)
    assert compiled and compiled_files(model) == compiled
    assert cached == TOKENS_IN_WHOLE_BLOCKS
    assert arrived - began < WAKE_SECONDS
