# SPDX-License-Identifier: Apache-2.0
"""The chart's `defaults.allow`: what a manifest may ask for, of all that reaches beyond its own pods."""

from typing import Annotated

from pydantic import Field

from hostler_api.schema import Schema

Patterns = list[Annotated[str, Field(min_length=1, max_length=1024)]]


class Allowances(Schema):
    """Lists of patterns, where * is any text and a leading ! refuses. The last one that matches decides."""

    model_paths: Patterns = Field(default=[])
    """Folders of a node that a file:// source may read."""
    nvme_paths: Patterns = Field(default=[])
    """Folders of a node for kvCache.nvme.path. Such a pod has an init container that runs as root."""
    host_paths: Patterns = Field(default=[])
    """Paths of hostPath volumes, which a pod may write to."""
    nfs_exports: Patterns = Field(default=[])
    """NFS volumes, as SERVER:PATH."""
    csi_drivers: Patterns = Field(default=[])
    """Drivers of inline CSI volumes."""
    service_accounts: Patterns = Field(default=[])
    """Service accounts that pods may run as."""
    priority_classes: Patterns = Field(default=[])
    """PriorityClasses, with which a pod preempts those of other namespaces."""
    runtime_classes: Patterns = Field(default=[])
    """RuntimeClasses."""
    tolerations: Patterns = Field(
        default=["nvidia.com/*", "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"]
    )
    """Keys of the taints that pods may tolerate."""
    affinity_namespaces: Patterns = Field(default=[])
    """Other namespaces that a pod's affinity may name. Anti-affinity keeps their pods off a node."""
    annotations: Patterns = Field(default=["prometheus.io/*"])
    """Keys of pods' annotations. Some lift AppArmor, join a network or assume a cloud role."""
    env: Patterns = Field(
        default=[
            "*",
            "!NVIDIA_VISIBLE_DEVICES",
            "!NVIDIA_MIG_*",
            "!NVIDIA_IMEX_*",
            "!NVIDIA_MOFED",
            "!NVIDIA_GDS",
            "!NVIDIA_NVSWITCH",
            "!NVIDIA_GDRCOPY",
        ]
    )
    """Names of environment variables. NVIDIA's runtime hands out devices by some."""
    images: Patterns = Field(default=["*"])
    """Images of the engine."""
    secrets: Patterns = Field(default=["*"])
    """Secrets of the deployment's own namespace."""
    gateways: Patterns = Field(default=[])
    """Gateways of other namespaces, as NAMESPACE/NAME."""
