# SPDX-License-Identifier: Apache-2.0
"""What every request passes: the key check, the drain's header and the count of responses."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hostler_engine.server.errors import ApiError
from hostler_engine.server.keys import Keys
from hostler_engine.server.service import Service

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})


class Gate:
    """Denies by default: a path that is not listed as open needs a key, whether a route has it or not."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._keys = Keys(service.config.api_keys_file)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["path"] in OPEN_PATHS

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                if self._service.draining:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
                if not is_open:
                    route = getattr(scope.get("route"), "path", "none")
                    self._service.engine.metrics.count_response(route, message["status"])
            await send(message)

        if is_open:
            await self._app(scope, receive, send_and_note)
        elif self._keys.required and not self._has_key(scope):
            message = (
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or in x-api-key."
            )
            await ApiError(401, message, code="invalid_api_key").response(scope["path"])(
                scope, receive, send_and_note
            )
        else:
            self._service.requests += 1
            try:
                await self._app(scope, receive, send_and_note)
            finally:
                self._service.requests -= 1

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return any(key and self._keys.accepts(key.strip()) for key in offered)
