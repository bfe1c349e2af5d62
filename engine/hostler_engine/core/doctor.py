# SPDX-License-Identifier: Apache-2.0
"""`hostler-engine doctor`: a start's checks of links and collectives, on one node and with no model."""

import os
import signal
import sys
from datetime import timedelta
from typing import NoReturn

import torch

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.reports import LinkReport, RouteReport
from hostler_engine.core.rank_processes import RankProcesses
from hostler_engine.distributed.interconnect_check import CHECK_SECONDS, connect_and_check
from hostler_engine.distributed.push_screen import screen_collectives
from hostler_engine.distributed.rendezvous import LeaderAddress, rendezvous
from hostler_engine.hardware import choose_device
from hostler_engine.protocol.messages import Failed
from hostler_engine.worker.build import open_compile_cache


def run_doctor(ranks: int | None, *, on_cpu: bool) -> NoReturn:
    """Prints the findings. It exits with 1 if a link is slow, a route is wrong, or the check fails."""
    # This count asks NVML, and so leaves CUDA untouched for the ranks that are forked.
    gpus = 0 if on_cpu else torch.accelerator.device_count()
    ranks = ranks or (2 if on_cpu else gpus)
    if not on_cpu and not 2 <= ranks <= gpus:
        needed = f"--ranks asks for {ranks}" if ranks > gpus else "A link takes two"
        sys.exit(f"Error: {needed} GPUs, but this machine shows {gpus}. --cpu checks ranks on the CPU.")
    config = EngineConfig.model_validate(
        {
            "version": 1,
            "model": {"source": "file:///", "names": ["none"]},
            "device": "CPU" if on_cpu else "GPU",
            "parallelism": {"tensor": ranks, "decodeContext": ranks},
        }
    )
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a rank may be inside a collective
    leader = LeaderAddress.listen(1, "")
    processes = RankProcesses(range(ranks), lambda rank: _run_rank(config, rank, leader))
    processes.watch(lambda message: _fail(Failed(Reason.ENGINE_CRASHED, message)))
    _run_rank(config, 0, leader)


def _run_rank(config: EngineConfig, rank: int, leader: LeaderAddress) -> NoReturn:
    group, address = rendezvous(config, rank, leader, _fail if rank == 0 else lambda _: os._exit(0))
    try:
        device = choose_device(config)
        if device.torch_device.type != "cpu":
            open_compile_cache(device)
        parallel_state = connect_and_check(group, address, device, timedelta(seconds=CHECK_SECONDS))
        dtype = torch.bfloat16 if device.capability >= 80 else torch.float16
        collectives = screen_collectives(parallel_state, device, dtype, (), CHECK_SECONDS)
    except HostlerError as error:
        group.fail(Failed(error.reason, error.message))
    except Exception as error:  # an ordinary exit would wait for the other ranks
        group.fail(Failed(Reason.INTERCONNECT_FAILED, f"Rank {rank} failed: {error}"))
    fallbacks = [
        fault for faults in parallel_state.all_gather_object(collectives.fallbacks) for fault in faults
    ]
    if rank != 0:
        group.inboxes[0].get()  # the leader's `Stop`
        os._exit(0)
    group.stop()
    print(f"{config.parallelism.ranks} ranks on {device.name}")
    links = parallel_state.links
    print(describe_findings(links, parallel_state.peer_level, collectives.routes), flush=True)
    os._exit(1 if fallbacks or not links or any(link.problem for link in links) else 0)


def describe_findings(links: list[LinkReport], peer_level: str | None, routes: list[RouteReport]) -> str:
    lines = [link.summary for link in links]
    if peer_level:
        lines.append(f"NCCL_P2P_LEVEL is {peer_level}.")
    for route in routes:
        lines += [f"{name} is not used: {reason}." for name, reason in route.refusals.items()]
        lines += [f"{route.route} serves {route.plan}."] if route.plan else []
    problems = [f"Slow link: {link.problem}" for link in links if link.problem]
    verdict = "No link is slow." if links else "No link was measured. HOSTLER_LOG_LEVEL=WARNING shows why."
    return "\n".join([*lines, *(problems or [verdict])])


def _fail(failure: Failed) -> NoReturn:
    print(f"Error: {failure.message}", file=sys.stderr, flush=True)
    os._exit(1)
