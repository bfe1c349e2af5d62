# SPDX-License-Identifier: Apache-2.0
"""Three models share room for one behind one URL. The tests run in order, and no client ever retries."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from hack.testcluster.commands import ClusterError
from hack.testcluster.node import Node
from tests.support.cluster import NO_DRAIN_DELAY, QUESTION, Gateway, active_operator, kill_9
from tests.support.waiting import eventually

DEVICE = "example.com/shared-card"
KEY = "the-key-of-team-red"
SLEEPY = {
    "model": {"cache": {"size": "1Gi"}},
    "autoscaling": {"minReplicas": 0, "maxReplicas": 1, "minResidence": "2s"},
    "resources": {"limits": {DEVICE: 1}},
    "server": NO_DRAIN_DELAY,
}
NOTES = {"role": "system", "content": "You answer briefly. " + "Paris lies on the Seine. " * 20}


@pytest.fixture(scope="module")
def gateway(namespace):
    namespace.set_secret("teams", red=KEY)
    return Gateway.create(namespace, keys=[{"name": "red", "secretRef": {"name": "teams", "key": "red"}}])


@pytest.fixture(scope="module")
def models(namespace, gateway):
    """Only `real` runs the real engine, which the NVMe tier needs."""
    Node(1).advertise(DEVICE, 1)
    tiers = {"blocks": 64, "blockSize": 16, "nvme": {"size": "64Mi"}, "restore": "Always"}
    found = {
        "real": namespace.deploy("real", kvCache=tiers, **SLEEPY),
        "second": namespace.deploy_fake("second", **SLEEPY),
        "third": namespace.deploy_fake("third", **SLEEPY),
    }
    for model in found.values():
        eventually(lambda model=model: model.read()["status"]["currentRevision"], 600)
        model.change(qualification={"enabled": True})  # The fake core would fail any examination.
    gateway.wait_for_models(found, KEY)
    yield found
    Node(1).advertise(DEVICE, 0)


def ask_openai(url, model):
    client = Gateway.client(openai.OpenAI, f"{url}/v1", KEY)
    options = {"model": model, "messages": QUESTION, "max_tokens": 10, "temperature": 0}
    chunks = [chunk for chunk in client.chat.completions.create(**options, stream=True) if chunk.choices]
    return chunks[0].model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def ask_anthropic(url, model):
    client = Gateway.client(anthropic.Anthropic, url, KEY)
    options = {"model": model, "messages": QUESTION, "max_tokens": 10, "extra_body": {"temperature": 0}}
    with client.messages.stream(**options) as stream:
        message = stream.get_final_message()
    return message.model, message.content[0].text


def check(ask, url, model):
    began = time.monotonic()
    answered_by, text = ask(url, model)
    print(f"{ask.__name__} {model}: {text!r} after {time.monotonic() - began:.1f} s")
    assert answered_by == model and "Paris" in text


def awake(models):
    return [name for name, model in models.items() if model.read()["status"]["sleep"]["state"] != "Asleep"]


def test_each_answers_in_turn_and_a_conversation_resumes_from_the_nvme_tier(gateway, models):
    chat = Gateway.client(openai.OpenAI, f"{gateway.url()}/v1", KEY).chat.completions
    options = {"model": "real", "max_tokens": 10, "temperature": 0}
    first = chat.create(messages=[NOTES, *QUESTION], **options)
    first_pod = models["real"].pod()["metadata"]["uid"]
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    for model in ("second", "third"):
        check(ask_anthropic, gateway.url(), model)
        check(ask_openai, gateway.url(), model)
        eventually(lambda model=model: awake(models) == [model])

    reply = {"role": "assistant", "content": first.choices[0].message.content}
    resumed = chat.create(messages=[NOTES, *QUESTION, reply, *QUESTION], **options)
    cached = resumed.usage.prompt_tokens_details.cached_tokens
    print(f"{cached} of {resumed.usage.prompt_tokens} tokens were cached", *models["real"].events("Woken"))
    assert models["real"].pod()["metadata"]["uid"] != first_pod
    assert cached >= first.usage.prompt_tokens // 16 * 16 > 100
    for model in models.values():
        assert len(model.events("ModelCached")) == len(model.events("RevisionCreated")) == 1
        assert model.events("Yielded") and "verdict" not in model.read()["status"]


def test_both_clients_ask_for_all_at_once(gateway, models):
    with ThreadPoolExecutor(6) as pool:
        asks = [(ask, gateway.url(), model) for ask in (ask_openai, ask_anthropic) for model in models]
        for result in [pool.submit(check, *arguments) for arguments in asks]:
            result.result()


def test_replicas_prove_themselves_and_only_the_annotated_path_shows_usage(namespace, gateway):
    for pod in gateway.pods():
        assert "no proof" not in namespace.kubectl("logs", pod["metadata"]["name"])
        admin = httpx.Client(base_url=f"http://{pod['status']['podIP']}:8001", trust_env=False)
        with admin:
            assert admin.get("/metrics", headers={"x-api-key": KEY}).status_code == 401
            assert 'key="red"' in admin.get(pod["metadata"]["annotations"]["prometheus.io/path"]).text


def test_killing_a_gateway_and_the_operator_loses_only_what_passed_through_that_gateway(gateway, models):
    (serving,) = eventually(lambda: len(found := awake(models)) == 1 and found)
    sleeping = "second" if serving == "third" else "third"
    doomed, spared = gateway.pods()

    def stream_through(pod):
        client = Gateway.client(openai.OpenAI, f"{Gateway.url_of(pod)}/v1", KEY)
        options = {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
        return client.completions.create(model=serving, prompt="1 2", **options)

    with ThreadPoolExecutor(3) as pool:
        operator = active_operator()
        streams = [stream_through(pod) for pod in (doomed, spared)]
        lost, kept = (pool.submit(list, stream) for stream in streams)
        held = pool.submit(check, ask_anthropic, Gateway.url_of(spared), sleeping)
        kill_9(doomed)
        kill_9(operator)
        assert lost.exception() is not None
        assert kept.result()[-1].choices[0].finish_reason == "length"
        held.result()
    eventually(lambda: all(pod["status"]["containerStatuses"][0]["ready"] for pod in gateway.pods()))
    check(ask_openai, Gateway.url_of(doomed), sleeping)


def test_a_model_that_cannot_wake_fails_its_request_with_the_reason(gateway, models):
    Node(1).advertise(DEVICE, 0)
    for model in models.values():
        model.change(rollout={"stallTimeout": "3s"}, autoscaling={"scaleDownWindow": "1s"})
    eventually(lambda: not awake(models))
    with pytest.raises(openai.APIError, match=f"real cannot wake. Unschedulable: .*Insufficient {DEVICE}"):
        ask_openai(gateway.url(), "real")
    assert "could not wake" in models["real"].fault("Unschedulable")


def test_a_name_stays_with_the_first_and_an_unknown_one_gets_the_list(namespace, gateway, models):
    late = namespace.deploy("late", replicas=0, model={"names": ["second"]})
    assert "'second' stays with second" in late.fault("NameConflict")
    eventually(lambda: models["second"].events("NameConflict"))
    with pytest.raises(openai.NotFoundError, match="This key may use: real, second, third"):
        ask_openai(gateway.url(), "late")
    print(namespace.kubectl("get", "infg,infd"))


def test_the_api_server_refuses_two_keys_of_one_name(namespace):
    key = {"name": "red", "secretRef": {"name": "teams", "key": "red"}}
    with pytest.raises(ClusterError, match="must not repeat a name"):
        Gateway.create(namespace, "twice", keys=[key, key])
