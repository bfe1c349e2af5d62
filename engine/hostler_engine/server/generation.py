# SPDX-License-Identifier: Apache-2.0
"""One request on its way through the core: its sequences go in, and their tokens come out as parsed text."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hostler_api.metrics import Metric
from hostler_engine.protocol.messages import Output, Submit
from hostler_engine.protocol.sampling import Sampling, TokenLogprobs
from hostler_engine.server import limits
from hostler_engine.server.chat_formats.json_text import parse_arguments
from hostler_engine.server.chat_formats.output_parser import OutputParser
from hostler_engine.server.chat_formats.scanner import Part, merge_parts
from hostler_engine.server.errors import ApiError, internal_error
from hostler_engine.server.metrics import SequenceTimer, TrafficMetrics
from hostler_engine.server.packed_logprobs import PackedBatch, PackedLogprobs
from hostler_engine.server.request_record import RequestRecord, Usage
from hostler_engine.server.state import ServerState
from hostler_engine.server.stop_strings import StopStrings
from hostler_engine.server.structured_output import StructuredOutput
from hostler_engine.server.tokenizer import IncrementalDetokenizer

logger = logging.getLogger(__name__)

FinishReason = Literal["stop", "length", "tool_calls"]
_DELTA_BYTES = 400  # A delta takes about this much, without its log-probabilities.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    """The most tokens to generate. With 0, the prompt is only scored."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A request of any protocol, validated and tokenized."""

    prompts: Sequence[Prompt]
    n: int
    """The number of choices for each prompt."""
    sampling: Sampling
    priority: int
    cache_salt: str
    structured_output: StructuredOutput | None
    stop: Sequence[str]
    include_stop: bool
    eos_token_ids: frozenset[int]
    token_bytes: Callable[[int], bytes]
    """Gives the bytes that a token adds to the text, which are none for a skipped special token."""
    make_parser: Callable[[], OutputParser] | None
    drop_leading_space: bool = False


class Delta(Struct, kw_only=True, gc=False):
    """What a choice has gained from one output of the core.

    A paused reader leaves many of them, and a garbage collection that walked them would hold the event loop.
    """

    choice: "Choice"
    is_first: bool
    tokens: Sequence[int]
    logprobs: Iterable[TokenLogprobs]
    parts: list[Part]
    finish_reason: FinishReason | None
    num_output_tokens: int
    """The choice's tokens so far, with these."""
    num_bytes: int = _DELTA_BYTES
    """About how much memory it takes."""


