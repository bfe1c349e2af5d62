# SPDX-License-Identifier: Apache-2.0
"""What a started worker says about itself: its routes, the replica's report, and its cache's ABI."""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import torch

import hostler_api
import hostler_engine
from hostler_api.engine_settings import KernelSettings
from hostler_api.models.spec import ModelSpec
from hostler_api.reports import EngineReport, RouteReport
from hostler_api.sizing import Sizing
from hostler_engine.distributed.state import ParallelState
from hostler_engine.weights.shards import Shards
from hostler_kernels.library import FP8_ROUTE_NAMES, LOSSY_ROUTE_NAMES, Library
from hostler_kernels.runtime.compilation import source_digest
from hostler_kernels.runtime.kernel import REFERENCE

log = logging.getLogger(__name__)

CACHE_VERSION = 1
"""Raise it with a change to what a block's bytes mean that the model's regions do not show."""


def report_routes(library: Library) -> list[RouteReport]:
    """Returns and logs which route serves each operator, for each range of rows."""
    reports: list[RouteReport] = []
    for kernel in library.kernels:
        by_preference = [*(route.name for route in kernel.operator.routes), REFERENCE]
        if kernel.operator.is_stage and not kernel.has_route(1):
            log.debug("No route for %s, so its parts run in turn: %s", kernel.operator.name, kernel.refusals)
        for served in kernel.route_ranges():
            preferred = by_preference[: by_preference.index(served.route)]
            report = RouteReport(
                operator=kernel.operator.name,
                route=served.route,
                min_rows=served.min_rows,
                max_rows=served.max_rows if served.max_rows < kernel.max_rows else None,
                batch_invariant=served.batch_invariant,
                plan=served.plan,
                refusals={name: reason for name, reason in kernel.refusals.items() if name in preferred},
            )
            if report not in reports:
                reports.append(report)
                _log_route(report)
    return reports


def _log_route(report: RouteReport) -> None:
    rows = f"{report.min_rows} to {report.max_rows}" if report.max_rows else f"{report.min_rows} and up"
    plan = f" ({report.plan})" if report.plan else ""
    refusals = "".join(f"; not {route}: {reason}" for route, reason in report.refusals.items())
    log.debug("Route for %s, rows %s: %s%s%s", report.operator, rows, report.route, plan, refusals)


def report_fallbacks(library: Library) -> dict[str, str]:
    """Returns and logs the routes that their contracts admitted but that cannot serve, with the reasons."""
    fallbacks = {name: reason for kernel in library.kernels for name, reason in kernel.fallbacks.items()}
    for name, reason in fallbacks.items():
        log.warning("The route %s %s. A slower one serves in its place.", name, reason)
    return fallbacks


def report_lossy(library: Library, shards: Shards, settings: KernelSettings) -> list[str]:
    """Returns and logs the lossy routes that serve."""
    serving = {served.route for kernel in library.kernels for served in kernel.route_ranges()}
    lossy = sorted(serving.intersection(LOSSY_ROUTE_NAMES) | shards.lossy)
    for name in lossy:
        log.warning(
            "%s is on. It is lossy, so compare this revision's answers with one that has it off.", name
        )
    for name in sorted(set(settings.enable).difference(lossy, settings.disable)):
        log.warning("engine.kernels.enable names %s, but it applies to nothing in this model here.", name)
    return lossy


def merge_reports(own: EngineReport, parallel_state: ParallelState) -> EngineReport:
    """Returns one report for the replica, from every rank's. Its budget is the fullest device's."""
    serialized = parallel_state.all_gather_object(own.model_dump_json())
    per_rank = [EngineReport.model_validate_json(each) for each in serialized]
    if len(per_rank) == 1:
        return own
    fullest = min(per_rank, key=_unused_bytes)
    routes = {route.model_dump_json(): route for report in per_rank for route in report.routes}
    return fullest.model_copy(
        update={
            "weights": _sha256(repr([report.weights for report in per_rank]))[:32],
            "rank_weights": [report.budget.weights for report in per_rank],
            "routes": list(routes.values()),
            "fallbacks": {name: reason for report in per_rank for name, reason in report.fallbacks.items()},
            "lossy": sorted({name for report in per_rank for name in report.lossy}),
        }
    )


def _unused_bytes(report: EngineReport) -> int:
    return report.budget.total - sum(size for name, size in report.budget if name != "total")


def model_digest(model: ModelSpec) -> str:
    # Sets are sorted, since their order differs between processes.
    return _sha256(json.dumps(dataclasses.asdict(model), default=sorted))


def cache_abi(sizing: Sizing, report: EngineReport, rank: int) -> dict[str, str]:
    """Returns all that says what a block's bytes mean. Engines that differ in any must not share entries."""
    layout = sizing.config.parallelism
    # The check of another build's entries cannot tell this rounding from that of 16 bits.
    in_fp8 = sorted({route.operator for route in report.routes if route.route in FP8_ROUTE_NAMES})
    return {
        "version": str(CACHE_VERSION),
        "weights": str(report.weights),
        "model": _lasting_digest(sizing.model),  # RoPE's settings too
        "dtype": report.dtype,
        "kv_dtype": sizing.config.kv_cache.dtype,
        "layout": _lasting_digest([sizing.page_regions_by_group, sizing.state_regions]),
        "rank": f"{rank} of {layout.tensor} x {layout.pipeline}, in caches of {layout.decode_context}",
        "lossy": " ".join(report.lossy),
        **({"fp8_activations": " ".join(in_fp8)} if in_fp8 else {}),
    }


def cache_build(report: EngineReport) -> str:
    """Returns a hash of all that computes a block. Two builds should agree but for rounding."""
    sources = (Path(package.__file__ or "").parent for package in (hostler_api, hostler_engine))
    routes = sorted({f"{route.operator}={route.route}" for route in report.routes})
    return _sha256(
        json.dumps([report.device, torch.__version__, source_digest(), source_digest(*sources), routes])
    )


def _lasting_digest(description: object) -> str:
    """Leaves out each field that has its default, so that a release may add fields and keep the digest."""

    def fields_of(value: Any) -> object:
        if not dataclasses.is_dataclass(value):
            return sorted(value)
        fields = (field for field in dataclasses.fields(value) if field.metadata.get("in_cache_abi", True))
        named = ((field, getattr(value, field.name)) for field in fields)
        return {field.name: own for field, own in named if own != field.default}

    return _sha256(json.dumps(description, default=fields_of, sort_keys=True))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
