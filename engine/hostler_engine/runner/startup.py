# SPDX-License-Identifier: Apache-2.0
"""From a config to a warm runner: describe, choose and screen routes, load, measure, then size the cache."""

import json
import logging
import os
import time
from pathlib import Path

import torch

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.models import describe
from hostler_api.reasons import Reason
from hostler_api.reports import EngineReport, MemoryBudget
from hostler_api.sizing import Sizing, gib
from hostler_engine.models.workshop import Workshop
from hostler_engine.parallel import ParallelContext
from hostler_engine.protocol.step import StepOutOfMemoryError
from hostler_engine.runner.cache_abi import cache_abi
from hostler_engine.runner.compile_cache import open_compile_cache
from hostler_engine.runner.graphs import graph_sizes
from hostler_engine.runner.hardware import choose_device, choose_dtype, usable_cores
from hostler_engine.runner.memory import GPUMemory, HostMemory, Memory
from hostler_engine.runner.phases import Phases
from hostler_engine.runner.route_report import report_routes
from hostler_engine.runner.runner import Runner
from hostler_engine.runner.warm_up import warm_up
from hostler_engine.weights.checkpoint import Checkpoint
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.weights.parameters import Parameters, Source
from hostler_kernels.compilation import CompilationWatch
from hostler_kernels.device import Device, is_out_of_memory
from hostler_kernels.library import ROUTE_NAMES, Library

log = logging.getLogger(__name__)


def start_runner(config: EngineConfig, model_dir: Path, device: Device | None = None) -> Runner:
    """Raises `HostlerError` for what the user can mend."""
    model = describe(json.loads((model_dir / "config.json").read_bytes()))
    device = device or choose_device(config)
    dummy = config.engine.load_format == "Dummy"
    source: Source = DummyWeights(model) if dummy else Checkpoint(model_dir, model)
    sizing = Sizing(config, source.model, on_gpu=device.place.type != "cpu")
    shop = _workshop(sizing, source, device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    if sizing.on_gpu:
        log.info("Compiled kernels are kept in %s", open_compile_cache(device))
    try:
        return _load_and_warm_up(shop, sizing, source)
    except (RuntimeError, MemoryError, StepOutOfMemoryError) as error:
        if not is_out_of_memory(error) and not isinstance(error, StepOutOfMemoryError):
            raise
        raise HostlerError(
            Reason.INSUFFICIENT_MEMORY,
            f"The {device.name} ran out of memory at start. Lower engine.maxBatchTokens, "
            "stop other processes on it, or use a larger device.",
        ) from None


def _workshop(sizing: Sizing, source: Source, device: Device) -> Workshop:
    settings, parallel = sizing.config.engine, ParallelContext()
    if unknown := [name for name in settings.kernels.disable if name not in ROUTE_NAMES]:
        message = (
            f"engine.kernels.disable names {unknown[0]!r}, which is no route. Use: {', '.join(ROUTE_NAMES)}."
        )
        raise HostlerError(Reason.INVALID_CONFIG, message)
    dtype = choose_dtype(settings.dtype, sizing.model.stored_dtype, device)
    return Workshop(
        device=device,
        dtype=dtype,
        library=Library(settings.kernels.disable),
        parameters=Parameters(source, device, dtype, parallel),
        parallel=parallel,
        block_size=sizing.block_size,
        max_length=sizing.length,
        max_tokens=sizing.tokens,
        max_chunks=sizing.chunks,
    )


def _load_and_warm_up(shop: Workshop, sizing: Sizing, source: Source) -> Runner:
    memory: Memory = (
        GPUMemory(shop.device) if sizing.on_gpu else HostMemory(sizing.config.kv_cache.dram_bytes)
    )
    phases = Phases(shop, sizing.model, sizing.sequences)
    weights, left = shop.parameters.bytes, memory.total - memory.used()
    if weights > left:
        raise HostlerError(
            Reason.INSUFFICIENT_MEMORY,
            f"The weights need {gib(weights)}, but the {shop.device.name} has {gib(max(0, left))} left. "
            "Add memory, or use a smaller model or engine.dtype.",
        )
    started = time.monotonic()
    shop.library.settle(usable_cores())
    log.info("Compiled and screened the routes in %.1f s", time.monotonic() - started)
    routes = report_routes(shop.library)
    memory.used()
    shop.parameters.load()

    graphed = sizing.on_gpu and shop.library.captures(sizing.chunks)
    sizes = graph_sizes(sizing.chunks) if graphed else []
    block_shape = sizing.model.cache_groups[0].block_shape(sizing.block_size)
    block_bytes = sizing.block_bytes(shop.dtype.itemsize)

    def warm_runner(blocks: int) -> Runner:
        cache = torch.empty(blocks, *block_shape, dtype=shop.dtype, device=shop.device.place)
        cache[0] = 0
        runner = Runner(phases, cache, sizes, memory.peak)
        # Only the reference's attention needs more memory for a longer context.
        warm_up(runner, sizing, at_full_length=not graphed)
        return runner

    loaded = memory.used()
    warm_runner(blocks=1)
    workspace = memory.workspace(memory.peak() - loaded)
    capacity = sizing.capacity(memory.total - loaded - workspace, block_bytes)
    memory.used()
    runner = warm_runner(capacity.blocks)
    memory.enforce()

    budget = MemoryBudget(
        total=memory.total,
        runtime=max(0, loaded - weights - phases.state_bytes),
        weights=weights,
        row_state=phases.state_bytes,
        workspace=workspace,
        kv_cache=capacity.blocks * block_bytes,
    )
    runner.report = EngineReport(
        device=shop.device.name,
        dtype=str(shop.dtype).removeprefix("torch."),
        weights=source.identity(),
        capacity=capacity,
        budget=budget,
        routes=routes,
        graph_sizes=sizes,
    )
    runner.cache_abi = cache_abi(sizing.model, source, runner.report, shop.parallel)
    runner.watch = CompilationWatch(shop.device)
    log.info("Memory budget: %s", ", ".join(f"{name.replace('_', ' ')} {gib(size)}" for name, size in budget))
    log.info(
        "The KV cache holds %d tokens; the longest sequence is %d",
        capacity.blocks * capacity.block_size,
        capacity.max_model_len,
    )
    log.info("Decode graphs: %s", sizes or "none")
    return runner
