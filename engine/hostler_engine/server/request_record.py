# SPDX-License-Identifier: Apache-2.0
"""What is known of one request when it ends, for the log and for traces. It holds none of its text."""

import hashlib
import hmac
import os
import re
import secrets
import time
import traceback
from collections.abc import Container
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.types import Scope

from hostler_api.api_keys import Caller
from hostler_engine.server.errors import ApiError
from hostler_engine.subprocesses import FINGERPRINT_VARIABLE

SCOPE_KEY = "hostler.record"
CLIENT_DISCONNECTED = "client_disconnected"
_PARAM_STEP = re.compile(r"\.?(\w+)|\[\d{1,9}\]")


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class KeyFingerprints:
    """Names keys by an HMAC under a secret, so that a reader of the log cannot test a guess of one."""

    def __init__(self) -> None:
        self._secret = os.environb.get(FINGERPRINT_VARIABLE.encode()) or secrets.token_bytes(32)

    def of(self, caller: Caller) -> str:
        """Returns an empty text where the API is open."""
        return hmac.digest(self._secret, caller.key_hash, hashlib.sha256)[:6].hex() if caller.key_hash else ""


@dataclass(kw_only=True)
class RequestRecord:
    """Its times are from `time.monotonic`."""

    id: str
    method: str
    is_qualification: bool
    wants_all_drafts: bool = False
    wants_no_drafts: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
    key: str = ""
    """The fingerprint of the API key."""
    route: str = "none"
    status: int | None = None
    cause: str | None = None
    is_server_fault: bool = False
    param: str | None = None
    raised_in: str | None = None
    is_streamed: bool | None = None
    usage: Usage | None = None
    finish_reasons: list[str] = field(default_factory=list)
    submitted_at: float | None = None
    scheduled_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None

    def fail(self, error: ApiError, original: BaseException | None = None) -> None:
        """Notes the first failure. An error's message may quote the request, so it is left out."""
        if self.cause is not None:
            return
        self.cause = error.code or HTTPStatus(error.status).name.lower()
        self.is_server_fault = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        self.param = error.param
        if frames := list(traceback.walk_tb((original or error).__traceback__)):
            code = frames[-1][0].f_code
            self.raised_in = f"{Path(code.co_filename).stem}.{code.co_name}"

    def fields(self, field_names: Container[str]) -> dict[str, Any]:
        """Returns what is known. `field_names` are those that the API declares, which are safe to show."""
        fields = {
            "id": self.id,
            "key": self.key or None,
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "cause": self.cause,
            "param": _declared_part(self.param or "", field_names) or None,
            "raised_in": self.raised_in,
            "stream": self.is_streamed,
            "qualification": self.is_qualification or None,
            **(vars(self.usage) if self.usage else {}),
            "finish": ",".join(self.finish_reasons) or None,
            "preprocess_ms": _milliseconds(self.arrived_at, self.submitted_at),
            "queue_ms": _milliseconds(self.submitted_at, self.scheduled_at),
            "first_token_ms": _milliseconds(self.arrived_at, self.first_token_at),
            "total_ms": _milliseconds(self.arrived_at, self.ended_at),
        }
        return {name: value for name, value in fields.items() if value is not None}


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope[SCOPE_KEY]
    return record


def _declared_part(param: str, field_names: Container[str]) -> str:
    """Cuts a field's path before the first name that the client made up."""
    end = 0
    while (step := _PARAM_STEP.match(param, end)) and (step[1] is None or step[1] in field_names):
        end = step.end()
    return param[:end]


def _milliseconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(1000 * (end - start), 1)
