# SPDX-License-Identifier: Apache-2.0
"""`spec.server`: how the HTTP API behaves."""

from typing import Literal

from pydantic import Field

from hostler_api.durations import Duration
from hostler_api.schema import Schema

ToolSyntax = Literal["Auto", "Hermes", "Qwen", "GLM", "DeepSeek"]


class ServerSettings(Schema):
    """How the HTTP API behaves."""

    max_queue: int = Field(default=1024, ge=0, le=2**16)
    """Most sequences that wait beyond engine.maxSequences. Further requests get 429. Default: 1024."""
    tool_syntax: ToolSyntax = "Auto"
    """How the model writes tool calls. The default, Auto, reads it from the chat template."""
    reasoning_effort: str | None = Field(default=None, pattern=r"^[a-z]+$", max_length=16)
    """For requests that name none: none turns thinking off; other words go to the chat template."""
    drain_delay: Duration = "5s"
    """How long a terminating pod still accepts requests, while routers learn of its end. Default: 5s."""
