# SPDX-License-Identifier: Apache-2.0
"""A worker's start, from a config to its first step.

It describes the model and builds its layers, compiles and screens their routes, and loads the weights. It
then runs the largest step against a cache of one block, and gives the KV cache the memory that this leaves.
Last, it screens PDL and captures the CUDA graphs. Where ranks must agree, each gathers the others' values.
"""

import gc
import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hostler_api.default_speculation import NO_DEFAULT, DefaultSpeculation
from hostler_api.durations import seconds
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import Speculation
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, sized_for
from hostler_api.layouts import check_layout
from hostler_api.models.registry import describe
from hostler_api.reasons import Reason
from hostler_api.reports import Capacity, EngineReport, MemoryBudget
from hostler_api.sizing import GRAPH_BYTES, Sizing, gib, host_room, host_table_bytes
from hostler_engine.distributed.collectives import COLLECTIVE_SLACK_SECONDS
from hostler_engine.distributed.pipeline import report_pipeline_routes
from hostler_engine.distributed.push_screen import screen_collectives
from hostler_engine.distributed.rendezvous import check_fingerprint
from hostler_engine.distributed.state import SINGLE_RANK, ParallelState
from hostler_engine.hardware import choose_device, usable_cores, usable_host_memory
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import SAVE_ENDS, region_views
from hostler_engine.model_files import read_model_config
from hostler_engine.protocol.sampling import MAX_LOGPROBS, Sampling
from hostler_engine.protocol.step import Chunk, RequestStart, StepOutOfMemoryError, StepPlan
from hostler_engine.weights.checkpoint import Checkpoint
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.weights.reader import Reader
from hostler_engine.weights.shards import Source, split_granularity
from hostler_engine.worker.build import build_model_runner, make_build_context, open_compile_cache
from hostler_engine.worker.default_speculation import DefaultSpeculationError, blaming_default, choose_default
from hostler_engine.worker.graphs import GraphShape, shapes_to_capture
from hostler_engine.worker.memory import GPUMemory, HostMemory, Memory, gpu_size, ran_out_of_memory
from hostler_engine.worker.pdl_screen import PDL_ROUTE, PDLRaceError, find_pdl_race
from hostler_engine.worker.reports import (
    cache_abi,
    merge_reports,
    model_digest,
    report_fallbacks,
    report_lossy,
    report_routes,
)
from hostler_engine.worker.request_state import RecurrentStates
from hostler_engine.worker.worker import StepQueue, Worker
from hostler_kernels.runtime.compilation import CompilationWatch
from hostler_kernels.runtime.device import Device

log = logging.getLogger(__name__)

_COSTLIEST_SAMPLING = Sampling(temperature=1, top_p=0.9, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)


def start_worker(
    config: EngineConfig,
    model_dir: Path,
    device: Device | None = None,
    parallel_state: ParallelState = SINGLE_RANK,
    gpu_memory: int | None = None,
    on_progress: Callable[[int], None] = lambda percent: None,
) -> Worker:
    """Returns a warm worker, or raises `HostlerError` for what the user can mend.

    With `gpu_memory`, it keeps to a GPU of that size. `on_progress` hears how much of the weights has loaded.
    """

    def start(device: Device, default: DefaultSpeculation, fallbacks: dict[str, str]) -> Worker:
        # One rank can try again after any failure. Several can only where they all hear of it.
        is_alone = config.parallelism.ranks == 1
        with blaming_default(default.speculation if is_alone else None, parallel_state):
            ctx, sizing = _describe(
                config, model_dir, device, parallel_state, gpu_memory, default.speculation
            )
            try:
                startup = _Startup(ctx, sizing, parallel_state, gpu_memory)
                return startup.run(on_progress, fallbacks, default.describe(config.engine))
            except (RuntimeError, MemoryError, StepOutOfMemoryError) as error:
                if not ran_out_of_memory(error):
                    raise
                raise HostlerError(
                    Reason.INSUFFICIENT_MEMORY,
                    f"The {device.name} ran out of memory at start. Lower engine.maxBatchTokens, "
                    "stop other processes on it, or use a larger device.",
                ) from None

    device = device or choose_device(config)
    if PDL_ROUTE in config.engine.kernels.disable:
        device = replace(device, allows_pdl=False)
    default = NO_DEFAULT
    if config.engine.leaves_speculation_open and (hardware := _measure_gpu(config, device, gpu_memory)):
        default = choose_default(config, model_dir, hardware, parallel_state)
    fallbacks: dict[str, str] = {}
    while True:
        try:
            return start(device, default, fallbacks)
        except PDLRaceError as error:
            fallbacks = {PDL_ROUTE: str(error)}
            device = replace(device, allows_pdl=False)
            log.warning(
                "%s %s. Starting again without it; engine.kernels.disable spares the first try.",
                PDL_ROUTE,
                str(error),
            )
        except DefaultSpeculationError as error:
            assert default.speculation is not None
            default = error.next_choice(default.speculation)
            log.warning(
                "Starting again, since %s. Setting engine.speculation spares a try.", default.passed_over
            )
        gc.collect()  # the last try's weights must be gone before the device's room is measured


