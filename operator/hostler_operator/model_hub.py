# SPDX-License-Identifier: Apache-2.0
"""Pins a revision to the commit that its branch names today, so that all its pods load the same weights."""

import logging
import re
from urllib.parse import quote

import httpx

from hostler_api.spec.model import ModelSpec
from hostler_operator.fit.model_files import trusted_hub
from hostler_operator.qualify.server import certificates

_COMMIT = re.compile("[0-9a-f]{40}")
_log = logging.getLogger(__name__)


async def resolve_commit(model: ModelSpec, chart_mirror: str | None) -> str | None:
    """None where the hub will not say. The engine then resolves the branch, and reports any fault."""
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
