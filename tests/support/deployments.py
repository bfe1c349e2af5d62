# SPDX-License-Identifier: Apache-2.0
"""Manifests for tests, and the bad ones that the CLI and the API server must both refuse."""

import copy
from pathlib import Path

from hostler_api.deployment import InferenceDeployment
from hostler_operator.manifests import parse

CHECKOUT = Path(__file__).resolve().parents[2]
SMOLLM2_SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        both_maps = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_maps else value
    return result


def manifest(name="demo", **spec):
    return {
        "apiVersion": "hostler.dev/v1alpha1",
        "kind": "InferenceDeployment",
        "metadata": {"name": name},
        "spec": merged({"model": {"source": SMOLLM2_SOURCE}}, spec),
    }


def deployment(name="demo", **spec):
    return parse(InferenceDeployment, manifest(name, **spec), "The test's manifest")


def _memory(limit):
    return {"limits": {"memory": limit}}


def _gpus(count, name="nvidia.com/gpu", **layout):
    return {"resources": {"limits": {name: count}}, "parallelism": layout}


def spread(key, when="DoNotSchedule", **more):
    return {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": when, **more}


def _claims(*claims, **resources):
    return manifest(pod={"resourceClaims": list(claims)}, resources=resources)


GPU_CLAIM = {"name": "gpu", "resourceClaimTemplateName": "one-gpu"}
_TWO_NODES = {"parallelism": {"pipeline": 2, "nodes": 2}}
_SPLIT_CACHE = {"parallelism": {"tensor": 4, "decodeContext": 2}, "engine": {"maxModelLen": 4096}}
_KEY = {"name": "keys", "key": "key"}
VLLM = {"runtime": "VLLM", "pod": {"image": "vllm:1"}}
_ON_A_CLAIM = {"source": "pvc://models/a"}

# The field that the refusal must name, and a manifest with that fault alone.
BAD_MANIFESTS = [
    ("metadata.name", manifest("glm-5.2")),
    ("metadata.name", manifest("a" * 41)),
    ("metadata.name", manifest("7b")),
    ("spec.resources.claimedGpus", _claims(GPU_CLAIM)),
    ("spec.resources.claimedGpus", _claims(claimedGpus=1)),
    ("spec.resources.claimedGpus", _claims(GPU_CLAIM, claimedGpus=2)),
    ("spec.resources.claimedGpus", _claims(GPU_CLAIM, claimedGpus=1, limits={"nvidia.com/gpu": 1})),
    ("spec.resources.claimedGpus", _claims({"name": "gpu", "resourceClaimName": "shared"}, claimedGpus=1)),
    ("spec.pod.resourceClaims", _claims(GPU_CLAIM, GPU_CLAIM, claimedGpus=1)),
    ("spec.pod.resourceClaims[0].resourceClaimTemplateName", _claims({"name": "gpu"}, claimedGpus=0)),
    ("spec.pod.topologySpreadConstraints", manifest(pod={"topologySpreadConstraints": [spread("a")] * 2})),
    (
        "spec.pod.topologySpreadConstraints[0].minDomains",
        manifest(pod={"topologySpreadConstraints": [spread("a", "ScheduleAnyway", minDomains=2)]}),
    ),
    ("spec.pod.queueName", manifest(pod={"queueName": "two words"})),
    ("spec.rollout.batchSize", manifest(rollout={"batchSize": 0})),
    ("spec.rollout.pauses[0].percent", manifest(rollout={"pauses": [{"percent": 100, "duration": "1m"}]})),
    ("spec.rollout.pauses", manifest(rollout={"pauses": [{"percent": 50, "duration": "1m"}] * 2})),
    ("spec.replica", manifest(replica=2)),
    ("spec.replicas", manifest(replicas=-1)),
    ("spec.replicas", manifest(replicas="2")),
    ("spec.autoscaling.maxReplicas", manifest(autoscaling={})),
    ("spec.autoscaling.maxReplicas", manifest(autoscaling={"minReplicas": 3, "maxReplicas": 2})),
    ("spec.autoscaling.minReplicas", manifest(autoscaling={"minReplicas": 0, "maxReplicas": 2})),
    ("spec.routing.gateway.hostnames[0]", manifest(routing={"gateway": {"name": "a", "hostnames": ["a b"]}})),
    ("spec.kv_cache", manifest(kv_cache={})),
    ("spec.engine.kernels.onlineBits", manifest(engine={"kernels": {"onlineBits": 4}})),
    ("spec.engine.speculation.minDepth", manifest(engine={"speculation": {"method": "MTP", "minDepth": 4}})),
    (
        "spec.engine.speculation.draftHead",
        manifest(engine={"speculation": {"method": "NGram", "draftHead": "FP8"}}),
    ),
    ("spec.kvCache.dtype", manifest(kvCache={"dtype": "int8"})),
    ("spec.engine.maxModelLength", manifest(engine={"maxModelLength": 4096})),
    ("spec.engine.hfOverrides", manifest(engine={"hfOverrides": '{"rope_theta": 5}'})),
    ("spec.server.chatTemplate", manifest(server={"chatTemplate": "/etc/chat.jinja"})),
    ("spec.engine.dtype", manifest(engine={"dtype": "half"})),
    ("spec.model.source", manifest(model={"source": None})),
    ("spec.model.source", manifest(model={"source": "Qwen/Qwen3-8B"})),
    ("spec.model.source", manifest(model={"source": "hf://a/b\n"})),
    ("spec.model.source", manifest(model={"source": "https://huggingface.co/Qwen/Qwen3-8B"})),
    ("metadata.labels", manifest() | {"metadata": {"name": "demo", "labels": {"two words": "a"}}}),
    ("spec.pod.image", manifest(pod={"image": "engine:1\xa0"})),
    ("spec.resources.limits.memory", manifest(resources=_memory(2**63))),
    ("spec.model.source", manifest(model={"source": "pvc://models/../etc"})),
    ("spec.model.source", manifest(model={"source": "s3://models/../a"})),
    ("spec.model.source", manifest(model={"source": "oci://registry.test"})),
    ("spec.model.revision", manifest(model={"source": "s3://models/a", "revision": "main"})),
    ("spec.model.revision", manifest(model={"source": "oci://registry.test/a:v1", "revision": "v2"})),
    ("spec.model.region", manifest(model={"source": "oci://registry.test/a", "region": "eu-west-1"})),
    ("spec.model.endpoint", manifest(model={"source": "s3://models/a", "endpoint": "https://me:pw@s3.test"})),
    ("spec.model.credentialsSecretRef", manifest(model={"credentialsSecretRef": {"name": "store"}})),
    ("spec.model.source", manifest(model={"source": "file://relative"})),
    ("spec.model.revision", manifest(model={**_ON_A_CLAIM, "revision": "main"})),
    ("spec.model.tokenSecretRef", manifest(model={**_ON_A_CLAIM, "tokenSecretRef": _KEY})),
    ("spec.model.mirror", manifest(model={**_ON_A_CLAIM, "mirror": "https://mirror.example.com"})),
    ("spec.model.names", manifest(model={"names": ["a", "a"]})),
    ("spec.model.cache.size", manifest(model={"cache": {"size": 400}})),
    ("spec.model.cache.size", manifest(model={"cache": {}})),
    ("spec.model.cache.size", manifest(model={"cache": {"size": "1Gi", "claimName": "a"}})),
    (
        "spec.model.cache.reclaimPolicy",
        manifest(model={"cache": {"claimName": "a", "reclaimPolicy": "Delete"}}),
    ),
    ("spec.resources.limits.memory", manifest(resources=_memory("16GB"))),
    ("spec.resources.limits.cpu", manifest(resources={"limits": {"cpu": 0.5}})),
    ("spec.resources.limits.cpu", manifest(resources={"limits": {"cpu": -1}})),
    ("spec.resources.requests", manifest(resources={"requests": {"memory": "2049Mi"}, **_memory("2Gi")})),
    ("spec.resources.limits", manifest(resources={"requests": {"nvidia.com/gpu": 1}})),
    ("spec.resources.limits", manifest(resources={"limits": {"nvidia.com/gpu": 2}})),
    ("spec.resources.limits", manifest(**_gpus(2, tensor=4))),
    ("spec.resources.limits", manifest(**_gpus(8, tensor=4, pipeline=2, nodes=2))),
    ("spec.resources.limits", manifest(**VLLM, **_gpus(4, tensor=2))),
    ("spec.resources.limits", manifest(**_gpus(2, "nvidia.com/mig-3g.40gb", tensor=2))),
    ("spec.parallelism.tensor", manifest(parallelism={"tensor": 0})),
    ("spec.parallelism.decodeContext", manifest(parallelism={"tensor": 4, "decodeContext": 3})),
    ("spec.parallelism.nodes", manifest(parallelism={"tensor": 4, "nodes": 3})),
    ("spec.parallelism.nodes", manifest(**VLLM, **_TWO_NODES)),
    ("spec.model.cache.accessMode", manifest(**_TWO_NODES, model={"cache": {"size": "1Gi"}})),
    ("spec.kvCache.blocks", manifest(**_SPLIT_CACHE, kvCache={"blocks": 31})),
    (
        "spec.kvCache.dram.size",
        manifest(**_TWO_NODES, kvCache={"dram": {"size": "15361Mi"}}, resources=_memory("8Gi")),
    ),
    ("metadata.nameSpace", manifest() | {"metadata": {"name": "demo", "nameSpace": "prod"}}),
    ("spec.resources.limits", manifest(resources={"limits": {"nvidia.com/mig-1g.10gb": "500m"}})),
    (
        "spec.resources.limits",
        manifest(resources={"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpu.shared": 1}}),
    ),
    ("spec.resources.limits", manifest(resources={"limits": {"amd.com/gpu": 1}})),
    ("spec.resources.limits", manifest(resources={"limits": {"gpu": 1}})),
    ("spec.resources.requests", manifest(resources={"requests": {"mem": "4Gi"}})),
    ("spec.resources.limits", manifest(resources=_memory("512m"))),
    ("spec.pod.labels", manifest(pod={"labels": {"team": "two words"}})),
    ("spec.pod.tolerations[0].value", manifest(pod={"tolerations": [{"operator": "Exists", "value": "x"}]})),
    ("spec.pod.volumes", manifest(pod={"volumes": [{"name": "data", "emptyDir": {}}] * 2})),
    ("spec.pod.volumeMounts", manifest(pod={"volumeMounts": [{"name": "a", "mountPath": "/etc/hostler"}]})),
    ("spec.qualification.floors.arithmetic", manifest(qualification={"floors": {"arithmetic": 2}})),
    ("spec.kvCache.blockSize", manifest(kvCache={"blockSize": 48})),
    ("spec.kvCache.blocks", manifest(kvCache={"blocks": 63}, engine={"maxModelLen": 4096})),
    ("spec.kvCache.dram.size", manifest(kvCache={"dram": {"size": "512m"}})),
    ("spec.kvCache.dram.size", manifest(kvCache={"dram": {"size": "7681Mi"}}, resources=_memory("8Gi"))),
    ("spec.kvCache.dram.size", manifest(kvCache={"nvme": {"size": "1Gi"}}, resources=_memory("767Mi"))),
    ("spec.kvCache.nvme.path", manifest(kvCache={"nvme": {"size": "1Gi", "path": "/mnt/../etc"}})),
    (
        "spec.kvCache.nvme.path",
        manifest(kvCache={"nvme": {"size": "1Gi", "path": "/mnt", "storageClassName": "fast"}}),
    ),
    ("spec.restartPolicy.window", manifest(restartPolicy={"window": "30 minutes"})),
    ("spec.pod.image", manifest(runtime="VLLM")),
    ("spec.vllm", manifest(vllm={"args": ["--enforce-eager"]})),
    ("spec.vllm.args", manifest(**VLLM, vllm={"args": ["--api_key=secret"]})),
    ("spec.vllm.args", manifest(**VLLM, vllm={"args": ["--port", "1"]})),
    ("spec.vllm.args", manifest(**VLLM, vllm={"args": ["--hf-token=secret"]})),
    ("spec.vllm.args", manifest(**VLLM, vllm={"args": ["--ssl-certfile", "/a"]})),
    ("spec.model.names", manifest(**VLLM, model={"names": ["a", "--trust-remote-code"]})),
    ("spec.vllm.lmcacheArgs", manifest(**VLLM, vllm={"lmcacheArgs": ["--chunk-size=512"]})),
    ("spec.engine.kernels", manifest(**VLLM, engine={"kernels": {"disable": ["a"]}})),
    ("spec.kvCache.restore", manifest(**VLLM, kvCache={"restore": "Auto"})),
    ("spec.server.maxQueue", manifest(**VLLM, server={"maxQueue": 1})),
    ("spec.server.toolSyntax", manifest(**VLLM, server={"toolSyntax": "Auto"})),
    ("spec.auth.secretRef", manifest(auth={})),
    ("spec.pod.runAsUser", manifest(pod={"runAsUser": 0})),
    ("spec.pod.labels", manifest(pod={"labels": {"hostler.dev/serving": "true"}})),
    ("spec.pod.tolerations[0].effects", manifest(pod={"tolerations": [{"effects": "NoSchedule"}]})),
    ("spec.pod.env[0].value", manifest(pod={"env": [{"name": "A", "value": 1}]})),
    (
        "spec.pod.env[0].valueFrom",
        manifest(pod={"env": [{"name": "A", "value": "1", "valueFrom": {"secretKeyRef": _KEY}}]}),
    ),
    ("spec.pod.env[0].valueFrom", manifest(pod={"env": [{"name": "A", "valueFrom": {}}]})),
    ("spec.pod.volumes[0].name", manifest(pod={"volumes": [{"name": "data"}]})),
    ("spec.pod.volumes[0].name", manifest(pod={"volumes": [{"name": "hostler-tmp", "emptyDir": {}}]})),
    (
        "spec.pod.volumeMounts[0].name",
        manifest(pod={"volumeMounts": [{"name": "hostler-model", "mountPath": "/writable"}]}),
    ),
    (
        "spec.pod.volumes[0].nfs.path",
        manifest(pod={"volumes": [{"name": "a", "nfs": {"server": "nas", "path": "/models/../home"}}]}),
    ),
]