def warm_up(steps: StepQueue, sizing: Sizing, *, at_full_length: bool) -> None:
    """Runs the step that needs the most memory, so that no later one needs more.

    Every block table still points at block 0, so a cache of one block will do. The CPU compiles nothing and
    budgets by arithmetic, so it runs only a small step.
    """
    num_chunks = sizing.chunks if sizing.on_gpu else 1
    tokens_left = sizing.tokens if sizing.on_gpu else 2
    # The shortest chunks decode with drafts, since the sampler's memory grows with the step's depth.
    shortest = min(min(sizing.draft_depths.max_rows, tokens_left) // num_chunks, sizing.length)
    starts = []
    chunks = []
    for slot in range(num_chunks):
        num_tokens = min(sizing.length, tokens_left - shortest * (num_chunks - 1 - slot))
        num_drafts = num_tokens - 1 if num_tokens == shortest and sizing.on_gpu else 0
        tokens_left -= num_tokens
        length = sizing.length if at_full_length and sizing.on_gpu and slot == 0 else num_tokens
        position = length - num_tokens
        prompt = [token % sizing.model.vocab_size for token in range(length - num_drafts)]
        starts.append(RequestStart(slot, prompt, len(prompt), position, _COSTLIEST_SAMPLING))
        chunks.append(Chunk(slot, position, num_tokens, samples=True, num_drafts=num_drafts))
    steps.submit(StepPlan(chunks, starts))
    steps.collect()


def _describe(
    config: EngineConfig,
    model_dir: Path,
    device: Device,
    parallel_state: ParallelState,
    gpu_memory: int | None,
    default: Speculation | None,
) -> tuple[BuildContext, Sizing]:
    """Reads the model's config and its checkpoint's headers, and checks them against the settings."""
    layout = config.parallelism
    asked = config.engine.asked_speculation
    model = describe(read_model_config(model_dir, config)).speculating(asked or default)
    source: Source
    with blaming_default(default, parallel_state):
        if config.engine.load_format == "Dummy":
            source = DummyWeights(model)
        else:
            files_to_check = slice(parallel_state.rank % layout.ranks_per_node, None, layout.ranks_per_node)
            source = Checkpoint(model_dir, model, files_to_check, Reader.for_cores(_own_cores(config)))
        check_layout(layout, source.model, partial(split_granularity, source))
    on_gpu = device.torch_device.type != "cpu"
    sizing = Sizing(config, source.model.speculating(asked), on_gpu, parallel_state.stage)
    if sizing.on_gpu:
        sizing = _sized_for_all_ranks(sizing, device, parallel_state, gpu_memory)
    sizing = sizing.with_default(default)
    ctx = make_build_context(sizing, source, device, parallel_state)

    if layout.ranks > 1:
        fingerprint = {
            "config.json": model_digest(sizing.model),
            "the weights": source.fingerprint(),
            "dtype": str(ctx.dtype),
        }
        per_rank = parallel_state.all_gather_object(fingerprint)
        for rank, other in enumerate(per_rank):
            check_fingerprint(per_rank[0], other, rank)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_own_cores(config))
    if sizing.on_gpu:
        log.info("Compiled kernels are kept in %s", open_compile_cache(device))
    return ctx, sizing


def _hardware(device: Device, gpu_memory: int | None) -> Hardware:
    return Hardware(gpu_size(gpu_memory), is_gpu=True, has_bfloat16=device.capability >= 80)


