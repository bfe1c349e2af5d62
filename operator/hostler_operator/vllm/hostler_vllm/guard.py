# SPDX-License-Identifier: Apache-2.0
"""Middleware that gives vLLM what the operator expects of an engine.

vLLM's own key check leaves routes such as /invocations open, and reads its keys only at start.
"""

import hmac
import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from .settings import DRAINING_VARIABLE, RESTARTS_VARIABLE, read_settings

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_RESTARTS = "hostler_engine_restarts_total"


class Guard:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._settings = read_settings()
        self._draining = Path(os.environ[DRAINING_VARIABLE])
        self._requests = 0
        self._awaiting_engine: set[object] = set()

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
            )
        elif scope["path"] == "/metrics":
            await self._metrics(scope, receive, send)
        elif self._admits(scope):
            await self._serve(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            message = (
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or in x-api-key."
            )
            await _answer(send, 401, {"error": {"message": message, "code": "invalid_api_key"}})

    def _admits(self, scope: Message) -> bool:
        if self._settings.keys_file is None:
            return True
        try:
            content = Path(self._settings.keys_file).read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError:
            return False
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        keys = [line.strip() for line in content.splitlines() if line.strip()]
        return any(hmac.compare_digest(offer.strip(), key) for offer in offers for key in keys)

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        """A request that waits for its own client, to send or to read, is no sign of a hang."""
        request = object()

        async def hear() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._awaiting_engine.add(request)
            return message

        async def tell(message: Message) -> None:
            if message["type"] == "http.response.start" and self._draining.exists():
                message = {**message, "headers": [*message.get("headers", []), (b"connection", b"close")]}
            self._awaiting_engine.discard(request)
            await send(message)
            if message["type"] == "http.response.start" or message.get("more_body"):
                self._awaiting_engine.add(request)

        self._requests += 1
        try:
            await self._app(scope, hear, tell)
        finally:
            self._requests -= 1
            self._awaiting_engine.discard(request)

    async def _metrics(self, scope: Message, receive: Receive, send: Send) -> None:
        """With no header in the request, vLLM answers in plain text, to which lines can be added."""
        name = json.dumps(self._settings.name, ensure_ascii=False)
        lines = [f"# TYPE {_RESTARTS} counter"] + [
            f'{_RESTARTS}{{cause="{cause}",engine="0",model_name={name}}} {count}'
            for cause, count in json.loads(os.environ[RESTARTS_VARIABLE]).items()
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


async def _answer(send: Send, status: int, document: Message) -> None:
    await send(
        {"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]}
    )
    await send({"type": "http.response.body", "body": json.dumps(document).encode()})
