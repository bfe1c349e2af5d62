# SPDX-License-Identifier: Apache-2.0
"""Sends a workload to an engine, and times it. Round n asks every candidate for the same tokens."""

import asyncio
import json
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp

from hostler_api.metrics import QUALIFICATION_HEADER
from hostler_operator.qualify.client import COMPLETIONS, ModelClient
from hostler_operator.qualify.gates.long_passage import long_text
from hostler_operator.qualify.transport import FaultError
from hostler_operator.tune.trials import Round
from hostler_operator.tune.workload import Shape, Workload

_TEXT_CHARACTERS = 2**15
_NEW_TEXT_CUE = "\n\nThe log ends here. What follows is an essay on another subject.\n\n"
_COPY_CUE = "\n\nHere is that part of the log again, word for word:\n\n"
_COPIED_START = 16  # The prompt ends with this much of the copy, which any model then continues.
_UNIQUE_START = 4
_MARK = "tuning"  # Unlike the gates' own, it leaves the engine its default drafts.
_TEMPERATURE = 0.8  # Greedy text falls into loops, which drafts would guess too well.
_WARM_UP_TOKENS = 8


@dataclass
class _Stream:
    """One request. Its events are timed as they come and parsed later, or this client would be the limit."""

    body: bytes
    sent_at: float | None = None
    arrivals: list[float] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    is_done: bool = False

    def tokens(self) -> int:
        """Returns the tokens that have come. Raises `FaultError` for a stream that failed."""
        events = self.content.rpartition(b"\n\n")[0].rsplit(b"\n\n", 2)[-2:]
        for event in reversed(events):
            if event.startswith(b"data: {"):
                fields = json.loads(event.removeprefix(b"data: "))
                if "error" in fields:
                    raise FaultError(fields["error"]["message"])
                return int(fields["usage"]["completion_tokens"])
        return 0


class Traffic:
    def __init__(self, client: ModelClient, workload: Workload, clients: int) -> None:
        self._client = client
        self._turns = [workload.turns_of(number, clients) for number in range(clients)]
        self._text: list[int] = []
        self._cues: dict[bool, list[int]] = {}

    async def warm_up(self, max_seconds: float) -> None:
        """Puts each client's earlier turns into the prefix cache."""
        self._text, self._cues[False], self._cues[True] = [
            await self._client.tokenize({"prompt": text, "add_special_tokens": False})
            for text in (long_text(_TEXT_CHARACTERS), _NEW_TEXT_CUE, _COPY_CUE)
        ]
        longest = (max(turns, key=lambda shape: shape.cached) for turns in self._turns)
        shapes = [
            [Shape(cached=shape.cached, fresh=1, output=min(shape.output, _WARM_UP_TOKENS))]
            for shape in longest
        ]
        await self._send_all(self._streams(shapes, "warm-up"), max_seconds)

    async def run_round(self, number: int, max_seconds: float) -> Round:
        """A round that runs out of time is scored on the tokens that had come."""
        streams = self._streams(self._turns, str(number))
        began = time.perf_counter()
        await self._send_all(streams, max_seconds)
        return _summary(streams, began, time.perf_counter())

    def _streams(self, shapes: list[list[Shape]], round_name: str) -> list[list[_Stream]]:
        return [
            [self._stream(shape, client, f"{round_name} {client} {turn}") for turn, shape in enumerate(turns)]
            for client, turns in enumerate(shapes)
        ]

    def _stream(self, shape: Shape, client: int, name: str) -> _Stream:
        rng = random.Random(name)
        fresh = self._excerpt(shape.fresh, rng)
        ending = self._cues[shape.copies] + (fresh[_UNIQUE_START:][:_COPIED_START] if shape.copies else [])
        if len(fresh) > 2 * len(ending):
            fresh[-len(ending) :] = ending
        fields = {
            "prompt": self._excerpt(shape.cached, random.Random(client)) + fresh,
            "max_tokens": shape.output,
            "ignore_eos": True,
            "temperature": 0 if shape.copies else _TEMPERATURE,
            "seed": rng.randrange(2**31),
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        return _Stream(json.dumps(self._client.request_body(fields)).encode())

    def _excerpt(self, length: int, rng: random.Random) -> list[int]:
        """Returns that many tokens of text, after a few random ones that keep it from another's prefix."""
        start = rng.randrange(len(self._text))
        repeats = 2 + length // len(self._text)
        return (rng.choices(self._text, k=_UNIQUE_START) + (self._text * repeats)[start:])[:length]

    async def _send_all(self, streams: list[list[_Stream]], max_seconds: float) -> None:
        endpoint = self._client.transport.endpoint
        headers = {"Content-Type": "application/json", QUALIFICATION_HEADER: _MARK}
        if endpoint.key:
            headers["Authorization"] = f"Bearer {endpoint.key}"
        async with aiohttp.ClientSession(
            endpoint.url,
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        ) as http:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(max_seconds), asyncio.TaskGroup() as clients:
                        for turns in streams:
                            clients.create_task(self._send_in_turn(http, turns))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _send_in_turn(self, http: aiohttp.ClientSession, turns: list[_Stream]) -> None:
        for stream in turns:
            stream.sent_at = time.perf_counter()
            try:
                async with http.post(COMPLETIONS, data=stream.body) as response:
                    if not response.ok:
                        cause = self._client.transport.excerpt(await response.text())
                        raise FaultError(f"a request got {response.status}: {cause}")
                    async for chunk in response.content.iter_any():
                        stream.arrivals.append(time.perf_counter())
                        stream.content += chunk
            except aiohttp.ClientError as error:
                raise FaultError(f"a stream broke: {error}") from None
            stream.tokens()
            stream.is_done = True


def _summary(streams: list[list[_Stream]], began: float, ended: float) -> Round:
    """A request that was cut short has waited until the end, for its first token or for its next."""
    waited = 0.0
    first_tokens: dict[bool, list[float]] = {False: [], True: []}
    gaps = []
    for turns in streams:
        for turn, stream in enumerate(turns):
            if stream.sent_at is not None:
                times = stream.arrivals if stream.is_done else [*stream.arrivals, ended]
                waited += times[-1] - stream.sent_at
                first_tokens[turn > 0].append(times[0] - stream.sent_at)
                gaps += [later - earlier for earlier, later in pairwise(times)]
    everything = [stream for turns in streams for stream in turns]
    is_cut_short = not all(stream.is_done for stream in everything)
    later_turns = first_tokens[True] + (first_tokens[False] if is_cut_short else [])
    return Round(
        seconds=ended - began,
        tokens=sum(stream.tokens() for stream in everything),
        waited=waited,
        first_token=_percentile(later_turns, 0.95),
        token_gap=_percentile(gaps, 0.99),
        is_cut_short=is_cut_short,
    )


def _percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else 0
