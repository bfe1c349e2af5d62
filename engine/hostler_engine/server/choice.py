# SPDX-License-Identifier: Apache-2.0
"""One sequence of a request: the core's tokens in, the parts of an answer out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hostler_engine.protocol.messages import Output
from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.server.job import Job, Prompt
from hostler_engine.server.parsing.arguments import whole_arguments
from hostler_engine.server.parsing.scanner import Part, joined
from hostler_engine.server.text.detokenizer import Detokenizer

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """What a choice has gained."""

    choice: "Choice"
    first: bool
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs]
    parts: list[Part]
    finish: Finish | None
    generated: int  # tokens so far, these included


class Choice:
    def __init__(self, index: int, prompt: Prompt, job: Job) -> None:
        self.index = index
        self.prompt = prompt
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None  # the client's stop string or stop token, if one ended it
        self._job = job
        self._logprobs: list[TokenLogprobs] = []
        self._parts: list[Part] = []
        self._detokenizer = Detokenizer(job.token_bytes, job.stop, keep_stop=job.keep_stop)
        self._parser = job.new_parser() if job.new_parser else None

    def take(self, output: Output) -> Delta:
        """Goes token by token, so a step's yield changes nothing. It may finish before the core does."""
        start = len(self.tokens)
        if start == 0:
            self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
            self.cached_tokens = output.cached_tokens
        parts: list[Part] = []
        for token in output.tokens[: self.prompt.max_tokens - start]:
            self.tokens.append(token)
            parts += self._read(token)
            if self.finish:
                break
        if output.finish and not self.finish:
            self.finish = "stop" if output.finish == "stop" and self.prompt.max_tokens else "length"
        if self.finish:
            parts += self._parse(self._detokenizer.finish(), last=True)
        self._parts += parts
        if self.finish == "stop" and self._made_whole_calls():
            self.finish = "tool_calls"
        logprobs = output.logprobs[: len(self.tokens) - start]
        self._logprobs += logprobs
        first = start == 0 and bool(self.tokens or self.finish)
        parts = joined(parts) if len(parts) > 1 else parts
        return Delta(self, first, self.tokens[start:], logprobs, parts, self.finish, len(self.tokens))

    def whole(self) -> Delta:
        return Delta(
            self, True, self.tokens, self._logprobs, joined(self._parts), self.finish, len(self.tokens)
        )

    def _made_whole_calls(self) -> bool:
        calls = [part.text for part in joined(self._parts) if part.kind == "arguments"]
        return bool(calls) and all(whole_arguments(arguments) is not None for arguments in calls)

    def _read(self, token: int) -> list[Part]:
        sampling = self._job.sampling
        may_stop = len(self.tokens) > sampling.min_tokens
        if may_stop and token in sampling.stop_tokens:
            self.finish = "stop"
            self.stop_reason = None if token in self._job.eos_tokens else token
            if not self._job.keep_stop:
                return []
        in_call = self._parser is not None and self._parser.in_call  # a stop string would only break it
        parts = self._parse(self._detokenizer.feed(token, may_stop=may_stop and not in_call))
        if self._detokenizer.stopped_by is not None:
            self.finish, self.stop_reason = "stop", self._detokenizer.stopped_by
        if self._parser is not None and self._parser.complete:
            self.finish = "stop"
        if parts and parts[0].kind == "reasoning":
            self.reasoning_tokens = len(self.tokens)
        return parts

    def _parse(self, text: str, *, last: bool = False) -> list[Part]:
        if self._parser is not None:
            return self._parser.feed(text, last=last)
        return [Part("content", text)] if text else []
