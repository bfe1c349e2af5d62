# SPDX-License-Identifier: Apache-2.0
"""The routes that tell of the server. None waits for the core or for a thread."""

import time
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from hostler_engine.server.engine import Phase
from hostler_engine.server.errors import ApiError
from hostler_engine.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    started = int(time.time())

    def state(*, good: bool) -> Response:
        phase = "Draining" if service.draining else engine.phase
        return JSONResponse({"status": phase, "detail": engine.detail}, 200 if good else 503)

    def card(name: str) -> dict[str, Any]:
        length = engine.report.capacity.max_model_len if engine.report else None
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "hostler",
            "max_model_len": length,
        }

    @app.get("/health")
    async def health() -> Response:
        """Liveness: fails from a crash or a hang until the next engine process starts."""
        return state(good=engine.phase != Phase.RESTARTING)

    @app.get("/ready")
    async def ready() -> Response:
        """Readiness: passes while the engine has warmed up and no drain has begun."""
        return state(good=engine.ready and not service.draining)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(engine.metrics.exposition(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/hostler/report")
    async def report() -> Response:
        """The engine's device, sizes, memory budget and routes."""
        if engine.report is None:
            raise ApiError(503, f"The engine is not ready: {engine.detail}", code="not_ready")
        return Response(engine.report.model_dump_json(), media_type="application/json")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card(name) for name in service.config.model.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(service.served_name(name)))
