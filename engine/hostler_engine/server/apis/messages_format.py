# SPDX-License-Identifier: Apache-2.0
"""The answer of `/v1/messages`."""

from typing import Any

from hostler_engine.server.answer import named_event
from hostler_engine.server.apis.blocks import Block, BlocksFormat, Events
from hostler_engine.server.apis.choices import new_id
from hostler_engine.server.errors import ApiError
from hostler_engine.server.generation import Generation
from hostler_engine.server.parsing.arguments import whole_arguments

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesFormat(BlocksFormat):
    def __init__(self, model: str, *, streams: bool) -> None:
        super().__init__(streams=streams)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def last_events(self, generation: Generation) -> bytes:
        delta = {"type": "message_delta", "delta": _ending(generation), "usage": _usage(generation)}
        return named_event(delta) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.for_anthropic())

    def _encode(self, data: dict[str, Any]) -> bytes:
        return named_event(data)

    def _begin(self, generation: Generation) -> Events:
        unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head | unfinished | {"usage": _usage(generation)}}

    def _open(self, block: Block) -> Events:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _fill(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> Events:
        if block.kind == "reasoning":  # clients drop unsigned thinking from the history; we never check it
            signature = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _summary(self, generation: Generation) -> dict[str, Any]:
        # As a tool_use, a broken call would be run with no arguments.
        content = [
            {"type": "text", "text": f"{block.name} {block.text}"}
            if block.is_broken_call
            else _content(block)
            for block in self._blocks
        ]
        return {**self._head, "content": content, **_ending(generation), "usage": _usage(generation)}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = whole_arguments(block.text) or {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _ending(generation: Generation) -> dict[str, Any]:
    choice = generation.choices[0]
    if choice.finish == "stop" and isinstance(choice.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
    return {"stop_reason": _STOP_REASONS[choice.finish or "stop"], "stop_sequence": None}


def _usage(generation: Generation) -> dict[str, int]:
    usage = generation.usage()
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    }
