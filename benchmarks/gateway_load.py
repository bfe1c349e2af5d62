# SPDX-License-Identifier: Apache-2.0
"""The load of the gateway's benchmark: worker processes that play both the replicas and the clients.

Each token is a chunk and a write of its own, as an engine sends it. It carries the time at which it was
written, by the monotonic clock that all processes share.
"""

import asyncio
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import cast

import httptools
import uvloop

from hostler_api.api_keys import CHALLENGE_HEADER, PROOF_HEADER, replica_proof

KEY = "a-key-for-the-benchmark"
INTERNAL_TOKEN = "its-internal-token"
BACKLOG = 2048
TICK_SECONDS = 0.001
_TOKENS_IN_ANSWER = 500
PROMPT = "Say more. " * 400
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENT_START = b'data: {"id":"chatcmpl-%s","object":"chat.completion.chunk","model":"model",' % (b"0" * 32)
_TOKEN = _EVENT_START + b'"choices":[{"index":0,"delta":{"content":"@%019d"},"finish_reason":null}]}\n\n'
_USAGE = _EVENT_START + b'"choices":[],"usage":{"prompt_tokens":1000,"completion_tokens":500}}\n\n'


def _chunk(data: bytes, length: int | None = None) -> bytes:
    return b"%x\r\n%b\r\n" % (length or len(data), data)


_TOKEN_CHUNK = _chunk(_TOKEN, len(_TOKEN % 0))
_END = _chunk(_USAGE + b"data: [DONE]\n\n") + _chunk(b"")


@dataclass(frozen=True)
class Share:
    """One worker's part of the load."""

    listener: socket.socket
    port: int
    """Where its clients ask."""
    clients: range
    ticks_per_token: int
    has_own_core: bool


@dataclass
class Delays:
    """In nanoseconds."""

    tokens: list[int] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)


@dataclass
class _Load:
    steps: list[set["_Replica"]]
    """The streams that get a token in each tick. The ticks take turns."""
    streams: int
    started: int = 0
    failures: int = 0
    delays: Delays = field(default_factory=Delays)


class _Replica(asyncio.Protocol):
    def __init__(self, load: _Load) -> None:
        self._load = load
        self._parser = httptools.HttpRequestParser(self)
        self._step: set[_Replica] = set()
        self._left = 0
        self._challenge: str | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._step.discard(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.decode() == CHALLENGE_HEADER:
            self._challenge = value.decode()

    def on_message_complete(self) -> None:
        if self._challenge is not None:
            proof = replica_proof(
                INTERNAL_TOKEN, self._challenge, *self._transport.get_extra_info("sockname")
            )
            self._transport.write(
                f"HTTP/1.1 200 OK\r\n{PROOF_HEADER}: {proof}\r\ncontent-length: 0\r\n\r\n".encode()
            )
            self._challenge = None
            return
        load = self._load
        load.started += 1
        # The first answers differ in length, so that requests then come evenly.
        self._left = 1 + (_TOKENS_IN_ANSWER - 1) * min(load.started, load.streams) // load.streams
        self._step = min(load.steps, key=len)
        self._step.add(self)
        self._transport.write(_HEAD)

    def send_token(self) -> None:
        self._transport.write(_TOKEN_CHUNK % time.monotonic_ns())
        self._left -= 1
        if not self._left:
            self._transport.write(_END)
            self._step.discard(self)


class _Client(asyncio.Protocol):
    def __init__(self, load: _Load, number: int) -> None:
        self._load = load
        self._parser = httptools.HttpResponseParser(self)
        message = {"role": "user", "content": f"{number}: {PROMPT}"}
        body = json.dumps({"model": "model", "messages": [message], "stream": True})
        self._request = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._load.failures += 1

    def on_headers_complete(self) -> None:
        self._load.failures += self._parser.get_status_code() != 200
        self._load.delays.heads.append(time.monotonic_ns() - self._asked_at)

    def on_body(self, body: bytes) -> None:
        now = time.monotonic_ns()
        for rest in body.split(b"@")[1:]:
            if len(rest) >= 19:  # A read may end inside the time.
                self._load.delays.tokens.append(now - int(rest[:19]))

    def on_message_complete(self) -> None:
        self._asked_at = time.monotonic_ns()
        self._transport.write(self._request)


async def _generate(load: _Load, *, has_own_core: bool) -> None:
    """With a core of its own it never sleeps, or each of the gateway's writes would pay for waking it."""
    tick = int(time.monotonic() / TICK_SECONDS)
    while True:
        while tick * TICK_SECONDS <= time.monotonic():
            for replica in list(load.steps[tick % len(load.steps)]):
                replica.send_token()
            tick += 1
            await asyncio.sleep(0)
        await asyncio.sleep(0 if has_own_core else TICK_SECONDS)


async def _play(share: Share, parent: Connection) -> None:
    """Says when its streams are open. The parent then says when to generate, to measure, and to stop."""
    loop = asyncio.get_running_loop()
    load = _Load([set() for _ in range(share.ticks_per_token)], len(share.clients))
    await loop.create_server(lambda: _Replica(load), sock=share.listener, backlog=BACKLOG)
    for number in share.clients:
        await loop.create_connection(functools.partial(_Client, load, number), "127.0.0.1", share.port)
    while len(load.delays.heads) < len(share.clients) and not load.failures:
        await asyncio.sleep(0.01)
    parent.send(None)
    await asyncio.to_thread(parent.recv)
    generator = asyncio.create_task(_generate(load, has_own_core=share.has_own_core))
    await asyncio.to_thread(parent.recv)
    load.delays = Delays()
    await asyncio.to_thread(parent.recv)
    generator.cancel()
    parent.send((load.failures, load.delays))
    await asyncio.to_thread(parent.recv)  # Others' clients may still read from its replicas.


def _exit_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


def _work(share: Share, parent: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()  # Its pauses would count as the gateway's.
    uvloop.run(_play(share, parent))


@contextlib.contextmanager
def working(shares: Sequence[Share]) -> Iterator[list[Connection]]:
    """Runs a process for each share, and gives the pipes to them."""
    with contextlib.ExitStack() as stack:
        pipes = []
        for share in shares:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                worker = multiprocessing.get_context("fork").Process(target=_work, args=(share, theirs))
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            pipes.append(stack.enter_context(ours))
        yield pipes
