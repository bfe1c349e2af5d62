# SPDX-License-Identifier: Apache-2.0
"""Gives each request an id, and when it ends a line in the log and perhaps a trace."""

import logging
import time
from collections.abc import Container

from msgspec import json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hostler_api.metrics import QUALIFICATION_HEADER
from hostler_api.request_ids import ID_HEADERS, REQUEST_ID_HEADER, REQUEST_LOGGER, request_id
from hostler_engine.server.request_record import SCOPE_KEY, RequestRecord
from hostler_engine.server.tracing import Tracer

logger = logging.getLogger(REQUEST_LOGGER)

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class RequestLogMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        tracer: Tracer | None,
        *,
        paths: Container[str],
        silent_paths: Container[str],
        field_names: Container[str],
    ) -> None:
        """Only the API's own `paths` and `field_names` are logged, since any other is a client's text."""
        self._app = app
        self._tracer = tracer
        self._paths = paths
        self._silent_paths = silent_paths
        self._field_names = field_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        record = RequestRecord(
            id=request_id(headers.get(REQUEST_ID_HEADER)),
            method=scope["method"] if scope["method"] in _METHODS else "_OTHER",
            is_qualification=QUALIFICATION_HEADER in headers,
        )
        scope[SCOPE_KEY] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                id_headers = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in self._silent_paths:
                self._report(record, scope, headers)

    def _report(self, record: RequestRecord, scope: Scope, headers: Headers) -> None:
        record.ended_at = time.monotonic()
        if (route := scope.get("route")) is not None:
            record.route = route.path
        elif scope["path"] in self._paths:
            record.route = scope["path"]
        fields = record.fields(self._field_names)
        if self._tracer is not None:
            fields["trace_id"] = self._tracer.trace(record, fields, headers)
        logger.info("%s", json.encode(fields).decode())
