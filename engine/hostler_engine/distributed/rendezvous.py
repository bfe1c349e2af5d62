# SPDX-License-Identifier: Apache-2.0
"""The rendezvous, in which a replica's ranks find each other and prove that they run the same engine.

Each rank connects to the leader and says `Hello`. Once all have, the leader opens a port for
torch.distributed's store and answers `Welcome`. Until then, ranks may start in any order, and start again.
"""

import contextlib
import json
import logging
import select
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import torch
from msgspec import MsgspecError

import hostler_api
import hostler_engine
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.parallelism import GROUP_PORT
from hostler_api.reasons import Reason
from hostler_engine import sockets
from hostler_engine.distributed.control import LOST_SECONDS, ControlGroup, Link
from hostler_engine.protocol.framing import encode
from hostler_engine.protocol.messages import Failed
from hostler_engine.protocol.ranks import Hello, Welcome
from hostler_kernels.runtime.compilation import source_digest

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 3
_REMINDER_SECONDS = 30


@dataclass(frozen=True)
class LeaderAddress:
    """Where the leader waits for the other ranks."""

    host: str
    port: int
    listener: socket.socket | None = None  # on the leader's node
    bind_host: str = ""

    @classmethod
    def listen(cls, num_nodes: int, host: str) -> Self:
        """Opens the leader's port. A replica on one node takes any free port on loopback."""
        bind_host = host if num_nodes > 1 else _LOOPBACK
        listener = _listen(bind_host, GROUP_PORT if num_nodes > 1 else 0)
        local_host = {"": _LOOPBACK, "0.0.0.0": _LOOPBACK, "::": "::1"}.get(bind_host, bind_host)
        return cls(host=local_host, port=listener.getsockname()[1], listener=listener, bind_host=bind_host)


@dataclass(frozen=True)
class StoreAddress:
    """Where torch.distributed's TCP store is."""

    host: str
    port: int
    own_address: str  # this rank's, as the other ranks can reach it
    listener: socket.socket | None = None  # the leader's, on that port


def rendezvous(
    config: EngineConfig, rank: int, leader: LeaderAddress, exit_process: Callable[[Failed], NoReturn]
) -> tuple[ControlGroup, StoreAddress]:
    """Returns once every rank has come, however long that takes."""
    layout = config.parallelism
    fingerprint = _fingerprint(config)
    if rank != 0 or leader.listener is None:
        if leader.listener is not None:  # inherited by the fork
            leader.listener.close()
        link, welcome = join_leader(leader, Hello(rank, fingerprint))
        own_address = link.own_address if rank >= layout.ranks_per_node else welcome.address
        store = StoreAddress(link.peer_address, welcome.store_port, own_address)
        return ControlGroup(rank, layout, {0: link}, exit_process), store

    with leader.listener:  # closed from then on, so a rank that restarts waits for the leader's restart
        links = _accept_ranks(leader.listener, layout.ranks, fingerprint)
    group = ControlGroup(0, layout, links, exit_process)
    own_address = links[layout.ranks - 1].own_address
    store_listener = _listen(leader.bind_host, 0)
    store_port = store_listener.getsockname()[1]
    group.send(Welcome(own_address, store_port))
    return group, StoreAddress(leader.host, store_port, own_address, store_listener)


def check_fingerprint(leaders: Mapping[str, str], other: Mapping[str, str], rank: int) -> None:
    """Raises `HostlerError`, naming the first entry in which that rank differs from the leader."""
    for name in {**leaders, **other}:
        if leaders.get(name) != other.get(name):
            raise HostlerError(
                Reason.RANKS_DISAGREE,
                f"Rank {rank} differs from rank 0 in {name}: {other.get(name)}, against {leaders.get(name)}. "
                "Give every node the same image, config, devices and model files.",
            )


def join_leader(leader: LeaderAddress, hello: Hello) -> tuple[Link, Welcome]:
    """Tries until the leader answers. Its name is resolved each time, since a restart may move it."""
    reminded_at = time.monotonic()
    while True:
        try:
            link = Link(socket.create_connection((leader.host, leader.port), _CONNECT_SECONDS))
            link.send(encode(hello))
            while not isinstance(answer := link.receive(), Welcome | Failed):
                pass
        except (OSError, MsgspecError) as error:
            if time.monotonic() - reminded_at > _REMINDER_SECONDS:
                reminded_at = time.monotonic()
                log.info("Waiting for the leader at %s:%d: %s", leader.host, leader.port, error)
            time.sleep(_RETRY_SECONDS)
            continue
        if isinstance(answer, Failed):
            raise HostlerError(Reason(answer.reason), answer.message)
        return link, answer


def _accept_ranks(
    listener: socket.socket, world_size: int, fingerprint: Mapping[str, str]
) -> dict[int, Link]:
    """Waits for every other rank. Of two connections that claim one rank, the later is the live one."""
    rank_of: dict[Link, int | None] = {}  # None until the link has said `Hello`
    reminded_at = time.monotonic()
    while missing := sorted(set(range(1, world_size)).difference(rank_of.values())):
        readable, _, _ = select.select([listener, *(link.connection for link in rank_of)], [], [], 1)
        if listener in readable:
            with contextlib.suppress(OSError):
                rank_of[Link(listener.accept()[0])] = None
        for link in list(rank_of):
            try:
                message = link.receive(timeout=0)
                should_drop = rank_of.get(link) is None and link.silent_seconds > LOST_SECONDS
            except (OSError, MsgspecError):
                message = None
                should_drop = True
            if isinstance(message, Hello) and message.rank > 0:
                try:
                    check_fingerprint(fingerprint, message.fingerprint, message.rank)
                except HostlerError as error:
                    for other in rank_of:
                        other.try_send(Failed(error.reason, error.message))
                    raise
                rank_of = {other: rank for other, rank in rank_of.items() if rank != message.rank}
                rank_of[link] = message.rank
            elif should_drop:
                rank_of.pop(link, None)
                link.connection.close()
        if time.monotonic() - reminded_at > _REMINDER_SECONDS:
            reminded_at = time.monotonic()
            log.info("Waiting for the ranks %s", missing)
    return {rank: link for link, rank in rank_of.items() if rank is not None and rank < world_size}


def _listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket. An empty host means every address."""
    try:
        return sockets.listen(host, port)
    except OSError as error:
        message = f"Cannot listen for the other ranks on {host or '*'}:{port}: {error.strerror}."
        raise HostlerError(Reason.INVALID_CONFIG, f"{message} Run one leader on each address.") from None


def _fingerprint(config: EngineConfig) -> dict[str, str]:
    """The versions and settings that all ranks must have in common, by the names that an error shows."""
    packages = (Path(package.__file__ or "").parent for package in (hostler_api, hostler_engine))
    fingerprint = {
        "the engine's version": f"{source_digest(*packages)} {source_digest()}",
        "torch": str(torch.__version__),
    }
    settings = config.model_dump(
        mode="json",
        include={"device", "parallelism", "engine", "kv_cache"},
        exclude={"kv_cache": {"nvme": {"path"}}},
    )
    for section, values in settings.items():
        if isinstance(values, dict):
            fingerprint |= {f"{section}.{name}": json.dumps(value) for name, value in values.items()}
        else:
            fingerprint[section] = json.dumps(values)
    if config.engine.leaves_speculation_open:  # it would read as the null that turns speculation off
        fingerprint["engine.speculation"] = "unset"
    return fingerprint
