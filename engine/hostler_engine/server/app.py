# SPDX-License-Identifier: Apache-2.0
"""The ASGI application: its middleware, its routes, and the reading of a request's body."""

import asyncio
import codecs
import dataclasses
import hmac
import re
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hostler_api.api_keys import MISSING_KEY, TOKEN_VARIABLE, Keys, sign
from hostler_api.metrics import ALL_DRAFTS, PLAIN_MARK, QUALIFICATION_HEADER
from hostler_api.request_ids import ID_HEADERS
from hostler_engine.server import limits
from hostler_engine.server.engine_client import Phase
from hostler_engine.server.errors import ApiError, internal_error
from hostler_engine.server.generation import GenerationRequest
from hostler_engine.server.grammar_check import check_structured_output
from hostler_engine.server.lanes import Lanes
from hostler_engine.server.protocols import anthropic, responses
from hostler_engine.server.protocols.openai import chat, completions, schema, tokenize
from hostler_engine.server.request_log import RequestLogMiddleware
from hostler_engine.server.request_record import CLIENT_DISCONNECTED, KeyFingerprints, record_of
from hostler_engine.server.state import ServerState
from hostler_engine.server.streaming import GenerationResponse, ResponseWriter

Body = TypeVar("Body")

# Preprocessing yields a request to generate and the writer of its response, or else the response's JSON.
Preprocessed = tuple[GenerationRequest, ResponseWriter] | dict[str, Any]

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
_SCHEMA_REFERENCE = "#/components/schemas/{name}"


