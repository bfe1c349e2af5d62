# SPDX-License-Identifier: Apache-2.0
# A model that is small enough for a CPU. To use a GPU, add `nvidia.com/gpu: 1` to the limits.
apiVersion: hostler.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  engine:
    maxModelLen: 2048
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {memory: 4Gi}
