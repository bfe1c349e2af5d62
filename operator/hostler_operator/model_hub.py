# SPDX-License-Identifier: Apache-2.0
"""The hub that the operator may ask about a model, and the commit that a branch names there today."""

import logging
import re
from urllib.parse import quote

import httpx

from hostler_api.spec.model import ModelSpec
from hostler_operator.http_clients import certificates

HUB = "https://huggingface.co"
_COMMIT = re.compile("[0-9a-f]{40}")
_log = logging.getLogger(__name__)


def trusted_hub(model: ModelSpec, chart_mirror: str | None) -> str | None:
    """Where the operator may ask about a model. It calls no address that a manifest gives it."""
    if model.scheme != "hf" or model.mirror not in (None, chart_mirror):
        return None
    return (chart_mirror or HUB).rstrip("/")


async def resolve_commit(model: ModelSpec, chart_mirror: str | None) -> str | None:
    """So that all pods of a revision load the same weights.

    None where the hub will not say. The engine then resolves the branch, and reports any fault.
    """
    revision = model.revision or "main"
    if _COMMIT.fullmatch(revision):
        return revision
    if (hub := trusted_hub(model, chart_mirror)) is None:
        return None
    url = f"{hub}/api/models/{model.location}/revision/{quote(revision, safe='')}"
    try:
        async with httpx.AsyncClient(timeout=5, verify=certificates()) as client:
            commit = (await client.get(url)).raise_for_status().json()["sha"]
        return commit if _COMMIT.fullmatch(commit) else None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, KeyError, TypeError) as error:
        _log.info("Cannot pin %s to a commit: %s", model.source, type(error).__name__)
        return None
