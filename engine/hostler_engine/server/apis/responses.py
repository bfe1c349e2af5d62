# SPDX-License-Identifier: Apache-2.0
"""`/v1/responses`, stateless: a translation onto a chat request."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hostler_engine.server.apis import chat_request as chat
from hostler_engine.server.apis import options
from hostler_engine.server.apis.chat_job import chat_job
from hostler_engine.server.apis.chat_request import ContentPart, text_of
from hostler_engine.server.apis.responses_format import ResponsesFormat
from hostler_engine.server.errors import invalid
from hostler_engine.server.job import Job
from hostler_engine.server.json_bounds import check_depth
from hostler_engine.server.limits import MAX_MESSAGES, MAX_TOOLS
from hostler_engine.server.service import Service

_HOSTED_TOOLS = ("web_search", "image_generation")  # agents offer these unasked, and can do without
_NEEDED_FIELDS = {
    "message": ["content"],
    "reasoning": [],
    "function_call": ["name", "arguments"],
    "function_call_output": ["output"],
}


class InputItem(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class PlainTool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ResponsesTool(PlainTool):
    tools: list[PlainTool] | None = None  # of a namespace


class ChosenFunction(Struct):
    type: Literal["function"]
    name: str


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None


class Text(Struct):
    format: TextFormat | None = None


class Reasoning(Struct):
    effort: Annotated[str, Meta(max_length=16)] | None = None


class ResponsesRequest(Struct, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: options.MaxTokens | None = None
    temperature: options.Temperature | None = None
    top_p: options.TopP | None = None
    top_k: options.TopK | None = None
    seed: int | None = None
    stream: bool | None = None
    metadata: dict[str, str] | None = None
    priority: options.Priority | None = None
    cache_salt: options.CacheSalt | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    top_logprobs: int | None = None
    include: list[str] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None


def prepare(request: ResponsesRequest, service: Service) -> tuple[Job, ResponsesFormat]:
    name = service.served_name(request.model)
    for field in ("previous_response_id", "conversation", "background"):
        if getattr(request, field):
            raise invalid(
                field, f"{field} is not supported: nothing is stored. Send the whole history as input."
            )
    if request.top_logprobs or "message.output_text.logprobs" in (request.include or []):
        raise invalid("top_logprobs", "This route gives no logprobs. Use /v1/chat/completions.")
    tools = _functions(request.tools or [], "")
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"A request takes at most {MAX_TOOLS} tools.")
    choice = request.tool_choice
    wanted = (request.text or Text()).format or TextFormat()
    translated = chat.ChatRequest(
        messages=_messages(request),
        tools=[chat.Tool(function) for function in tools],
        tool_choice=chat.Tool(chat.Function(choice.name)) if isinstance(choice, ChosenFunction) else choice,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=options.ResponseFormat(wanted.type, options.JsonSchema(wanted.schema)),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        max_tokens=request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        priority=request.priority,
        cache_salt=request.cache_salt,
        chat_template_kwargs=request.chat_template_kwargs,
    )
    job = chat_job(translated, service, may_shorten=True)
    echoed = {
        "model": name,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata or {},
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "temperature": job.sampling.temperature,
        "top_p": job.sampling.top_p,
        "tool_choice": choice or "auto",
        "tools": request.tools or [],
    }
    namespaces = [tool.name for tool in request.tools or [] if tool.type == "namespace"]
    return job, ResponsesFormat(echoed, namespaces, streams=bool(request.stream))


def _functions(tools: Sequence[PlainTool], namespace: str) -> list[chat.Function]:
    functions = []
    for tool in tools:
        check_depth(tool.parameters, "tools")
        if tool.type == "function":
            functions.append(
                chat.Function(
                    _qualified(namespace, tool.name), tool.description, tool.parameters, tool.strict
                )
            )
        elif tool.type == "namespace" and tool.name and isinstance(tool, ResponsesTool):
            functions += _functions(tool.tools or [], tool.name)
        elif not tool.type.startswith(_HOSTED_TOOLS):
            raise invalid("tools", f"Tools of type {tool.type[:50]!r} are not supported. Use function tools.")
    return functions


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _messages(request: ResponsesRequest) -> list[chat.Message]:
    """An assistant's turn comes as several items (reasoning, a message, calls), and becomes one message."""
    messages = [chat.Message("system", request.instructions)] if request.instructions else []
    for item in [InputItem(content=request.input)] if isinstance(request.input, str) else request.input:
        if missing := [field for field in _NEEDED_FIELDS[item.type] if getattr(item, field) is None]:
            raise invalid("input", f"An input item of type {item.type!r} needs `{missing[0]}`.")
        text = text_of(item.content, "input")
        if item.type == "function_call_output":
            messages.append(chat.Message("tool", text_of(item.output, "input"), tool_call_id=item.call_id))
        elif item.type == "message" and item.role != "assistant":
            messages.append(chat.Message(item.role, text))
        else:
            if not messages or messages[-1].role != "assistant":
                messages.append(chat.Message("assistant", [], tool_calls=[]))
            turn = messages[-1]
            if item.type == "reasoning":
                turn.reasoning = text or text_of(item.summary, "input")
            elif item.type == "message":
                if isinstance(turn.content, list) and (text or turn.content):
                    turn.content.append(ContentPart("text", text))
            elif turn.tool_calls is not None:
                call = chat.FunctionCall(_qualified(item.namespace, item.name or ""), item.arguments)
                turn.tool_calls.append(chat.ToolCall(call, item.call_id))
    return messages