# Each is as near as can be to one of the bad ones.
GOOD_MANIFESTS = [
    manifest(model={"source": "s3://models/a", "revision": "1" * 40, "endpoint": "http://s3.test:8333"}),
    manifest(model={"source": "oci://registry.test:5000/team/a", "revision": f"sha256:{'1' * 64}"}),
    manifest(rollout={"batchSize": 4, "pauses": [{"percent": at, "duration": "1m"} for at in range(1, 9)]}),
    _claims({"name": "nic", "resourceClaimName": "shared"}, limits={"nvidia.com/gpu": 1}),
    manifest("a" * 40),
    manifest(replicas=0, engine=None),
    manifest(engine={"hfOverrides": {"a": {"b": [0.5]}}}, server={"defaultChatTemplateKwargs": {"c": False}}),
    manifest(engine={"speculation": {"method": "None"}}),
    manifest(**VLLM, engine={"speculation": {"method": "MTP"}}, server={"chatTemplate": "{{ messages }}"}),
    manifest(**_gpus("4", tensor=4, pipeline=2, nodes=2)),
    manifest(**VLLM, **_gpus(4, tensor=2, pipeline=2)),
    manifest(**_TWO_NODES, model={"cache": {"size": "1Gi", "accessMode": "ReadWriteMany"}}),
    manifest(**_TWO_NODES, model={"cache": {"claimName": "a"}}),
    manifest(**_TWO_NODES, kvCache={"dram": {"size": "15Gi"}}, resources=_memory("8Gi")),
    manifest(**_SPLIT_CACHE, kvCache={"blocks": 32}),
    manifest(**VLLM, resources={"limits": {"nvidia.com/gpu": 4}}, vllm={"args": ["--model-impl=vllm"]}),
    manifest(autoscaling={"minReplicas": 2, "maxReplicas": 2}),
    manifest(autoscaling={"minReplicas": 0, "maxReplicas": 1}, model={"cache": {"size": "1Gi"}}),
    manifest(model={"source": "pvc://models"}),
    manifest(model={"cache": {"claimName": "a", "accessMode": "ReadWriteOnce"}}),
    manifest(model={"source": "file:///mnt/.models/my model/"}),
    manifest(resources={"requests": {"memory": "2048Mi", "cpu": "0.5"}, **_memory("2Gi")}),
    manifest(resources={"requests": {"nvidia.com/gpu": "1"}, "limits": {"nvidia.com/gpu": 1}}),
    manifest(resources={"limits": {"hugepages-2Mi": "1Gi", "rdma/hca": 1, "nvidia.com/gpu": 0}}),
    manifest(kvCache={"blocks": 64}, engine={"maxModelLen": 4096}),
    manifest(kvCache={"dram": {"size": "7680Mi"}}, resources=_memory(2**33)),
    manifest(kvCache={"nvme": {"size": "1Gi"}}, resources=_memory("768Mi")),
    manifest(kvCache={"dram": {"size": "1Ti"}}),
    manifest(pod={"volumes": [{"name": "data", "emptyDir": {}}]}),
]
