# SPDX-License-Identifier: Apache-2.0
"""Starts a node's workers, one for each rank. Rank 0 then runs the engine core, and the others its plans."""

import gc
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from hostler_api.durations import seconds
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.garbage import gc_paused
from hostler_api.layouts import working_layouts
from hostler_api.models.registry import describe
from hostler_api.parallelism import GROUP_PORT
from hostler_api.reasons import Reason
from hostler_api.reports import InheritedCache
from hostler_api.sizing import gib
from hostler_engine.cache.group_tiers import GroupTiers
from hostler_engine.cache.offload import Offload
from hostler_engine.core.cache_check import TierState, check_inherited, tier_state
from hostler_engine.core.channel import Channel
from hostler_engine.core.engine_core import CoreContext, prepare_to_serve, serve
from hostler_engine.core.exit_handler import ExitHandler
from hostler_engine.core.rank_processes import RankProcesses
from hostler_engine.core.worker_loop import TIERS_CHANGED, run_worker_loop
from hostler_engine.distributed.collectives import COLLECTIVE_SLACK_SECONDS
from hostler_engine.distributed.control import ControlGroup
from hostler_engine.distributed.executor import GroupExecutor
from hostler_engine.distributed.interconnect_check import connect_and_check
from hostler_engine.distributed.rendezvous import LeaderAddress, rendezvous
from hostler_engine.hardware import choose_device, usable_host_memory
from hostler_engine.logs import name_rank
from hostler_engine.model_files import read_model_config
from hostler_engine.protocol.messages import Draining, Failed, Ready
from hostler_engine.protocol.ranks import SettleTiers
from hostler_engine.protocol.step import Executor
from hostler_engine.worker.build import open_compile_cache
from hostler_engine.worker.reports import cache_build
from hostler_engine.worker.startup import start_worker
from hostler_engine.worker.worker import Worker
from hostler_kernels.runtime.device import find_gpu

if TYPE_CHECKING:
    from hostler_engine.cache.tiers.tiers import Tiers

_FLUSH_SECONDS = 5


def launch(context: CoreContext) -> None:
    """Starts the engine, and runs it until the channel closes or the leader stops."""
    _check_dram_tier_fits(context.config)
    if context.config.parallelism.ranks == 1:
        _run_single_rank(context)
    else:
        _run_node(context)


def _check_dram_tier_fits(config: EngineConfig) -> None:
    """Without this, Linux would kill the process minutes later, and give no reason."""
    needed = config.kv_cache.dram_bytes // config.parallelism.nodes
    usable = usable_host_memory()
    if needed >= usable:
        raise HostlerError(
            Reason.INSUFFICIENT_MEMORY,
            f"The DRAM tier needs {gib(needed)}, but the engine may use {gib(usable)}"
            " of host memory in all. Lower kvCache.dram.size, or add memory.",
        )


def _run_single_rank(context: CoreContext) -> None:
    worker = start_worker(context.config, context.model_dir, on_progress=context.report_progress)
    tiers = _open_tiers(context.config, worker, rank=0, wake=context.channel.wake)
    serve(
        context, worker, tiers, check_tiers=partial(_check_tiers, worker, tiers, tiers, [tier_state(tiers)])
    )
    if tiers is not None:
        tiers.close()


def _run_node(context: CoreContext) -> None:
    """Forks the node's other ranks, and becomes its first."""
    layout = context.config.parallelism
    exit_handler = context.exit_handler
    first_rank = context.node * layout.ranks_per_node
    if context.node == 0:
        leader = LeaderAddress.listen(layout.nodes, context.listen_host)
    else:
        leader = LeaderAddress(str(context.leader_host), GROUP_PORT)

    def run_forked_rank(rank: int) -> None:
        context.channel.close()
        own_exit_handler = ExitHandler(channel=None)

        def run() -> None:
            worker, group = _start_rank(context, rank, leader, own_exit_handler)
            _run_follower(context.config, worker, group, channel=None)

        own_exit_handler.run(run)

    gc.freeze()  # else a collection would copy the memory pages that the ranks share
    processes = RankProcesses(range(first_rank, first_rank + layout.ranks_per_node), run_forked_rank)
    processes.watch(lambda message: exit_handler.fail(Failed(Reason.ENGINE_CRASHED, message)))
    worker, group = _start_rank(context, first_rank, leader, exit_handler)
    if first_rank == 0:
        _run_leader(context, worker, group)
        return
    _run_follower(context.config, worker, group, context.channel)
    processes.wait(_FLUSH_SECONDS)
    exit_handler.exit(Failed(Reason.ENGINE_CRASHED, "The leader has stopped.", lost_node=0))


