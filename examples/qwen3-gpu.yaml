# SPDX-License-Identifier: Apache-2.0
# A GPU deployment for coding agents: API keys, cache tiers, and a download that outlives its pod.
# First: kubectl create secret generic qwen3-keys --from-literal=keys="$(openssl rand -hex 24)"
apiVersion: hostler.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: qwen3
spec:
  model:
    source: hf://Qwen/Qwen3-8B
    names: [Qwen3-8B, local-primary]
    cache: {size: 40Gi}
  resources:
    limits: {nvidia.com/gpu: 1, memory: 64Gi}
  engine:
    maxModelLen: 32768
  kvCache:
    dram: {size: 32Gi}
    nvme: {size: 200Gi}
  restartPolicy: {maxRestarts: 5, window: 30m}
  auth:
    secretRef: {name: qwen3-keys, key: keys}
