# SPDX-License-Identifier: Apache-2.0
import pytest

from hack.generated import CHART
from hostler_api.defaults import AllowLists, Defaults
from hostler_operator.manifests import read_defaults, read_deployments
from hostler_operator.policy import access_of, is_allowed, pod_refusal
from hostler_operator.resources.rendering import render_objects
from hostler_operator.rollout.children import is_running
from tests.support.deployments import CHECKOUT, deployment, spread

KEY = {"name": "keys", "key": "key"}
KUEUE_PRIORITY = "kueue.x-k8s.io/priority-class"
NOTHING = {name: [] for name in AllowLists().model_dump()}


def refusal(spec, **defaults):
    spec, defaults = deployment(**spec).spec, Defaults.model_validate(defaults)
    return pod_refusal(spec, defaults, "ours") or access_of(spec.model_dump(), defaults, "ours").route_refusal


def volume(**source):
    return {"pod": {"volumes": [{"name": "data", **source}]}}


def claiming(**source):
    return {"pod": {"resourceClaims": [{"name": "nic", **source}]}, "resources": {"claimedGpus": 0}}


def apart_from(**term):
    terms = [{"topologyKey": "kubernetes.io/hostname", **term}]
    return {
        "pod": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
    }


CLOSED = [
    ("modelPaths", "/srv/a", {"model": {"source": "file:///srv/a/"}}),
    ("nvmePaths", "/mnt", {"kvCache": {"nvme": {"size": "1Gi", "path": "/mnt"}}}),
    ("hostPaths", "/srv", volume(hostPath={"path": "/srv"})),
    ("nfsExports", "nas:/", volume(nfs={"server": "nas", "path": "/"})),
    ("csiDrivers", "s3", volume(csi={"driver": "s3"})),
    ("serviceAccounts", "hostler", {"pod": {"serviceAccountName": "hostler"}}),
    ("priorityClasses", "urgent", {"pod": {"priorityClassName": "urgent"}}),
    ("runtimeClasses", "runc", {"pod": {"runtimeClassName": "runc"}}),
    ("schedulers", "volcano", {"pod": {"schedulerName": "volcano"}}),
    ("resourceClaims", "theirs", claiming(resourceClaimName="theirs")),
    ("priorityClasses", "urgent", {"pod": {"queueName": "a", "labels": {KUEUE_PRIORITY: "urgent"}}}),
    ("tolerations", "control", {"pod": {"tolerations": [{"key": "control"}]}}),
    ("tolerations", "*", {"pod": {"tolerations": [{"operator": "Exists"}]}}),
    ("affinityNamespaces", "theirs", apart_from(namespaces=["ours", "theirs"])),
    ("affinityNamespaces", "*", apart_from(namespaceSelector={})),
    ("annotations", "example.com/role", {"pod": {"annotations": {"example.com/role": "admin"}}}),
    ("env", "NVIDIA_VISIBLE_DEVICES", {"pod": {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}}),
    ("env", "NVIDIA_MOFED", {"pod": {"env": [{"name": "NVIDIA_MOFED", "value": "enabled"}]}}),
    (
        "gateways",
        "edge/a",
        {"routing": {"gateway": {"name": "a", "namespace": "edge", "allowUnauthenticated": True}}},
    ),
]
OPEN = [
    ("claimTemplates", "one-nic", claiming(resourceClaimTemplateName="one-nic")),
    ("queues", "batch", {"pod": {"queueName": "batch"}}),
    ("queues", "batch", {"pod": {"labels": {"kueue.x-k8s.io/queue-name": "batch"}}}),
    ("topologyKeys", "rack", {"pod": {"topologySpreadConstraints": [spread("rack")]}}),
    ("images", "mine:1", {"pod": {"image": "mine:1"}}),
    ("secrets", "keys", {"auth": {"secretRef": KEY}}),
    ("secrets", "keys", {"model": {"tokenSecretRef": KEY}}),
    ("secrets", "keys", {"model": {"source": "s3://models/a", "credentialsSecretRef": {"name": "keys"}}}),
    ("secrets", "keys", {"pod": {"imagePullSecrets": [{"name": "keys"}]}}),
    ("secrets", "keys", {"pod": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": KEY}}]}}),
    ("secrets", "keys", volume(secret={"secretName": "keys"})),
]


@pytest.mark.parametrize(("allowance", "value", "spec"), CLOSED)
def test_what_reaches_beyond_the_namespace_needs_its_value(allowance, value, spec):
    assert f"{value!r} is not in the chart's defaults.allow.{allowance}." in refusal(spec)
    assert refusal(spec, allow={allowance: [value]}) is None


@pytest.mark.parametrize(("allowance", "value", "spec"), OPEN)
def test_what_stays_inside_it_can_be_closed(allowance, value, spec):
    assert refusal(spec) is None
    assert f"defaults.allow.{allowance}" in refusal(spec, allow={allowance: ["*", f"!{value}"]})


def test_a_priority_in_the_charts_queue_needs_its_allowance():
    spec, pod = {"pod": {"labels": {KUEUE_PRIORITY: "urgent"}}}, {"queueName": "shared"}
    assert "'urgent' is not in the chart's defaults.allow.priorityClasses." in refusal(spec, pod=pod)
    assert refusal(spec, pod=pod, allow={"priorityClasses": ["urgent"], "queues": []}) is None


def test_every_allowance_is_tested_and_is_the_charts():
    assert {row[0] for row in CLOSED + OPEN} == NOTHING.keys() - {"modelStores"}  # It refuses no manifest.
    assert (
        read_defaults(CHART / "values.yaml").allow.model_dump(exclude_unset=True) == AllowLists().model_dump()
    )


@pytest.mark.parametrize(
    ("value", "patterns", "allowed"),
    [
        ("/srv/models/a/b", ["/srv/models/*"], True),
        ("/srv/models-private", ["/srv/models", "/srv/models/*"], False),
        ("/mnt/nvme/theirs", ["/mnt/nvme"], False),
        ("[::1]:/a", ["[::1]:/*"], True),
        ("a", ["?"], False),
        ("a", ["!a", "*"], True),
        ("*", ["*", "!control"], False),
    ],
)
def test_patterns(value, patterns, allowed):
    assert is_allowed(value, patterns) == allowed


def test_a_toleration_of_the_charts_unlocks_only_itself():
    charts = [
        {"key": "dedicated", "value": "inference"},
        {"operator": "Exists", "effect": "PreferNoSchedule"},
    ]
    assert refusal({"pod": {"tolerations": charts}}, pod={"tolerations": charts}) is None
    for wider in ({"key": "dedicated", "value": "payments"}, {"operator": "Exists"}):
        assert "allow.tolerations" in refusal({"pod": {"tolerations": [wider]}}, pod={"tolerations": charts})


def test_an_allowed_path_may_end_in_a_slash():
    spec = {"kvCache": {"nvme": {"size": "1Gi", "path": "/mnt/nvme/"}}}
    assert refusal(spec, allow={"nvmePaths": ["/mnt/nvme/"]}) is None
    assert refusal(spec, allow={"nvmePaths": ["*", "!/mnt/nvme/"]})


def test_the_charts_own_settings_need_no_allowance_but_its_volumes_keep_their_mounts():
    pod = volume(hostPath={"path": "/srv"})["pod"] | {"priorityClassName": "high"}
    assert refusal({"pod": {"priorityClassName": "high"}}, pod=pod, allow=NOTHING) is None
    assert "hostPaths" in refusal(volume(hostPath={"path": "/srv"}), pod=pod)
    assert "hostPaths" in refusal({"pod": {"volumeMounts": [{"name": "data", "mountPath": "/a"}]}}, pod=pod)


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_need_no_allowance(path):
    assert pod_refusal(read_deployments(path)[0].spec, Defaults(), "default") is None


def test_a_service_account_reaches_every_pod_without_its_token():
    spec = {
        "pod": {"serviceAccountName": "a"},
        "model": {"cache": {"size": "1Gi"}},
        "routing": {"policy": "Prefix"},
    }
    objects = render_objects(deployment(**spec), Defaults(), "ours")
    pods = [item["spec"]["template"]["spec"] for item in objects if "template" in item.get("spec", {})]
    assert [(pod["serviceAccountName"], pod["automountServiceAccountToken"]) for pod in pods] == [
        ("a", False)
    ] * 3


def test_a_pod_with_its_nodes_address_is_never_called():
    pod = {"metadata": {}, "spec": {}, "status": {"podIP": "192.0.2.1"}}
    assert is_running(pod) and not is_running(pod | {"spec": {"hostNetwork": True}})