class Choice:
    """One sequence of a request. It detokenizes and parses the core's tokens, and decides when they end."""

    def __init__(
        self, index: int, prompt: Prompt, request: GenerationRequest, *, is_streamed: bool = False
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.prompt_logprobs = PackedLogprobs()
        self.num_cached_tokens = 0
        self.num_reasoning_tokens = 0
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        """The client's stop string or stop token, if one ended the choice."""
        self._request = request
        self._is_streamed = is_streamed
        self._logprobs = PackedLogprobs()  # A stream's are in its deltas instead.
        self._parts: list[Part] = []
        self._detokenizer = IncrementalDetokenizer(
            request.token_bytes, drop_leading_space=request.drop_leading_space
        )
        self._stop_strings = StopStrings(request.stop, include_stop=request.include_stop)
        self._parser = request.make_parser() if request.make_parser else None
        self._is_plain_text = self._parser is None and not request.stop
        self._stop_tokens = frozenset(request.sampling.stop_tokens)

    @property
    def num_logprob_bytes(self) -> int:
        """The memory of the log-probabilities that the choice keeps until its response ends."""
        return self.prompt_logprobs.num_bytes + self._logprobs.num_bytes

    def update(self, output: Output) -> Delta:
        """Takes an output token by token, so that the result does not depend on how many a step yields.

        The choice may finish before the core's sequence does, as on a stop string.
        """
        start = len(self.tokens)
        if start == 0:
            self.prompt_logprobs.extend(output.prompt_logprobs)
            self.num_cached_tokens = output.cached_tokens

        parts: list[Part] = []
        tokens = output.tokens[: self.prompt.max_tokens - start]
        if self._is_plain_text and self._stop_tokens.isdisjoint(tokens):  # None of them can end the choice.
            self.tokens += tokens
            parts = self._parse(self._detokenizer.feed(*tokens))
        else:
            for token in tokens:
                parts += self._append_token(token)
                if self.finish_reason:
                    break
        if output.finish and not self.finish_reason:
            self.finish_reason = "stop" if output.finish == "stop" and self.prompt.max_tokens else "length"
        if self.finish_reason:
            parts += self._parse("", last=True)
        self._parts += parts
        if self.finish_reason == "stop" and self._made_complete_calls():
            self.finish_reason = "tool_calls"

        logprobs = None
        if entries := output.logprobs[: len(self.tokens) - start]:
            if self._is_streamed:
                logprobs = PackedBatch.pack(entries)
            else:
                self._logprobs.extend(entries)
        return Delta(
            choice=self,
            is_first=start == 0 and bool(self.tokens or self.finish_reason),
            tokens=tuple(self.tokens[start:]),
            logprobs=logprobs or (),
            num_bytes=_DELTA_BYTES + (logprobs.num_bytes if logprobs else 0),
            parts=merge_parts(parts) if len(parts) > 1 else parts,
            finish_reason=self.finish_reason,
            num_output_tokens=len(self.tokens),
        )

    def as_one_delta(self) -> Delta:
        """Returns all of the choice's output, for a response that is not streamed."""
        return Delta(
            choice=self,
            is_first=True,
            tokens=self.tokens,
            logprobs=self._logprobs,
            parts=merge_parts(self._parts),
            finish_reason=self.finish_reason,
            num_output_tokens=len(self.tokens),
        )

    def _append_token(self, token: int) -> list[Part]:
        self.tokens.append(token)
        sampling = self._request.sampling
        may_stop = len(self.tokens) > sampling.min_tokens
        if may_stop and token in self._stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = None if token in self._request.eos_token_ids else token
            if not self._request.include_stop:
                return []
        parts = self._parse(self._detokenizer.feed(token))
        if self._parser is not None and self._parser.complete:
            self.finish_reason = "stop"
        if parts and parts[0].kind == "reasoning":
            self.num_reasoning_tokens = len(self.tokens)
        return parts

    def _parse(self, text: str, *, last: bool = False) -> list[Part]:
        if self._parser is not None:
            parts = self._parser.feed(text, last=last)
        else:
            parts = [Part("content", text)] if text else []
        may_stop = len(self.tokens) > self._request.sampling.min_tokens
        parts = self._stop_strings.feed(parts, may_stop=may_stop, last=last)
        if self._stop_strings.stopped_by is not None:
            self.finish_reason = "stop"
            self.stop_reason = self._stop_strings.stopped_by
        return parts

    def _made_complete_calls(self) -> bool:
        calls = [part.text for part in merge_parts(self._parts) if part.kind == "arguments"]
        return bool(calls) and all(parse_arguments(arguments) is not None for arguments in calls)


class Generation:
    """A running request: its sequences in the core, and the deltas that wait to be sent.

    Outputs are processed as they come, so a slow client delays neither a stop string nor a metric. A request
    whose unsent output passes its bound fails.
    """

    def __init__(
        self,
        state: ServerState,
        request: GenerationRequest,
        record: RequestRecord,
        traffic: TrafficMetrics,
        *,
        is_streamed: bool,
    ) -> None:
        """Takes places in the queue, or raises `ApiError`. Call `start`, and in the end `close`."""
        self._num_places = len(request.prompts) * request.n
        state.check_queue_space(record.key, self._num_places)
        state.queue_places.take(record.key, self._num_places)
        self.choices: list[Choice] = []
        self.error: ApiError | None = None
        self.updated = asyncio.Event()
        self._state = state
        self._engine = state.engine
        self._request = request
        self._record = record
        self._traffic = traffic
        self._is_streamed = is_streamed
        self._deltas: deque[Delta] = deque()
        self._num_held_bytes = 0
        self._unfinished: dict[int, tuple[Choice, SequenceTimer]] = {}

    @property
    def finished(self) -> bool:
        return not self._num_places

    @property
    def next_delta(self) -> Delta | None:
        return self._deltas[0] if self._deltas else None

    async def start(self) -> None:
        """Submits the sequences. Encoding many long prompts takes a while, so others may run in between."""
        self._record.submitted_at = slice_start = time.monotonic()
        for prompt in self._request.prompts:
            for offset in range(self._request.n):
                if time.monotonic() - slice_start > limits.LOOP_SLICE_SECONDS:
                    await asyncio.sleep(0)
                    slice_start = time.monotonic()
                if not self.finished and not self._engine.ready:
                    self.on_failure(self._engine.not_ready_error())
                if self.finished:
                    return
                self._submit(prompt, _wrap_to_int64(self._request.sampling.seed + offset))

    def close(self) -> None:
        """Gives back all that the request holds, and completes its record."""
        self.abort()
        self._release_bytes(self._num_held_bytes)
        self._deltas.clear()
        self._record.usage = self.usage()
        self._record.finish_reasons = sorted({choice.finish_reason or "abort" for choice in self.choices})

    def take_delta(self) -> Delta:
        delta = self._deltas.popleft()
        self._release_bytes(delta.num_bytes)
        return delta

    def usage(self) -> Usage:
        first_choices = self.choices[:: self._request.n]  # A prompt counts once, whatever its choices.
        return Usage(
            prompt_tokens=sum(len(choice.prompt.tokens) for choice in first_choices),
            cached_tokens=sum(choice.num_cached_tokens for choice in first_choices),
            output_tokens=sum(len(choice.tokens) for choice in self.choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
        )

    def abort(self, reason: str = "abort") -> None:
        """Takes the unfinished sequences out of the core, and counts them under `reason`."""
        for sequence_id in self._unfinished:
            self._engine.abort(sequence_id)
            self._traffic.count_finished(reason)
        self._unfinished.clear()
        self._release_places(self._num_places)
        self.updated.set()

    def on_failure(self, error: ApiError, reason: str = "error") -> None:
        if self.error is None:
            self.error = error
            self._record.fail(error)
        self.abort(reason)

    def drop_output(self, error: ApiError, reason: str = "error") -> None:
        """Fails the request at once, without sending the deltas that wait."""
        self._release_bytes(sum(delta.num_bytes for delta in self._deltas))
        self._deltas.clear()
        self.on_failure(error, reason)

    def on_output(self, output: Output) -> None:
        if output.refused:
            self.on_failure(ApiError(400, f"The engine refused this request: {output.error}"), "abort")
            self._record.cause = "refused_by_engine"
            return
        if output.finish == "error":
            logger.warning("A request failed in the engine: %s", output.error)
            message = f"The engine failed on this request: {output.error}"
            self.on_failure(ApiError(500, message, code="engine_error"))
            return
        choice, timer = self._unfinished[output.id]
        earlier_logprob_bytes = choice.num_logprob_bytes
        try:
            delta = choice.update(output)
        except Exception:  # This runs on the core's connection, which must outlive any one request.
            logger.exception("Cannot read a request's output")
            self.on_failure(internal_error())
            return

        metrics = self._engine.metrics
        metrics.count(Metric.GENERATION_TOKENS, len(delta.tokens))
        if delta.is_first:
            metrics.count(Metric.PROMPT_TOKENS, len(choice.prompt.tokens))
            timer.on_first_output(output.queue_seconds)
            if self._record.first_token_at is None:
                self._record.scheduled_at = timer.schedule_time
                self._record.first_token_at = timer.first_token_time
        elif delta.tokens:
            timer.on_later_output()
        if delta.finish_reason:
            del self._unfinished[output.id]
            self._release_places(1)
            self._engine.abort(output.id)  # The core is still running it if it ended on a stop string.
            self._traffic.count_finished("length" if delta.finish_reason == "length" else "stop")
            timer.on_finish(len(choice.prompt.tokens), delta.num_output_tokens)
        self._hold(delta, choice.num_logprob_bytes - earlier_logprob_bytes)

    def _hold(self, delta: Delta, num_kept_bytes: int) -> None:
        """Counts an output against the bounds, and queues a stream's delta."""
        is_queued = self._is_streamed and bool(delta.tokens or delta.finish_reason)
        if num_bytes := num_kept_bytes + is_queued * delta.num_bytes:
            if (error := self._overflow_error(num_bytes)) is not None:
                self.drop_output(error, "abort")
                return
            self._num_held_bytes += num_bytes
            self._state.output_bytes.take(self._record.key, num_bytes)
        if is_queued:
            self._deltas.append(delta)
        if is_queued or self.finished:
            self.updated.set()

    def _overflow_error(self, num_bytes: int) -> ApiError | None:
        if self._num_held_bytes + num_bytes > limits.MAX_OUTPUT_BYTES:
            size = f"{limits.MAX_OUTPUT_BYTES // 2**20} MiB"
            if self._is_streamed:
                message = f"Over {size} of this stream are unread, so it was ended. Read it as it comes."
                return ApiError(400, message, code="output_unread")
            message = f"The log-probabilities take over {size}. Stream the answer, or ask for fewer."
            return ApiError(400, message, param="logprobs", code="output_too_large")
        # A reader that keeps up holds next to nothing, and must not suffer for those that do not.
        if self._num_held_bytes < limits.FREE_OUTPUT_BYTES:
            return None
        if not self._state.output_bytes.admits(self._record.key, num_bytes, limits.MAX_HELD_OUTPUT_BYTES):
            message = "Too much output waits to be sent. Stream the answer, and read it as it comes."
            return ApiError(429, message, code="output_full")
        return None

    def _release_bytes(self, num_bytes: int) -> None:
        self._num_held_bytes -= num_bytes
        self._state.output_bytes.release(self._record.key, num_bytes)

    def _release_places(self, num_places: int) -> None:
        self._num_places -= num_places
        self._state.queue_places.release(self._record.key, num_places)

    def _submit(self, prompt: Prompt, seed: int) -> None:
        request = self._request
        choice = Choice(len(self.choices), prompt, request, is_streamed=self._is_streamed)
        self.choices.append(choice)
        sequence_id = self._engine.new_sequence_id()
        timer = SequenceTimer(self._traffic.histograms, self._record.arrived_at)
        self._unfinished[sequence_id] = (choice, timer)
        message = Submit(
            id=sequence_id,
            prompt=prompt.tokens,
            max_tokens=max(1, prompt.max_tokens),
            sampling=replace(request.sampling, seed=seed),
            priority=request.priority,
            cache_salt=request.cache_salt,
            grammar=request.structured_output.grammar if request.structured_output else None,
            tenant=self._record.key,
            wants_all_drafts=self._record.wants_all_drafts,
            wants_no_drafts=self._record.wants_no_drafts,
        )
        self._engine.submit(message, self)


def _wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
