# SPDX-License-Identifier: Apache-2.0
"""The answer of `/v1/responses`."""

import itertools
import time
from typing import Any

from hostler_engine.server.answer import named_event
from hostler_engine.server.apis.blocks import Block, BlocksFormat, Events
from hostler_engine.server.apis.choices import new_id
from hostler_engine.server.errors import ApiError
from hostler_engine.server.generation import Generation

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesFormat(BlocksFormat):
    def __init__(self, echoed: dict[str, Any], namespaces: list[str], *, streams: bool) -> None:
        super().__init__(streams=streams)
        self._namespaces = namespaces
        self._numbers = itertools.count()
        self._begun = False
        self._response: dict[str, Any] = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": False,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def last_events(self, generation: Generation) -> bytes:
        response = self._summary(generation)
        return self._encode({"type": f"response.{response['status']}", "response": response})

    def failure(self, error: ApiError) -> bytes:
        failed = self._response | {
            "status": "failed",
            "error": {"code": "server_error", "message": error.message},
        }
        opening = [] if self._begun else [{"type": "response.created", "response": self._response}]
        return b"".join(map(self._encode, [*opening, {"type": "response.failed", "response": failed}]))

    def _encode(self, data: dict[str, Any]) -> bytes:
        return named_event(data | {"sequence_number": next(self._numbers)})

    def _begin(self, generation: Generation) -> Events:
        self._begun = True
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def _open(self, block: Block) -> Events:
        yield {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item(block, done=False),
        }
        if block.kind != "call":
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def _fill(self, block: Block, text: str) -> Events:
        extra: dict[str, Any] = {"logprobs": []} if block.kind == "content" else {}
        yield {"type": f"response.{_STREAMS[block.kind]}.delta", **_place(block), "delta": text, **extra}

    def _close(self, block: Block) -> Events:
        done = {"type": f"response.{_STREAMS[block.kind]}.done", **_place(block)}
        item = self._item(block, done=True)
        if block.kind == "call":
            yield done | {"name": item["name"], "arguments": block.text}
        else:
            yield done | {"text": block.text} | ({"logprobs": []} if block.kind == "content" else {})
            yield {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _summary(self, generation: Generation) -> dict[str, Any]:
        usage = generation.usage()
        cut_short = generation.choices[0].finish == "length"
        return self._response | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item(block, done=True) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def _item(self, block: Block, *, done: bool) -> dict[str, Any]:
        status = (
            "in_progress"
            if not done
            else "incomplete"
            if block.cut_short or block.is_broken_call
            else "completed"
        )
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        content = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = item | {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": block.text,
        }
        for namespace in self._namespaces:
            if block.name.startswith(f"{namespace}."):
                return call | {"namespace": namespace, "name": block.name.removeprefix(f"{namespace}.")}
        return call


def _place(block: Block) -> dict[str, Any]:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> dict[str, Any]:
    part = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part
