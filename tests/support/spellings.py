# SPDX-License-Identifier: Apache-2.0
"""One manifest as people and their tools write it. kubectl and `hostler` must read each form alike."""

import json

from tests.support.deployments import manifest

CLEAN = """\
apiVersion: hostler.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: demo
spec:
  replicas: 2
  model:
    source: pvc://models/a
  resources:
    limits: {cpu: 2, memory: 200Gi}
    requests: {cpu: 2, memory: 150G}
  kvCache:
    dram: {size: 125000000000}
  qualification:
    tolerances: {consistency: 0.001}
  pod:
    env:
      - {name: TEXT, value: "a\\tb \\U0001F40E"}
      - {name: TIME, value: "12:30"}
      - {name: DAY, value: "2026-01-02T03:04:05Z"}
"""
MEANING = manifest(
    replicas=2,
    model={"source": "pvc://models/a"},
    resources={"limits": {"cpu": 2, "memory": "200Gi"}, "requests": {"cpu": 2, "memory": "150G"}},
    kvCache={"dram": {"size": 125 * 10**9}},
    qualification={"tolerances": {"consistency": 0.001}},
    pod={
        "env": [
            {"name": "TEXT", "value": "a\tb \U0001f40e"},
            {"name": "TIME", "value": "12:30"},
            {"name": "DAY", "value": "2026-01-02T03:04:05Z"},
        ]
    },
)
_OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"


def edited(*changes):
    text = CLEAN
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text.encode()


SAME = {
    "clean": edited(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "tabs": edited("\\t", "\t", "replicas: 2", "replicas:\t2\t# two", "cpu: 2, ", "cpu: 2,\t"),
    "comments and documents": f"# é\n---\n{_OTHER}---\n# nothing\n--- # ours\n{CLEAN}...\n---\n".encode(),
    "joined files": f"\ufeff{_OTHER}---\n\ufeff{CLEAN}".encode(),
    "anchors": edited("limits: {", "limits: &most {", "requests: {cpu: 2,", "requests: {<<: *most,"),
    "numbers": edited("0.001", "1e-3", "125000000000", "125e9", "replicas: 2", "replicas: 2.0"),
    "digit groups": edited("125000000000", "125_000_000_000", "replicas: 2", "replicas: 0o2"),
    "unquoted times": edited('"12:30"', "12:30", '"2026-01-02T03:04:05Z"', "2026-01-02T03:04:05Z"),
    "empty fields": edited("  replicas: 2\n", "  replicas: 2\n  engine:\n  server: ~\n"),
    "JSON with tabs": json.dumps(MEANING, indent="\t").encode("utf-8-sig"),
    "a List": json.dumps({"apiVersion": "v1", "kind": "List", "items": [MEANING]}).encode(),
}

# Both refuse these. The words are those of `hostler`.
REFUSED = {
    "is the text '2'; leave the quotes out": edited("replicas: 2", 'replicas: "2"'),
    "env[1].value: must be text, but reads as 1230; put it in quotes": edited('"12:30"', "1230"),
    "env[1].value: must be text, but reads as false": edited('"12:30"', "n"),
    "write 200Gi for powers of 1024, or 200G for powers of 1000": edited("200Gi", "200 GB"),
    "give a unit": edited("125000000000", "125"),
    'Write `source: "hf://Qwen/Qwen3-8B"` and `revision: "v2"`': edited(
        "pvc://models/a", "https://huggingface.co/Qwen/Qwen3-8B/tree/v2"
    ),
    "indent with spaces, not tabs": edited("  replicas", "\treplicas"),
    "\\xa0replicas: unknown field": edited("  replicas", "  \xa0replicas"),
    "*most must come after all of &most": edited("requests: {cpu: 2,", "requests: {<<: *most,"),
    "a {{ template }} left unfilled": edited("replicas: 2", "replicas: {{ .Values.replicas }}"),
    "metadata.labels.version: must be text": edited("name: demo\n", "name: demo\n  labels: {version: 2}\n"),
    "line 1 is not UTF-8": b"note: \xe9\n" + edited(),
    "finite number": edited("0.001", ".inf"),
}
