# SPDX-License-Identifier: Apache-2.0
"""`/v1/chat/completions`"""

from collections import Counter
from typing import Any

from hostler_engine.server.apis.bounds import check_echo
from hostler_engine.server.apis.chat_job import chat_job
from hostler_engine.server.apis.chat_request import ChatRequest, text_of
from hostler_engine.server.apis.choices import ChoicesFormat, finite, new_id
from hostler_engine.server.choice import Delta
from hostler_engine.server.job import Job
from hostler_engine.server.service import Service
from hostler_engine.server.text.tokenizer import Tokenizer

__all__ = ["ChatRequest", "prepare"]


def prepare(request: ChatRequest, service: Service) -> tuple[Job, "ChatFormat"]:
    name = service.served_name(request.model)
    return chat_job(request, service), ChatFormat(request, service.loaded()[0].tokenizer, name)


class ChatFormat(ChoicesFormat):
    def __init__(self, request: ChatRequest, tokenizer: Tokenizer | None, model: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, tokenizer, model, "chatcmpl-", kind)
        last = request.messages[-1]
        self._echo = text_of(last.content, "messages") if request.echo and last.role == "assistant" else ""
        check_echo(len(self._echo), request)
        self._wants_logprobs = bool(request.logprobs)
        self._calls: Counter[int] = Counter()  # begun, for each choice

    def _body(self, delta: Delta) -> dict[str, Any]:
        logprobs = None
        if self._wants_logprobs:
            content = [
                self._scored(entry.token, entry.logprob)
                | {"top_logprobs": [self._scored(*top) for top in entry.top]}
                for entry in delta.logprobs
            ]
            logprobs = {"content": content}
        return {"delta" if self.streams else "message": self._message(delta), "logprobs": logprobs}

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self._echo} if delta.first else {}
        calls: list[dict[str, Any]] = []
        index = delta.choice.index
        for kind, text in delta.parts:
            if kind == "content":
                message["content"] = message.get("content", "") + text
            elif kind == "reasoning":  # clients are split between the two names
                message["reasoning"] = message["reasoning_content"] = text
            elif kind == "call":
                self._calls[index] += 1
                function = {"name": text, "arguments": ""}
                calls.append(
                    {
                        "index": self._calls[index] - 1,
                        "id": new_id("call_"),
                        "type": "function",
                        "function": function,
                    }
                )
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
        if calls:
            message["tool_calls"] = calls
        if calls and not self.streams:
            message["content"] = message["content"] or None
            for call in calls:
                del call["index"]
        return message

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": finite(logprob), "bytes": list(self._bytes(token))}

    def _place_prompt(self, fields: dict[str, Any], answer: dict[str, Any], choice: dict[str, Any]) -> None:
        answer.update(fields)
