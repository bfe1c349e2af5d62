# SPDX-License-Identifier: Apache-2.0
"""Anthropic's `/v1/messages`: a translation onto a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hostler_engine.server.apis import chat_request as chat
from hostler_engine.server.apis import options
from hostler_engine.server.apis.chat_job import chat_job, chat_tokens
from hostler_engine.server.apis.chat_request import ContentPart, text_of
from hostler_engine.server.apis.messages_format import MessagesFormat
from hostler_engine.server.errors import invalid
from hostler_engine.server.job import Job
from hostler_engine.server.limits import MAX_MESSAGES, MAX_TOOLS
from hostler_engine.server.service import Service

_BILLING_LINE = (
    "x-anthropic-billing-header"  # it changes with each request, so nothing after it would be cached
)


class InputBlock(Struct):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | None = None
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class MessagesTool(Struct):
    name: str
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Annotated[str, Meta(max_length=16)] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Struct, kw_only=True):
    model: str | None = None
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentPart] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: options.MaxTokens
    stop_sequences: options.StopStrings | None = None
    temperature: options.Temperature | None = None
    top_p: options.TopP | None = None
    top_k: options.TopK | None = None
    stream: bool | None = None
    priority: options.Priority | None = None
    cache_salt: options.CacheSalt | None = None


def prepare(request: MessagesRequest, service: Service) -> tuple[Job, MessagesFormat]:
    name = service.served_name(request.model)
    translated = replace(
        _translate(request),
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )
    return chat_job(translated, service, may_shorten=True), MessagesFormat(name, streams=bool(request.stream))


def count_tokens(request: CountTokensRequest, service: Service) -> dict[str, Any]:
    service.served_name(request.model)
    translated = _translate(request)
    return {"input_tokens": len(chat_tokens(translated.messages, translated, service))}


def _translate(request: CountTokensRequest) -> chat.ChatRequest:
    parts = [ContentPart("text", request.system)] if isinstance(request.system, str) else request.system or []
    system = text_of([part for part in parts if not _is_billing(part.text or "")], "system")
    messages = [chat.Message("system", system)] if system else []
    for message in request.messages:
        messages += _messages(message)

    choice = request.tool_choice or ToolChoice("auto")
    config = request.output_config or OutputConfig()
    schema = options.JsonSchema(config.format.schema) if config.format else None
    thinks = request.thinking is not None and request.thinking.type != "disabled"
    return chat.ChatRequest(
        messages=messages,
        continue_final_message=messages[-1].role == "assistant",
        tools=[
            chat.Tool(chat.Function(t.name, t.description, t.input_schema, t.strict))
            for t in request.tools or []
        ],
        tool_choice=chat.Tool(chat.Function(choice.name))
        if choice.type == "tool"
        else "required"
        if choice.type == "any"
        else choice.type,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=options.ResponseFormat("json_schema", schema) if schema else None,
        reasoning_effort=config.effort if thinks else "none",
        chat_template_kwargs={"enable_thinking": thinks},
    )


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING_LINE) and "\n" not in text.strip()


def _messages(message: InputMessage) -> list[chat.Message]:
    """Tool results become messages of their own, ahead of the rest."""
    blocks = [InputBlock("text", message.content)] if isinstance(message.content, str) else message.content
    if message.role != "assistant" and any(block.type == "tool_use" for block in blocks):
        raise invalid("messages", "Only an assistant's message may hold a tool_use block.")
    results = [
        chat.Message(
            "tool",
            "Error: " * bool(block.is_error) + text_of(block.content, "messages"),
            tool_call_id=block.tool_use_id,
        )
        for block in blocks
        if block.type == "tool_result"
    ]
    rest = chat.Message(
        message.role,
        "\n".join(block.text for block in blocks if block.type == "text"),
        reasoning="\n".join(block.thinking for block in blocks if block.type == "thinking"),
        tool_calls=[
            chat.ToolCall(chat.FunctionCall(b.name, b.input), b.id) for b in blocks if b.type == "tool_use"
        ],
    )
    return results if results and len(results) == len(blocks) else [*results, rest]
