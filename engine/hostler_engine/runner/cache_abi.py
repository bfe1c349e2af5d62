# SPDX-License-Identifier: Apache-2.0
"""All that shapes the bytes of a KV page. Engines that differ in any of it must not share entries."""

import dataclasses
import hashlib
import json
from pathlib import Path

import torch

from hostler_api.reports import EngineReport
from hostler_api.sizing import Sizing
from hostler_engine import models, weights
from hostler_engine.parallel import ParallelContext
from hostler_kernels.compilation import source_digest


def cache_abi(sizing: Sizing, report: EngineReport, parallel: ParallelContext) -> dict[str, str]:
    model, kv_dtype = sizing.model, sizing.config.kv_cache.dtype
    # Sets are sorted, since their order differs between processes.
    description = json.dumps(dataclasses.asdict(model), default=sorted)
    return {
        "weights": str(report.weights),
        "model": hashlib.sha256(description.encode()).hexdigest(),  # rotary settings too
        "dtype": report.dtype,
        "kv_dtype": kv_dtype,
        "layout": hashlib.sha256(repr((sizing.page_regions, sizing.state_regions)).encode()).hexdigest(),
        "rank": f"{parallel.rank} of {parallel.ranks}",
        "device": report.device,
        "torch": torch.__version__,
        "kernels": source_digest(),
        "layers": source_digest(*(Path(package.__file__ or "").parent for package in (models, weights))),
        "routes": " ".join(sorted({f"{route.operator}={route.route}" for route in report.routes})),
    }
