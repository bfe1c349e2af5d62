# SPDX-License-Identifier: Apache-2.0
"""The operator's check. The engine's own budget is final, so this refuses only what certainly cannot fit."""

import asyncio
import logging
from dataclasses import replace

import httpx

from hostler_api.deployment import DeploymentSpec
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.quantity import to_bytes
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing
from hostler_operator.fit.advice import host_shortfall, remedies, shortfall
from hostler_operator.fit.model_files import Repository
from hostler_operator.fit.reading import read_facts
from hostler_operator.model_hub import trusted_hub

READ_SECONDS = 20
MOST_TENSORS = 300_000
_REMEMBERED = 64
_reading = asyncio.Lock()  # Each read may take a third of the operator's memory.
_facts: dict[tuple[str, str, str, bool], ModelFacts] = {}  # a commit never changes
_log = logging.getLogger(__name__)


async def refusal(
    config: EngineConfig,
    spec: DeploymentSpec,
    *,
    commit: str | None,
    chart_mirror: str | None,
    gpu_memory: int | None,
) -> HostlerError | None:
    """None if it may fit, and also if the model or the device's memory is unknown."""
    hub = trusted_hub(spec.model, chart_mirror)
    if hub is None or commit is None or spec.runtime != "Hostler":
        return None
    facts = await _read(hub, spec.model.location, commit, config.engine.load_format != "Dummy")
    return None if facts is None else await asyncio.to_thread(_misfit, config, spec, facts, gpu_memory)


def _misfit(
    config: EngineConfig, spec: DeploymentSpec, facts: ModelFacts, gpu_memory: int | None
) -> HostlerError | None:
    try:
        facts = replace(facts, model=facts.model.speculating(config.engine.speculation))
        facts.check_layout(config.parallelism)
        Sizing(config, facts.model, spec.resources.has_gpu)
    except HostlerError as error:
        return error
    if spec.resources.has_gpu and (
        cause := host_shortfall(config, facts, spec.resources.limits.get("memory"))
    ):
        return HostlerError(Reason.HOST_OUT_OF_MEMORY, cause)
    hardware = hardware_of(spec, gpu_memory)
    if hardware is None or predict(config, facts, hardware, at_best=True).capacity:
        return None
    options = "; ".join(remedies(config, facts, hardware))
    cause = shortfall(predict(config, facts, hardware), hardware, config.parallelism.ranks)
    message = f"{cause} Any one of these would fit: {options}."
    return HostlerError(Reason.INSUFFICIENT_MEMORY, message)


def hardware_of(spec: DeploymentSpec, gpu_memory: int | None) -> Hardware | None:
    if spec.resources.has_gpu:
        return Hardware(gpu_memory, is_gpu=True) if gpu_memory else None
    limit = spec.resources.limits.get("memory")
    return Hardware(to_bytes(limit), is_gpu=False) if limit else None


async def _read(hub: str, name: str, commit: str, with_headers: bool) -> ModelFacts | None:
    key = hub, name, commit, with_headers
    if key in _facts:
        return _facts[key]
    try:
        async with _reading, asyncio.timeout(READ_SECONDS):
            if key not in _facts:  # or it was read meanwhile
                async with httpx.AsyncClient(timeout=READ_SECONDS) as client:
                    files = Repository(client, hub, name, commit)
                    _facts[key] = await read_facts(
                        files, with_headers=with_headers, most_tensors=MOST_TENSORS
                    )
    except (HostlerError, OSError) as error:  # even an unsupported model: the engine may be newer than we are
        _log.info("The fit of %s is unknown: %s", name, str(error)[:500] or "the hub is slow")
        return None
    if len(_facts) > _REMEMBERED:
        del _facts[next(iter(_facts))]
    return _facts[key]
