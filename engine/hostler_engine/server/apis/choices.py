# SPDX-License-Identifier: Apache-2.0
"""What the answers of chat and text completions share."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.server.answer import event
from hostler_engine.server.apis.options import Options, StreamOptions
from hostler_engine.server.choice import Choice, Delta
from hostler_engine.server.errors import ApiError
from hostler_engine.server.generation import Generation, Usage
from hostler_engine.server.text.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)


class ChoicesFormat(ABC):
    def __init__(
        self, options: Options, tokenizer: Tokenizer | None, model: str, prefix: str, kind: str
    ) -> None:
        self.streams = bool(options.stream)
        self._options = options
        self._stream_options = options.stream_options or StreamOptions()
        self._tokenizer = tokenizer
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}

    @abstractmethod
    def _body(self, delta: Delta) -> dict[str, Any]:
        """A choice's own fields."""

    @abstractmethod
    def _place_prompt(self, fields: dict[str, Any], answer: dict[str, Any], choice: dict[str, Any]) -> None:
        """Puts the fields about the prompt where vLLM has them."""

    def whole(self, generation: Generation) -> dict[str, Any]:
        answer = self._answer([choice.whole() for choice in generation.choices])
        return answer | {"usage": _usage(generation.usage())}

    def events(self, delta: Delta, generation: Generation) -> bytes:
        answer = self._answer([delta])
        if self._stream_options.continuous_usage_stats:
            choice = delta.choice
            answer["usage"] = _usage(
                Usage(len(choice.prompt.tokens), choice.cached_tokens, delta.generated, 0)
            )
        return event(answer)

    def last_events(self, generation: Generation) -> bytes:
        if not self._stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": _usage(generation.usage())}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.for_openai()) + _DONE

    def _answer(self, deltas: list[Delta]) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        answer = self._head | {"choices": choices}
        for delta in deltas:
            choice = {"index": delta.choice.index, **self._body(delta), "finish_reason": delta.finish}
            if delta.finish:
                choice["stop_reason"] = delta.choice.stop_reason
            if self._options.return_token_ids:
                choice["token_ids"] = delta.tokens
            if delta.first:
                self._place_prompt(self._prompt_fields(delta.choice), answer, choice)
            choices.append(choice)
        return answer

    def _prompt_fields(self, choice: Choice) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._options.return_token_ids:
            fields["prompt_token_ids"] = choice.prompt.tokens
        if (count := self._options.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [
                None,
                *(self._by_id(entry, count) for entry in choice.prompt_logprobs),
            ]
        return fields

    def _by_id(self, entry: TokenLogprobs, count: int) -> dict[int, dict[str, Any]]:
        ranked = [(token, logprob, rank) for rank, (token, logprob) in enumerate(entry.top[:count], 1)]
        return {
            token: {"logprob": finite(logprob), "rank": rank, "decoded_token": self._name(token)}
            for token, logprob, rank in [(entry.token, entry.logprob, entry.rank), *ranked]
        }

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        """Distinct for each token, since names serve as keys. OpenAI writes part of a character as bytes."""
        raw = self._bytes(token)
        if self._options.return_tokens_as_token_ids or not raw:
            return f"token_id:{token}"
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
