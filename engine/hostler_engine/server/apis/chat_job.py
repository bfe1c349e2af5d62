# SPDX-License-Identifier: Apache-2.0
"""From a chat request to a job: its prompt, its grammar and the parser of its answer."""

from functools import partial

from hostler_engine.server.apis.chat_request import ChatOptions, ChatRequest, Function, Message, Tool
from hostler_engine.server.apis.conversation import render
from hostler_engine.server.apis.jobs import make_job
from hostler_engine.server.apis.output_format import allow_format, asks_for_format
from hostler_engine.server.apis.prompts import count_prompt, encode_prompt, fit_prompt
from hostler_engine.server.errors import invalid
from hostler_engine.server.grammars import GrammarBuilder
from hostler_engine.server.job import Job
from hostler_engine.server.parsing.output import OutputParser
from hostler_engine.server.parsing.syntaxes import HERMES
from hostler_engine.server.service import Service


def chat_job(request: ChatRequest, service: Service, *, may_shorten: bool = False) -> Job:
    served, capacity = service.loaded()
    model = served.chat("messages")
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs: true.")
    rendered = render(request.messages, request, model)
    special = bool(request.add_special_tokens)
    tokens = encode_prompt(
        rendered.text, model.tokenizer, capacity.max_model_len, "messages", add_special_tokens=special
    )
    max_tokens = request.max_completion_tokens or request.max_tokens
    prompt = fit_prompt(tokens, max_tokens, capacity, "messages", may_shorten=may_shorten)

    tools = _callable_tools(request)
    named = isinstance(request.tool_choice, Tool)
    must_call = named or request.tool_choice == "required"
    one_call = named or request.parallel_tool_calls is False
    builder = GrammarBuilder(model.tokenizer)
    if not must_call:
        allow_format(request, builder)
    constrained = must_call or asks_for_format(request)
    if (
        constrained and request.continue_final_message
    ):  # the grammar would start afresh, after the given start
        raise invalid(
            "messages", "A final assistant message cannot be continued under a format or a forced call."
        )
    if tools and constrained:
        builder.allow_calls(
            {tool.name: (tool.parameters or {}, bool(tool.strict)) for tool in tools}, several=not one_call
        )
    syntax = None if not tools else HERMES if constrained else model.syntax or HERMES

    schemas = {tool.name: tool.parameters or {} for tool in tools}
    new_parser = partial(OutputParser, rendered.thinking, syntax, schemas, one_call=one_call)
    parses = syntax is not None or rendered.thinking != "off"
    return make_job(
        request,
        service,
        [prompt],
        logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
        grammar=builder.build(rendered.thinking),
        hidden=model.hidden_in_chat if parses else model.tokenizer.special,
        new_parser=new_parser if parses else None,
    )


def chat_tokens(messages: list[Message], options: ChatOptions, service: Service) -> list[int]:
    served, capacity = service.loaded()
    model = served.chat("messages")
    text = render(messages, options, model).text
    return count_prompt(
        text, model.tokenizer, capacity, "messages", add_special_tokens=bool(options.add_special_tokens)
    )


def _callable_tools(request: ChatRequest) -> list[Function]:
    tools = [tool.function for tool in request.tools or []]
    choice = request.tool_choice
    if len({tool.name for tool in tools}) < len(tools):
        raise invalid("tools", "Two tools have the same name.")
    if isinstance(choice, Tool):
        if not (named := [tool for tool in tools if tool.name == choice.function.name]):
            raise invalid(
                "tool_choice", f"tool_choice names {choice.function.name[:80]!r}, which is not in tools."
            )
        return named
    if choice == "required" and not tools:
        raise invalid("tool_choice", "tool_choice asks for a call, but there are no tools.")
    return [] if choice == "none" else tools
