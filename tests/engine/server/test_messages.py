# SPDX-License-Identifier: Apache-2.0
import anthropic
import pytest

HELLO = [{"role": "user", "content": "hi"}]
CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def tools(weather):
    return [{"name": "weather", "input_schema": weather}]


def send(server, stream, **fields):
    messages, fields = (
        server.anthropic().messages,
        {"model": "model", "max_tokens": 4096, "messages": HELLO} | fields,
    )
    if not stream:
        return messages.create(**fields)
    with messages.stream(**fields) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(server_of, tools, stream):
    server = server_of("glm")
    server.say(f"the rain</think>Checking.{CALL}{CALL}", "</think>It is sunny.", cached=3)
    first = send(server, stream, tools=tools, thinking=THINKING)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("the rain", "Checking.", "tool_use")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"})] * 2
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (
        len(server.submits[0].prompt) - 3,
        3,
    )

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "sunny"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "busy", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send(server, stream, messages=history, tools=tools, thinking=THINKING)
    assert (second.content[0].text, second.stop_reason) == ("It is sunny.", "end_turn")
    assert server.prompt().endswith(
        "<|start|>assistant\n(thought the rain)Checking.(call weather Oslo)(call weather Oslo)<|end|>"
        "<|start|>tool\nsunny<|end|><|start|>tool\nError: busy<|end|><|start|>user\nSo?<|end|>"
        "<|start|>assistant\n<think>"
    )


def test_thinking_is_off_unless_asked_for(server_of):
    server = server_of("glm")
    server.say("warm")
    assert [block.type for block in send(server, False).content] == ["text"]
    assert server.prompt().endswith("<think></think>")


@pytest.mark.parametrize("stream", [False, True])
def test_stop_reasons(server, stream):
    server.say("one. two", "the weather")
    stopped = send(server, stream, stop_sequences=["."])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        ".",
    )
    cut = send(server, stream, max_tokens=1)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 1)


def test_a_broken_call_is_not_offered_as_one_without_arguments(server, tools):
    server.say('<tool_call>{"name": "weather", "arguments": {"city": "Os')
    answer = send(server, False, tools=tools)
    assert ([block.type for block in answer.content], answer.stop_reason) == (["text"], "end_turn")


def test_count_tokens_is_the_prompts_length(server, tools):
    send(server, False, tools=tools, system="Be brief.")
    count = server.anthropic().messages.count_tokens(
        model="model", messages=HELLO, tools=tools, system="Be brief."
    )
    assert count.input_tokens == len(server.submits[0].prompt)


def test_a_billing_line_stays_out_of_the_prefix(server):
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=81f2;", "Be brief.")
    ]
    send(server, False, system=system, messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    assert (
        server.prompt() == "<|start|>system\nBe brief.<|end|><|start|>user\nhi<|end|><|start|>assistant\nWell"
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_tool_becomes_a_grammar(server, tools, choice):
    send(server, False, tools=tools, tool_choice=choice)
    assert server.grammar_allows('<tool_call>\n{"name": "weather", "arguments": {"city": "a"}}\n</tool_call>')
    assert not server.grammar_allows("No.")


def test_an_output_format_becomes_a_grammar(server):
    send(server, False, output_config={"format": {"type": "json_schema", "schema": {"const": 1}}})
    assert [server.grammar_allows(text) for text in "12"] == [True, False]


def test_errors_have_anthropics_shape(server):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        send(server, True, messages=[{"role": "user", "content": " the" * 2048}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    server.say("the", then="error")
    with pytest.raises(anthropic.APIStatusError, match="the grammar failed"):
        send(server, True)
