# SPDX-License-Identifier: Apache-2.0
"""The nearest settings that fit. Each one that is offered has been predicted to."""

import math
from collections.abc import Iterator
from typing import Any

from hostler_api.engine_config import EngineConfig
from hostler_api.fit import Fit, Hardware, ModelFacts, predict
from hostler_api.sizing import GPU_SHARE, Sizing, gib

Changes = dict[str, Any]  # values by their path under `spec`

_LEAST_BATCH_SHARE = 16  # below a sixteenth of what was asked, a smaller step frees next to nothing


def shortfall(fit: Fit, hardware: Hardware) -> str:
    budget = fit.budget
    overhead = budget.runtime + budget.row_state + budget.workspace
    device = f"a GPU of {gib(hardware.memory)}" if hardware.is_gpu else f"a limit of {gib(hardware.memory)}"
    return (
        f"It needs {gib(fit.needed)} (weights {gib(budget.weights)}, KV cache {gib(budget.kv_cache)}, "
        f"runtime and workspace {gib(overhead)}), and {device} gives the engine {gib(max(0, budget.total))}."
    )


def remedies(config: EngineConfig, facts: ModelFacts, hardware: Hardware) -> list[str]:
    """Alternatives, for settings that do not fit. The last is always more memory."""
    found = [
        ", ".join(f"{path}: {value}" for path, value in each.items())
        for each in nearest(config, facts, hardware)
    ]
    fit = predict(config, facts, hardware)
    if hardware.is_gpu:
        return [*found, f"a GPU of {math.ceil(fit.needed / GPU_SHARE / 2**30)}Gi"]
    limit = fit.needed + config.kv_cache.dram_bytes
    return [*found, f"resources.limits.memory: {math.ceil(limit / 2**28) * 256}Mi"]


def nearest(config: EngineConfig, facts: ModelFacts, hardware: Hardware) -> list[Changes]:
    """The mildest change of each kind that is enough by itself."""
    fit, sizing = predict(config, facts, hardware), Sizing(config, facts.model, hardware.is_gpu)
    kinds = [
        _smaller_cache(sizing, fit),
        _smaller_steps(sizing),
        _smaller_dram(config, fit),
        _half_precision(),
    ]
    mildest = (
        next(
            (changes for changes in kind if predict(changed(config, changes), facts, hardware).capacity), None
        )
        for kind in kinds
    )
    return [changes for changes in mildest if changes]


def changed(config: EngineConfig, changes: Changes) -> EngineConfig:
    document = config.model_dump(exclude_unset=True)
    for path, value in changes.items():
        *parents, leaf = path.split(".")
        place = document
        for parent in parents:
            place = place.setdefault(parent, {})
        place[leaf] = value
    return EngineConfig.model_validate(document)


def _smaller_cache(sizing: Sizing, fit: Fit) -> Iterator[Changes]:
    if blocks := fit.room_in_blocks:
        config, tokens = sizing.config, blocks * sizing.block_size
        changes = {"kvCache.blocks": blocks} if config.kv_cache.blocks else {}
        yield changes | (
            {"engine.maxModelLen": tokens} if (config.engine.max_model_len or 0) > tokens else {}
        )


def _smaller_steps(sizing: Sizing) -> Iterator[Changes]:
    tokens = sizing.tokens // 2
    while tokens >= max(16, sizing.tokens // _LEAST_BATCH_SHARE):
        yield {"engine.maxBatchTokens": tokens}
        tokens //= 2


def _smaller_dram(config: EngineConfig, fit: Fit) -> Iterator[Changes]:
    mebibytes = (config.kv_cache.dram_bytes - (fit.needed - fit.budget.total)) // 2**20
    if config.kv_cache.dram is not None and mebibytes >= 1:
        yield {"kvCache.dram.size": f"{mebibytes}Mi"}


def _half_precision() -> Iterator[Changes]:
    yield {"engine.dtype": "bfloat16"}
