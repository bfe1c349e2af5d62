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
from hostler_operator.fit.reading import Repository, read_facts, trusted_hub

READ_SECONDS = 20
_REMEMBERED = 64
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
    if facts is None:
        return None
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
    options = "; ".join(await asyncio.to_thread(remedies, config, facts, hardware))  # It makes many plans.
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
    if key not in _facts:
        try:
            async with asyncio.timeout(READ_SECONDS), httpx.AsyncClient(timeout=READ_SECONDS) as client:
                facts = await read_facts(Repository(client, hub, name, commit), with_headers=with_headers)
        except (
            HostlerError,
            OSError,
        ) as error:  # even an unsupported model: the engine may be newer than we are
            _log.info("The fit of %s is unknown: %s", name, str(error) or "the hub is slow")
            return None
        if len(_facts) >= _REMEMBERED:
            del _facts[next(iter(_facts))]
        _facts[key] = facts
    return _facts[key]