def create_app(state: ServerState) -> ASGIApp:
    app = FastAPI(title="Hostler", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    for error_type in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_type, _error_response)
    _add_status_routes(app, state)

    routes = _PostRoutes(app, state)
    routes.add("/v1/chat/completions", schema.ChatRequest, chat.preprocess)
    routes.add("/v1/completions", completions.CompletionRequest, completions.preprocess)
    routes.add("/v1/responses", responses.ResponsesRequest, responses.preprocess)
    routes.add("/v1/responses/input_tokens", responses.InputTokensRequest, responses.count_tokens)
    routes.add("/v1/messages", anthropic.MessagesRequest, anthropic.preprocess)
    routes.add("/v1/messages/count_tokens", anthropic.CountTokensRequest, anthropic.count_tokens)
    routes.add("/tokenize", tokenize.TokenizeRequest, tokenize.tokenize)
    routes.add("/detokenize", tokenize.DetokenizeRequest, tokenize.detokenize)
    schemas = routes.publish_schemas()

    guarded: ASGIApp = AuthMiddleware(app, state)
    if origins := state.config.server.allowed_origins:  # It comes first, since a preflight has no key.
        guarded = CORSMiddleware(
            guarded,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    return RequestLogMiddleware(
        guarded,
        state.tracer,
        paths=app.openapi()["paths"].keys(),
        silent_paths=OPEN_PATHS,
        field_names={name for each in schemas.values() for name in each.get("properties", ())},
    )


class AuthMiddleware:
    """Checks each request's key, spreads out a burst, bounds the bodies in flight, and counts the responses.

    It denies by default: a path that is not in `OPEN_PATHS` needs a key, whether a route has it or not.
    """

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app = app
        self._state = state
        self._keys = Keys(state.config.api_keys_file, state.config.share_prefix_cache)
        self._fingerprints = KeyFingerprints()
        self._starts = asyncio.Semaphore(limits.REQUESTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._on_response_start(scope, message)
            await send(message)

        if scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send_and_count)
        elif refusal := self._admit(scope):
            record_of(scope).fail(refusal)
            await refusal.response(scope["path"])(scope, receive, send_and_count)
        else:
            await self._call_and_track(scope, receive, send_and_count)

    def _admit(self, scope: Scope) -> ApiError | None:
        """Notes who sent the request and what they may ask for, or returns why it is refused."""
        if (caller := self._keys.identify(scope["headers"])) is None:
            return ApiError(401, MISSING_KEY, code="invalid_api_key")
        scope["auth"] = caller
        record = record_of(scope)
        record.key = self._fingerprints.of(caller)
        word, _, signature = dict(scope["headers"]).get(QUALIFICATION_HEADER.encode(), b"").partition(b" ")
        record.wants_no_drafts = word == PLAIN_MARK.encode()
        if word == ALL_DRAFTS.encode():
            token = self._keys.token
            if not (token and hmac.compare_digest(signature, sign(token, ALL_DRAFTS).encode())):
                cause = f"Only gates that have this server's {TOKEN_VARIABLE} may ask for {ALL_DRAFTS}."
                return ApiError(400, cause, code="gates_only")
            record.wants_all_drafts = True
        return None

    def _on_response_start(self, scope: Scope, message: Message) -> None:
        headers = list(message["headers"])
        if self._state.draining:
            headers.append((b"connection", b"close"))
        if scope["path"] == "/ready":
            headers += self._keys.ready_headers(scope["headers"], scope["server"])
        message["headers"] = headers
        if scope["path"] not in OPEN_PATHS:
            route = getattr(scope.get("route"), "path", "none")
            self._state.engine.metrics.traffic_of(scope).count_response(route, message["status"])

    async def _call_and_track(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Counts a body until its response ends, since what was parsed from it lives that long."""
        state = self._state
        key = record_of(scope).key
        own_bytes = 0

        async def receive_and_count() -> Message:
            nonlocal own_bytes
            message = await receive()
            size = len(message.get("body", b""))
            if size and not state.body_bytes.admits(key, size, limits.MAX_HELD_BODY_BYTES):
                cause = "Too many large requests are in flight. Try again shortly."
                raise ApiError(429, cause, code="queue_full")
            own_bytes += size
            state.body_bytes.take(key, size)
            return message

        state.num_requests += 1
        try:
            with state.engine.metrics.in_use(scope):
                await self._starts.acquire()
                asyncio.get_running_loop().call_soon(self._starts.release)
                await self._app(scope, receive_and_count, send)
        finally:
            state.num_requests -= 1
            state.body_bytes.release(key, own_bytes)


class _PostRoutes:
    """The routes that take a JSON body, which is parsed and preprocessed off the event loop."""

    def __init__(self, app: FastAPI, state: ServerState) -> None:
        self._app = app
        self._state = state
        self._body_types: list[type] = []
        # This is not the loop's own executor, so that a finished response never waits for these threads.
        self._lanes = Lanes()

    def add(
        self, path: str, body_type: type[Body], preprocess: Callable[[Body, ServerState], Preprocessed]
    ) -> None:
        async def handle(request: Request) -> Response:
            return await self._handle(
                request, lambda body: preprocess(_parse_body(body, body_type), self._state)
            )

        self._body_types.append(body_type)
        self._state.engine.metrics.add_route(path)
        content = {
            "application/json": {"schema": {"$ref": _SCHEMA_REFERENCE.format(name=body_type.__name__)}}
        }
        self._app.add_api_route(
            path,
            handle,
            methods=["POST"],
            name=body_type.__name__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )

    def publish_schemas(self) -> dict[str, Any]:
        """Adds the bodies' schemas to the OpenAPI document, since FastAPI cannot read msgspec's types."""
        _, schemas = msgspec.json.schema_components(self._body_types, ref_template=_SCHEMA_REFERENCE)
        self._app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return schemas

    async def _handle(self, request: Request, preprocess: Callable[[bytearray], Preprocessed]) -> Response:
        state = self._state
        key = record_of(request.scope).key
        body = await _read_body(request)
        state.check_queue_space(key, num_sequences=1)
        state.queue_places.take(key, 1)
        state.num_preprocessing += 1
        try:
            result = await self._lanes.run(lambda: preprocess(body), key=key, body_bytes=len(body))
            if isinstance(result, dict):
                return Response(msgspec.json.encode(result), media_type="application/json")
            generation_request, writer = result
            cache_salt = request.auth.cache_salt(generation_request.cache_salt)
            generation_request = dataclasses.replace(generation_request, cache_salt=cache_salt)
            if (constraint := generation_request.structured_output) is not None:
                checked = await check_structured_output(constraint, key)
                generation_request = dataclasses.replace(generation_request, structured_output=checked)
            return GenerationResponse(state, generation_request, writer)
        finally:
            state.num_preprocessing -= 1
            state.queue_places.release(key, 1)


async def _read_body(request: Request) -> bytearray:
    too_large = ApiError(
        413, f"The body is over {limits.MAX_BODY_BYTES // 2**20} MiB.", code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with (
            asyncio.timeout(limits.UPLOAD_SECONDS),
            asyncio.timeout(limits.UPLOAD_SILENCE_SECONDS) as silence,
        ):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.MAX_BODY_BYTES:
                    raise too_large
                silence.reschedule(asyncio.get_running_loop().time() + limits.UPLOAD_SILENCE_SECONDS)
    except TimeoutError:
        message = (
            f"The body must come within {limits.UPLOAD_SECONDS} s, "
            f"with no pause of {limits.UPLOAD_SILENCE_SECONDS} s."
        )
        raise ApiError(408, message) from None
    except ClientDisconnect:
        raise ApiError(499, "The client hung up.", code=CLIENT_DISCONNECTED) from None
    return body


def _parse_body(body: bytearray, body_type: type[Body]) -> Body:
    """Decodes and validates a body. Unknown fields are ignored, since clients send many that mean nothing.

    A whole number may be spelled `5.0`, as JSON Schema allows, or `"5"`, as vLLM does.
    """
    limits.check_json_size([body], None)
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(body)[start:], type=body_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, location = str(error).partition(" - at ")
        param = location.strip("`").removeprefix("$.")
        if field := re.fullmatch(r"Object (?:missing required|contains unknown) field `(.*)`", message):
            param = f"{param}.{field[1]}".lstrip(".")
        raise ApiError(400, f"{param or 'body'}: {message}.", param=param[:200] or None) from None
    except RecursionError:
        raise ApiError(400, f"The body nests more than {limits.MAX_JSON_DEPTH} deep.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


def _add_status_routes(app: FastAPI, state: ServerState) -> None:
    """Adds the routes that describe the server. None of them waits for the core or for a thread."""
    engine = state.engine
    created = int(time.time())
    installed_version = next((found.version for found in metadata.distributions(name="hostler")), "unknown")

    def probe_response(*, passes: bool) -> Response:
        phase = "Draining" if state.draining else engine.phase
        return JSONResponse({"status": phase, "detail": engine.detail}, 200 if passes else 503)

    def model_card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "hostler",
            "max_model_len": engine.report.capacity.max_model_len if engine.report else None,
        }

    @app.get("/health")
    async def health() -> Response:
        """Liveness: fails from a crash or a hang until the next engine process starts."""
        return probe_response(passes=engine.phase != Phase.RESTARTING)

    @app.get("/ready")
    async def ready() -> Response:
        """Readiness: passes while the engine has warmed up and no drain has begun."""
        return probe_response(passes=engine.ready and not state.draining)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(engine.metrics.exposition(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": installed_version})

    @app.get("/hostler/report")
    async def report() -> Response:
        """The engine's device, sizes, memory budget and routes."""
        if engine.report is None:
            raise engine.not_ready_error()
        return Response(engine.report.model_dump_json(), media_type="application/json")

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [model_card(name) for name in state.config.model.names]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(model_card(state.served_name(name)))


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {path}")
    else:
        refusal = internal_error()
    record_of(request.scope).fail(refusal, error)
    response = refusal.response(path)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
