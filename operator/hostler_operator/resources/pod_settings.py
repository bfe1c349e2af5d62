# SPDX-License-Identifier: Apache-2.0
"""A spec's `pod` laid over the chart's defaults."""

from collections.abc import Iterable
from typing import Any

from hostler_api.spec.pod import PodSettings
from hostler_operator import __version__
from hostler_operator.resources.metadata import Manifest

DEFAULT_IMAGE = f"localhost/hostler-engine:{__version__}"
DEFAULT_HELPER_IMAGE = f"localhost/hostler-operator:{__version__}"
_IDENTITIES = {"env": "name", "imagePullSecrets": "name", "volumes": "name", "volumeMounts": "mountPath"}
_MAPS = {"annotations", "labels", "nodeSelector"}


def merge_settings(defaults: PodSettings, own: PodSettings) -> PodSettings:
    """Maps and lists are joined, and the spec wins where both name the same thing."""
    merged: dict[str, Any] = {"image": DEFAULT_IMAGE, **defaults.model_dump(exclude_unset=True)}
    for field, value in own.model_dump(exclude_unset=True).items():
        if field in _IDENTITIES:
            merged[field] = last_of_each([*merged.get(field, []), *value], _IDENTITIES[field])
        elif field in _MAPS:
            merged[field] = merged.get(field, {}) | value
        elif field == "tolerations":
            merged[field] = [*merged.get(field, []), *value]
        else:
            merged[field] = value
    return PodSettings.model_validate(merged)


def last_of_each(items: Iterable[Manifest], identity: str) -> list[Manifest]:
    return list({item[identity]: item for item in items}.values())
