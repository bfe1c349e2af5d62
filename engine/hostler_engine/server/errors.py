# SPDX-License-Identifier: Apache-2.0
"""The error that a client sees."""

from typing import Any

from starlette.responses import JSONResponse

# Status: OpenAI's type, Anthropic's type.
_TYPES = {
    401: ("authentication_error", "authentication_error"),
    404: ("not_found_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("server_error", "overloaded_error"),
}
_CLIENT_FAULT = ("invalid_request_error", "invalid_request_error")
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}
_MAX_MESSAGE = 2000  # a message may quote the request


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:_MAX_MESSAGE]
        self.param = param
        self.code = code

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _CLIENT_FAULT)[0]
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _CLIENT_FAULT)[1]
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        """In the shape that clients of that path expect."""
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def internal_error() -> ApiError:
    return ApiError(500, "The server failed on this request. Its log has the cause.", code="internal_error")
