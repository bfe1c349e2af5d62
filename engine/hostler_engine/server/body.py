# SPDX-License-Identifier: Apache-2.0
"""Reads and checks a request's JSON body."""

import asyncio
import re
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from hostler_engine.server import limits
from hostler_engine.server.errors import ApiError
from hostler_engine.server.json_bounds import check_size

Body = TypeVar("Body")


async def read_body(request: Request) -> bytearray:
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
        raise ApiError(499, "The client hung up.") from None
    return body


def parse_body(body: bytearray, kind: type[Body]) -> Body:
    """Unknown fields are ignored, since clients send many that mean nothing here.

    A whole number may be spelled `5.0`, as JSON Schema allows, or `"5"`, as vLLM does.
    """
    check_size([body], None)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind, strict=False)
    except msgspec.ValidationError as error:
        message, _, place = str(error).partition(" - at ")
        param = place.strip("`").removeprefix("$.")
        if field := re.fullmatch(r"Object (?:missing required|contains unknown) field `(.*)`", message):
            param = f"{param}.{field[1]}".lstrip(".")
        raise ApiError(400, f"{param or 'body'}: {message}.", param=param[:200] or None) from None
    except RecursionError:
        raise ApiError(400, f"The body nests more than {limits.MAX_JSON_DEPTH} deep.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
