# SPDX-License-Identifier: Apache-2.0
"""Middleware that gives vLLM what the operator expects of an engine.

vLLM's own key check leaves routes such as /invocations open, and reads its keys only at start.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from .api_keys import MISSING_KEY, Caller, Keys
from .settings import DRAINING_VARIABLE, RESTARTS_VARIABLE, read_settings

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_RESTARTS = "hostler_engine_restarts_total"
_RESPONSES = "hostler_http_responses_total"
_QUALIFICATION_RESPONSES = "hostler_qualification_responses_total"
_IDLE = "hostler_idle_duration_seconds"
_QUALIFICATION_HEADER = b"x-hostler-qualification"
_UNCACHED_PATHS = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")


class Guard:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._settings = read_settings()
        self._keys = Keys(self._settings.keys_file)
        self._draining = Path(os.environ[DRAINING_VARIABLE])
        self._requests = 0
        self._uses = 0  # Users' POSTs in flight, which keep the model awake.
        self._last_use_time = time.monotonic()
        self._awaiting_engine: set[object] = set()
        # They start at zero, since Prometheus sees no rise in a series' first sample.
        self._responses = {
            metric: Counter(dict.fromkeys((200, 401, 429, 500, 503), 0))
            for metric in (_RESPONSES, _QUALIFICATION_RESPONSES)
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif scope["path"] == "/ready":
            is_draining = self._draining.exists()
            counts = {"requests": self._requests, "awaitingEngine": len(self._awaiting_engine)}
            await _answer(
                send,
                503 if is_draining else 200,
                {"status": "Draining" if is_draining else "Ready", **counts},
                *self._keys.ready_headers(scope["headers"], scope["server"]),
            )
        elif scope["path"] == "/metrics":
            await self._metrics(scope, receive, send)
        elif caller := self._keys.identify(scope["headers"]):
            if not caller.shares_cache and scope.get("method") == "POST":
                scope, receive = await _with_cache_salt(caller, scope, receive)
            await self._serve(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            self._count(scope, 401)
            await _answer(send, 401, {"error": {"message": MISSING_KEY, "code": "invalid_api_key"}})

    def _count(self, scope: Message, status: int) -> None:
        is_gate = _QUALIFICATION_HEADER in dict(scope["headers"])
        self._responses[_QUALIFICATION_RESPONSES if is_gate else _RESPONSES][status] += 1

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        """A request that waits for its own client, to send or to read, is no sign of a hang."""
        request = object()

        async def hear() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._awaiting_engine.add(request)
            return message

        async def tell(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count(scope, message["status"])
            if message["type"] == "http.response.start" and self._draining.exists():
                message = {**message, "headers": [*message.get("headers", []), (b"connection", b"close")]}
            self._awaiting_engine.discard(request)
            await send(message)
            if message["type"] == "http.response.start" or message.get("more_body"):
                self._awaiting_engine.add(request)

        is_use = scope.get("method") == "POST" and _QUALIFICATION_HEADER not in dict(scope["headers"])
        self._requests += 1
        self._uses += is_use
        try:
            await self._app(scope, hear, tell)
        finally:
            self._requests -= 1
            self._uses -= is_use
            if is_use:
                self._last_use_time = time.monotonic()
            self._awaiting_engine.discard(request)

    async def _metrics(self, scope: Message, receive: Receive, send: Send) -> None:
        """With no header in the request, vLLM answers in plain text, to which lines can be added."""
        name = json.dumps(self._settings.name, ensure_ascii=False)
        counters = [(_RESTARTS, "cause", json.loads(os.environ[RESTARTS_VARIABLE]))]
        counters += [(metric, "status", counts) for metric, counts in self._responses.items()]
        idle = 0 if self._uses else time.monotonic() - self._last_use_time
        lines = [f"# TYPE {_IDLE} gauge", f'{_IDLE}{{engine="0",model_name={name}}} {idle}']
        for metric, label, counts in counters:
            lines.append(f"# TYPE {metric} counter")
            lines += [
                f'{metric}{{{label}="{value}",engine="0",model_name={name}}} {count}'
                for value, count in counts.items()
            ]

        async def tell(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    pair for pair in message["headers"] if pair[0].lower() != b"content-length"
                ]
            elif not message.get("more_body"):
                message["body"] = message.get("body", b"") + "\n".join([*lines, ""]).encode()
            await send(message)

        await self._app({**scope, "headers": []}, receive, tell)


async def _with_cache_salt(caller: Caller, scope: Message, receive: Receive) -> tuple[Message, Receive]:
    """Puts the caller's salt into a JSON body. vLLM and LMCache both keep their caches apart by it."""
    if scope["path"] in _UNCACHED_PATHS:
        return scope, receive
    pieces = [await receive()]
    while pieces[-1].get("more_body"):
        pieces.append(await receive())
    if pieces[-1]["type"] != "http.request":  # The client has left, and each further call says so.
        return scope, receive
    body = b"".join(piece.get("body", b"") for piece in pieces)
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):  # vLLM reads it with the same parser, and will say what is wrong.
        request = None
    if isinstance(request, dict):
        request["cache_salt"] = caller.cache_salt(str(request.get("cache_salt") or ""))
        body = json.dumps(request).encode()
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    headers = [pair for pair in scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
    return {**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}, replay


async def _answer(send: Send, status: int, document: Message, *more_headers: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", b"application/json"), *more_headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(document).encode()})
