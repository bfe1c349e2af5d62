# SPDX-License-Identifier: Apache-2.0
"""What a chat request holds. Responses and Messages requests are translated into this."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hostler_engine.server.apis.options import Alternatives, MaxTokens, Options
from hostler_engine.server.errors import invalid
from hostler_engine.server.limits import MAX_MESSAGES, MAX_TOOLS

Role = Literal["system", "developer", "user", "assistant", "tool"]

_TEXT_TYPES = {"text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"}


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Role
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatOptions(Options, kw_only=True):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(max_length=16)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatRequest(ChatOptions, kw_only=True):
    messages: Messages
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None


def text_of(content: str | list[ContentPart] | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_TYPES:
            raise invalid(
                param, f"{param} has a part of type {part.type[:50]!r}; this server reads only text."
            )
        if part.text is None and part.refusal is None:
            raise invalid(param, f"{param} has a part of type {part.type!r} that lacks its `text`.")
    return "\n".join(part.text or part.refusal or "" for part in content)
