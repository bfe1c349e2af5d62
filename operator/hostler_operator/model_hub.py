# SPDX-License-Identifier: Apache-2.0
"""What the operator asks a model's source before it stores a revision: its commit, and whether it fits."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hostler_api.checkpoints.admission import Room, check_fit
from hostler_api.checkpoints.headers import Files, read_model, read_tensors
from hostler_api.deployment import DeploymentSpec
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import EngineSettings
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts
from hostler_api.hub.client import COMMIT, HUB, Repository
from hostler_api.hub.source import RemoteFiles, Source
from hostler_api.hub.sources import open_store
from hostler_api.hub.store import Store
from hostler_api.spec.model import ModelSettings

READ_SECONDS = 60
_RESOLVE_SECONDS = 5
_CACHE_SIZE = 64
_read_lock = asyncio.Lock()  # Each read may take a third of the operator's memory.
_facts_cache: dict[tuple[str, str, str, bool, str], ModelFacts] = {}  # A commit never changes.
_log = logging.getLogger(__name__)


def trusted_repository(model: ModelSettings, chart_mirror: str | None, seconds: float) -> Repository | None:
    """Returns the model's repository with a deadline, if it is on the hub or on the chart's mirror.

    The operator calls no address that a manifest gives it.
    """
    if model.scheme != "hf" or model.mirror not in (None, chart_mirror):
        return None
    return Repository(
        model.location,
        endpoint=chart_mirror or HUB,
        sends_token=False,
        deadline=time.monotonic() + seconds,
        follows_plain_redirects=False,
    )


async def trusted_store(model: ModelSettings, credentials: Mapping[str, str]) -> Source:
    """Opens a store that the chart lets the operator call. It gets none of the operator's credentials."""
    settings = {**model.model_copy(update={"endpoint": model.store_origin}).store_variables, **credentials}
    # The first call imports a library, which would hold up the event loop.
    return await asyncio.to_thread(open_store, model.source, settings, uses_profiles=False, deadline=0)


async def resolve_commit(
    model: ModelSettings, chart_mirror: str | None, store: Source | None = None
) -> str | None:
    """Returns the commit that `model.revision` names, so that all pods of a revision load the same weights.

    It returns None where the hub will not say. The engine then resolves the branch, and reports any fault.
    """
    if model.scheme != "oci" and COMMIT.fullmatch(model.revision or ""):
        return model.revision
    if (repository := store or trusted_repository(model, chart_mirror, _RESOLVE_SECONDS)) is None:
        return None
    try:
        return await asyncio.to_thread(_with_deadline(repository, _RESOLVE_SECONDS).commit_of, model.revision)
    except (HostlerError, OSError) as error:
        _log.info("Cannot pin %s to a commit: %s", model.source, error)
        return None


async def memory_refusal(
    config: EngineConfig,
    spec: DeploymentSpec,
    *,
    commit: str | None,
    chart_mirror: str | None,
    gpu_memory: int | None,
    store: Source | None = None,
) -> HostlerError | None:
    """Returns why the model cannot fit. None means that it may, or that too little is known."""
    repository = store or trusted_repository(spec.model, chart_mirror, READ_SECONDS)
    if repository is None or commit is None or spec.runtime != "Hostler":
        return None
    facts = await _cached_facts(repository, commit, config.engine)
    if facts is None:
        return None
    try:
        await asyncio.to_thread(check_fit, config, facts, Room.of(spec.resources, gpu_memory))
    except HostlerError as error:
        return error
    return None


def read_facts(files: Files, hf_overrides: Mapping[str, Any], *, with_headers: bool) -> ModelFacts:
    """Reads a model without judging its tensors, since a stored refusal would outlast an engine upgrade."""
    return ModelFacts.of(read_model(files, hf_overrides), read_tensors(files) if with_headers else {})


def _with_deadline(repository: Source, seconds: float) -> Source:
    return replace(repository, deadline=time.monotonic() + seconds)


def _asker(repository: Source) -> str:
    """Stands for the server and the credentials, so that what one Secret has read is told to no other."""
    if isinstance(repository, Store):
        return hashlib.sha256(json.dumps(dict(repository.settings)).encode()).hexdigest()
    return repository.endpoint if isinstance(repository, Repository) else ""


async def _cached_facts(repository: Source, commit: str, engine: EngineSettings) -> ModelFacts | None:
    with_headers = engine.load_format != "Dummy"
    overrides = engine.hf_overrides
    key = _asker(repository), repository.name, commit, with_headers, json.dumps(overrides, sort_keys=True)
    if key in _facts_cache:
        return _facts_cache[key]
    try:
        async with _read_lock:
            if key not in _facts_cache:  # Another deployment may have read it meanwhile.
                # The wait for the lock does not count against the deadline.
                files = RemoteFiles(_with_deadline(repository, READ_SECONDS), commit)
                _facts_cache[key] = await asyncio.to_thread(
                    read_facts, files, overrides, with_headers=with_headers
                )
    except (HostlerError, OSError) as error:  # The Job or the engine reports what is wrong.
        _log.info("The fit of %s is unknown: %s", repository.name, str(error)[:500])
        return None
    if len(_facts_cache) > _CACHE_SIZE:
        del _facts_cache[next(iter(_facts_cache))]
    return _facts_cache[key]