def _start_rank(
    context: CoreContext, rank: int, leader: LeaderAddress, exit_handler: ExitHandler
) -> tuple[Worker, ControlGroup]:
    """Meets the other ranks, tests the interconnect, and loads this rank's shard of the model."""
    config = context.config
    name_rank(rank)
    group, store_address = rendezvous(config, rank, leader, exit_handler.exit)
    exit_handler.report_failures_to(group)

    _check_every_rank_has_a_gpu(context, group)
    device = choose_device(config)
    timeout = timedelta(seconds=seconds(config.restart_policy.hang_timeout) + COLLECTIVE_SLACK_SECONDS)
    if device.torch_device.type != "cpu":
        open_compile_cache(device)  # the check has a kernel
    parallel_state = connect_and_check(group, store_address, device, timeout)

    worker = start_worker(
        config, context.model_dir, device, parallel_state, on_progress=context.report_progress
    )
    return worker, group


def _check_every_rank_has_a_gpu(context: CoreContext, group: ControlGroup) -> None:
    """If no rank has one, `choose_device` decides whether the CPU will do."""
    ranks_per_node = group.layout.ranks_per_node
    has_gpu = group.all_gather_object(context.config.device != "CPU" and find_gpu() is not None)
    if all(has_gpu) or not any(has_gpu):
        return
    node = has_gpu.index(False) // ranks_per_node
    num_visible = sum(has_gpu[node * ranks_per_node : (node + 1) * ranks_per_node])
    model = describe(read_model_config(context.model_dir, context.config))
    raise HostlerError(
        Reason.GPU_NOT_FOUND,
        f"parallelism needs {ranks_per_node} GPUs on each node, but node {node} has {num_visible}. "
        f"Add GPUs, or change the layout. {working_layouts(model, sum(has_gpu))}",
    )


def _run_leader(context: CoreContext, worker: Worker, group: ControlGroup) -> None:
    wake = context.channel.wake
    tiers = _open_tiers(context.config, worker, rank=0, wake=wake)
    states = _gather_tier_states(tiers, group)
    group_tiers = GroupTiers(tiers, group, wake) if tiers is not None else None
    executor = GroupExecutor(worker, group, seconds(context.config.restart_policy.hang_timeout))
    serve(
        context,
        executor,
        group_tiers,
        group,
        partial(_check_tiers, executor, tiers, group_tiers, states, group),
    )
    group.stop()
    if tiers is not None:
        tiers.close()
    group.wait_stopped()


def _run_follower(config: EngineConfig, worker: Worker, group: ControlGroup, channel: Channel | None) -> None:
    """Runs a rank other than the leader. Only a node's first rank has a channel to its supervisor."""
    inbox = group.inboxes[0]
    is_serving = threading.Event()

    def wake() -> None:
        if is_serving.is_set():  # until then, `all_gather_object` reads the inbox
            inbox.put(TIERS_CHANGED)

    def forward_to_supervisor(_sender: int, message: Draining) -> None:
        if channel is not None:
            channel.send(message)

    tiers = _open_tiers(config, worker, rank=group.rank, wake=wake)
    _gather_tier_states(tiers, group)
    group.subscribe(Draining, forward_to_supervisor)
    prepare_to_serve(group, channel)
    is_serving.set()
    wake()
    if channel is not None:
        channel.send(Ready(worker.report.model_dump(mode="json")))
    run_worker_loop(worker, tiers, group)
    if tiers is not None:
        tiers.close()


def _gather_tier_states(tiers: "Tiers | None", group: ControlGroup) -> list[TierState]:
    return [TierState(*state) for state in group.all_gather_object(list(tier_state(tiers)))]


def _check_tiers(
    executor: Executor,
    tiers: "Tiers | None",
    offload: Offload | None,
    states: list[TierState],
    group: ControlGroup | None = None,
) -> InheritedCache | None:
    """Has every rank keep or drop the NVMe entries of another build."""
    if tiers is None or offload is None:
        return None
    inherited = check_inherited(executor, tiers, offload, states)
    has_passed = inherited is not None and inherited.is_kept
    if group is not None:
        group.send(SettleTiers(has_passed))
    tiers.settle(has_passed=has_passed)
    return inherited


def _open_tiers(
    config: EngineConfig, worker: Worker, *, rank: int, wake: Callable[[], None]
) -> "Tiers | None":
    if not config.kv_cache.dram_bytes:
        return None
    with gc_paused():
        from hostler_engine.cache.tiers.tiers import Tiers  # lmcache takes a second to import

    settings = config.kv_cache.model_copy(update={"block_size": worker.report.capacity.block_size})
    return Tiers(
        settings,
        worker.kv_cache,
        worker.cache_abi,
        wake,
        rank,
        config.parallelism,
        cache_build(worker.report),
    )