def _measure_gpu(config: EngineConfig, device: Device, gpu_memory: int | None) -> Hardware | None:
    """Returns the GPU with what other processes have taken of it, or None for a CPU."""
    if device.torch_device.type == "cpu":
        return None
    return replace(_hardware(device, gpu_memory), taken=GPUMemory(device, config, gpu_memory).used())


def _sized_for_all_ranks(
    sizing: Sizing, device: Device, parallel_state: ParallelState, gpu_memory: int | None
) -> Sizing:
    """Each rank sizes for its own GPU and stage, and all take the most frugal of those choices."""
    own = sized_for(sizing, _hardware(device, gpu_memory))
    per_rank = parallel_state.all_gather_object(
        [own.sequences, own.has_large_graphs, own.expands_cache, own.is_tight]
    )
    sequences, has_large_graphs, expands_cache, is_tight = zip(*per_rank, strict=True)
    if any(is_tight):
        log.info("Memory is tight, so the engine captures fewer graphs")
    return replace(
        sizing,
        default_sequences=min(sequences),
        has_large_graphs=all(has_large_graphs),
        expands_cache=all(expands_cache),
        is_tight=any(is_tight),
    )


def _own_cores(config: EngineConfig) -> int:
    return max(1, usable_cores() // config.parallelism.ranks_per_node)


class _Startup:
    """One try at a start. Its constructor builds the layers, and `run` does the rest."""

    def __init__(
        self, ctx: BuildContext, sizing: Sizing, parallel_state: ParallelState, gpu_memory: int | None
    ) -> None:
        disabled = sizing.config.engine.kernels.disable
        # Until it serves, a rank may compile or capture for longer than any step takes.
        deadline = seconds(sizing.config.restart_policy.hang_timeout) + COLLECTIVE_SLACK_SECONDS
        self._collectives = screen_collectives(parallel_state, ctx.device, ctx.dtype, disabled, deadline)
        ctx = replace(ctx, tp_group=self._collectives.tp_group, dcp_group=self._collectives.dcp_group)
        self._ctx = ctx
        self._sizing = sizing
        self._parallel_state = parallel_state
        self._all_gather = parallel_state.all_gather_object
        layout = sizing.config.parallelism
        self._memory: Memory
        if sizing.on_gpu:
            self._memory = GPUMemory(ctx.device, sizing.config, gpu_memory)
        else:
            dram_tier_bytes = sizing.config.kv_cache.dram_bytes // layout.nodes
            self._memory = HostMemory(dram_tier_bytes, layout.ranks_per_node)
        self._runner = build_model_runner(ctx, sizing, parallel_state)
        self._block_bytes = sizing.block_bytes(ctx.dtype.itemsize)
        self._states = RecurrentStates(
            num_slots=sizing.sequences,
            num_spares=sizing.inner_saves,
            num_blocks=sizing.state_blocks(ctx.dtype.itemsize),
            block_bytes=self._block_bytes,
            device=ctx.device.torch_device,
        )

    def run(self, on_progress: Callable[[int], None], fallbacks: dict[str, str], speculation: str) -> Worker:
        """`fallbacks` are the routes that an earlier try has ruled out. `speculation` is for the report."""
        ctx = self._ctx
        sizing = self._sizing
        memory = self._memory
        kernel_settings = sizing.config.engine.kernels
        weight_bytes = ctx.parameters.bytes
        state_bytes = self._runner.state_bytes + self._states.live.nbytes

        blaming = partial(blaming_default, sizing.default_speculation, self._parallel_state)
        with blaming():
            self._check_weights_fit()
        self._parallel_state.barrier()  # a rank that loaded sooner would take host memory from under that
        self._compile_and_screen()
        decode_graphs, prefill_graphs = self._choose_graph_shapes()
        routes = report_routes(ctx.library) + self._collectives.routes
        if ctx.stages > 1:
            static_tokens = max(ctx.max_decoding, sizing.graphed_tokens)
            routes += report_pipeline_routes(static_tokens, kernel_settings.disable)
        memory.used()
        with blaming():
            ctx.parameters.load(on_progress)
        self._runner.weights_loaded()
        self._parallel_state.barrier()  # no rank may wait inside a collective while another still loads

        graphs = decode_graphs + prefill_graphs
        # Without graphs the reference's attention may serve, and only that needs more for a longer context.
        at_full_length = not decode_graphs
        arenas = ctx.arena.bytes + ctx.expansion_arena.bytes  # the screen has reserved them
        loaded_bytes = memory.used() - arenas
        largest_graphs = [max(shapes) for shapes in (decode_graphs, prefill_graphs) if shapes]
        self._warm_up(self._make_step_queue(1, largest_graphs), at_full_length=at_full_length)
        step_bytes = memory.peak() - loaded_bytes - arenas
        workspace = arenas + memory.workspace(step_bytes) + GRAPH_BYTES * len(graphs)
        workspace += sizing.null_blocks * self._block_bytes
        room = min(self._all_gather(memory.total - loaded_bytes - workspace))
        with blaming():
            capacity = sizing.capacity(room, ctx.dtype.itemsize)

        self._screen_pdl(graphs, capacity)
        memory.used()
        steps = self._make_step_queue(capacity.pool_blocks, graphs)
        self._warm_up(steps, at_full_length=at_full_length)
        self._collectives.check()
        self._collectives.set_deadline(seconds(sizing.config.restart_policy.hang_timeout))
        memory.enforce()

        own_report = EngineReport(
            device=ctx.device.name,
            dtype=str(ctx.dtype).removeprefix("torch."),
            weights=ctx.parameters.shards.identity(),
            positions=sizing.model.positions_digest,
            speculation=speculation,
            capacity=capacity,
            budget=MemoryBudget(
                total=memory.total,
                runtime=max(0, loaded_bytes - weight_bytes - state_bytes),
                weights=weight_bytes,
                row_state=state_bytes,
                workspace=workspace,
                kv_cache=capacity.pool_blocks * self._block_bytes,
            ),
            links=self._parallel_state.links,
            peer_level=self._parallel_state.peer_level,
            routes=routes,
            fallbacks=report_fallbacks(ctx.library) | self._collectives.fallbacks | fallbacks,
            lossy=report_lossy(ctx.library, ctx.parameters.shards, kernel_settings),
            arena_bytes=ctx.arena.bytes,
            graph_sizes=sorted({shape.num_decodes for shape in decode_graphs}),
        )
        report = merge_reports(own_report, self._parallel_state)
        self._log_sizes(own_report, len(prefill_graphs))
        abi = cache_abi(sizing, report, self._parallel_state.rank)
        return Worker(steps, report, abi, CompilationWatch(ctx.device), self._collectives.check)

    def _warm_up(self, steps: StepQueue, *, at_full_length: bool) -> None:
        """Under DCP a prefill exchanges its queries or gathers the cache, and either may take more memory."""
        steps.cache_gather = None
        warm_up(steps, self._sizing, at_full_length=at_full_length)
        steps.cache_gather = self._ctx.cache_gather
        if steps.cache_gather is not None:
            warm_up(steps, self._sizing, at_full_length=False)

    def _check_weights_fit(self) -> None:
        ctx = self._ctx
        model = self._sizing.model
        if table_bytes := host_table_bytes(model, ctx.dtype.itemsize):
            host_left = host_room(self._sizing.config, model, ctx.dtype.itemsize, usable_host_memory())
            if host_left < 0:
                raise HostlerError(
                    Reason.INSUFFICIENT_MEMORY,
                    f"The n-gram table needs {gib(table_bytes)}, and the host has {gib(-host_left)} too "
                    "little. Add memory.",
                )
        left = max(0, self._memory.total - self._memory.used())
        if ctx.parameters.bytes > left:
            raise HostlerError(
                Reason.INSUFFICIENT_MEMORY,
                f"The weights need {gib(ctx.parameters.bytes)}, but the {ctx.device.name} has {gib(left)} "
                "left. Add memory, or use a smaller model or engine.dtype.",
            )

    def _compile_and_screen(self) -> None:
        """Each TP rank routes a token to experts for itself, so at a near tie they must all round alike."""
        ctx = self._ctx
        started_at = time.monotonic()
        ctx.library.compile_and_screen(_own_cores(self._sizing.config))
        log.info("Compiled and screened the routes in %.1f s", time.monotonic() - started_at)

        own_fallbacks = {name for kernel in ctx.library.kernels for name in kernel.fallbacks}
        per_rank = self._all_gather([ctx.device.name, sorted(own_fallbacks)])
        for rank, (device, fallbacks) in enumerate(per_rank):
            first = rank - rank % ctx.tp_group.world_size
            first_device, first_fallbacks = per_rank[first]
            if device != first_device:
                cause = f"run on {first_device} and {device}. Give a stage's ranks one kind of device"
            elif uneven := sorted(set(fallbacks) ^ set(first_fallbacks)):
                cause = f"differ in whether {uneven[0]} passed the screen. Add it to engine.kernels.disable"
            else:
                continue
            raise HostlerError(Reason.RANKS_DISAGREE, f"Ranks {first} and {rank} {cause}.")

    def _choose_graph_shapes(self) -> tuple[list[GraphShape], list[GraphShape]]:
        """Returns the shapes that only decode, and those with prefills."""
        ctx = self._ctx

        def can_capture(num_tokens: int) -> bool:
            # Ranks must make the same collectives.
            return all(self._all_gather(self._sizing.on_gpu and ctx.library.captures(num_tokens)))

        default = self._sizing.default_speculation if self._sizing.on_gpu else None
        if not can_capture(ctx.max_decoding):
            if default:
                raise DefaultSpeculationError("its steps could have no CUDA graphs")
            return [], []
        decodes, prefills = shapes_to_capture(self._sizing.draft_depths, ctx.max_tokens)
        wanted = {shape.num_tokens for shape in prefills if shape.num_tokens <= self._sizing.graphed_tokens}
        sizes = set(filter(can_capture, sorted(wanted)))
        if default and self._sizing.model.drafts and sizes != wanted:
            raise DefaultSpeculationError("some of its steps could have no CUDA graphs")
        return decodes, [shape for shape in prefills if shape.num_tokens in sizes]

    def _make_step_queue(self, num_blocks: int, graph_shapes: list[GraphShape]) -> StepQueue:
        """Allocates a KV cache, points the layers at it, and captures the graphs."""
        ctx = self._ctx
        sizing = self._sizing
        shape = (num_blocks + sizing.null_blocks, self._block_bytes)
        blocks = torch.empty(shape, dtype=torch.uint8, device=ctx.device.torch_device)
        blocks[0] = 0
        if sizing.null_blocks:
            blocks[num_blocks] = 0
        caches = region_views(self._states.live.flatten(1), sizing.state_regions, ctx.dtype)
        caches[SAVE_ENDS] = self._states.save_ends
        for regions in sizing.page_regions_by_group:  # the groups' views overlap, and their tables do not
            caches |= region_views(blocks, regions, ctx.dtype)
        self._runner.bind_caches(caches, null_block=num_blocks)
        return StepQueue(
            self._runner, blocks[:num_blocks], self._states, graph_shapes, self._memory.peak, ctx.cache_gather
        )

    def _screen_pdl(self, graph_shapes: list[GraphShape], capacity: Capacity) -> None:
        """Raises `PDLRaceError` on every rank if any of them finds a race."""
        if not any(self._all_gather(self._ctx.device.uses_pdl)):
            return
        self._memory.used()
        started_at = time.monotonic()
        own_fault = find_pdl_race(self._make_step_queue, graph_shapes, capacity, self._ctx.device)
        for fault in self._all_gather(own_fault):
            if fault is not None:
                raise PDLRaceError(fault)
        log.info("%s passed its screen in %.1f s", PDL_ROUTE, time.monotonic() - started_at)
        self._runner.bind_caches({})  # the screen's cache makes room for the real one

    def _log_sizes(self, report: EngineReport, num_prefill_graphs: int) -> None:
        parts = (f"{name.replace('_', ' ')} {gib(size)}" for name, size in report.budget)
        log.info("Memory budget: %s", ", ".join(parts))
        log.info(
            "The KV cache holds %d tokens; the longest sequence is %d, and up to %d run at once",
            report.capacity.blocks * report.capacity.block_size,
            report.capacity.max_model_len,
            report.capacity.max_sequences,
        )
        log.info("Speculation: %s", report.speculation)
        if report.arena_bytes:
            log.info("The experts' arena takes %s for %d rows", gib(report.arena_bytes), self._ctx.arena_rows)
        log.info(
            "Decode graphs: %s; %d more for steps with prompts",
            report.graph_sizes or "none",
            num_prefill_graphs,
        )
