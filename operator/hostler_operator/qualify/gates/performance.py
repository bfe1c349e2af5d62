# SPDX-License-Identifier: Apache-2.0
"""The `performance` gate: tokens a second in cold prefill and in decode, and the acceptance length."""

import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.metrics import PLAIN_MARK, Metric
from hostler_operator.parsing.json_loader import load_json
from hostler_operator.qualify.client import CHAT, COMPLETIONS, ModelClient, map_concurrently, user_turn
from hostler_operator.qualify.evidence import Item
from hostler_operator.qualify.gates.audit import read_counters
from hostler_operator.qualify.gates.gate import Gate, Outcome
from hostler_operator.qualify.gates.texts import fresh_text
from hostler_operator.qualify.responses import Usage
from hostler_operator.qualify.transport import MAX_REPLY_VALUES, FaultError, UnsupportedError

ACCEPTANCE = "acceptance"  # The id of the acceptance length's item.
_DRAFTS = Metric.DRAFTS.exported
_ACCEPTED = Metric.ACCEPTED.exported
_WORDS_PER_TOKEN = 0.83  # This holds for our text, under most tokenizers.


@dataclass(frozen=True)
class Workload:
    """What is timed. The fields' names are stored in the gate's contract."""

    prefills: list[int]
    concurrencies: list[int]
    tokens: int
    repeats: int


_WORKLOADS = {
    "Short": Workload(prefills=[512], concurrencies=[1, 4], tokens=17, repeats=1),
    "Full": Workload(prefills=[512, 3072, 32768], concurrencies=[1, 2, 4, 8], tokens=129, repeats=3),
}


class _StreamTiming(NamedTuple):
    first_token_at: float
    last_token_at: float
    tokens_after_first: int


def _request(client: ModelClient, words: int, tokens: int) -> tuple[str, dict[str, object]]:
    prompt = fresh_text(words)
    if client.report is None and client.supports_chat:  # Some servers have nothing but chat.
        return CHAT, {
            "messages": user_turn(f"{prompt}\nContinue at length."),
            "max_tokens": tokens,
            "ignore_eos": True,
        }
    return COMPLETIONS, {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}


async def _prefill_speed(client: ModelClient, length: int) -> float:
    request = _request(client, int(length * _WORDS_PER_TOKEN), 1)
    start = time.perf_counter()
    reply = await client.send(*request)
    return (reply.prompt_tokens - reply.cached_tokens) / (time.perf_counter() - start)


def _has_token(choice: dict[str, Any]) -> bool:
    return choice.get("text") is not None or bool((choice.get("delta") or {}).keys() - {"role"})


async def _time_stream(client: ModelClient, tokens: int, mark: str = PLAIN_MARK) -> _StreamTiming:
    path, fields = _request(client, 8, tokens)
    fields["cache_salt"] = secrets.token_hex(16)  # Lookup would otherwise draft from the earlier answers.
    body = client.request_body(fields | {"stream": True, "stream_options": {"include_usage": True}})
    times = []
    usage = None
    async with client.transport.stream(path, body, mark=mark) as response:
        async for line in response.aiter_lines():
            if not line.startswith("data:") or "{" not in line:
                continue
            try:
                event = dict(load_json(line[5:], MAX_REPLY_VALUES))
                usage = event.get("usage") or usage
                if any(map(_has_token, event.get("choices") or [])):
                    times.append(time.perf_counter())
            except (ValueError, TypeError, AttributeError):
                raise FaultError(f"a stream held {client.transport.excerpt(line)}") from None
            if "error" in event:
                raise FaultError(f"a stream ended in {client.transport.excerpt(line)}")
    counts = Usage.parse(usage or {"completion_tokens": len(times)})
    client.prompt_tokens += counts.prompt_tokens
    client.completion_tokens += counts.completion_tokens
    if len(times) < 2:
        raise UnsupportedError("the server streamed too little to time")
    return _StreamTiming(times[0], times[-1], tokens_after_first=counts.completion_tokens - 1)


async def _decode_speed(client: ModelClient, concurrency: int, tokens: int) -> float:
    streams = await map_concurrently(
        partial(_time_stream, client), [tokens] * concurrency, client.safe_concurrency(64 + tokens)
    )
    start = min(stream.first_token_at for stream in streams)
    end = max(stream.last_token_at for stream in streams)
    return sum(stream.tokens_after_first for stream in streams) / (end - start)


async def _stream_with_all_drafts(client: ModelClient, workload: Workload) -> bool:
    """Returns whether the server allows it. They go one at a time, since a prefill limits a step's depth."""
    if not (mark := client.transport.endpoint.all_drafts_mark):
        return False
    is_allowed = False
    for _ in range(sum(workload.concurrencies)):
        with suppress(UnsupportedError):
            await _time_stream(client, workload.tokens, mark)
            is_allowed = True
    return is_allowed


async def _run(workload: Workload, client: ModelClient) -> Outcome:
    before = await read_counters(client.transport, [_DRAFTS, _ACCEPTED])
    measurements = {
        f"prefill-{length}": partial(_prefill_speed, client, length) for length in workload.prefills
    }
    for concurrency in workload.concurrencies:
        measurements[f"decode-c{concurrency}"] = partial(_decode_speed, client, concurrency, workload.tokens)
    items = []
    refusals = []
    for name, measure in measurements.items():
        try:
            items.append(Item(id=name, value=median([await measure() for _ in range(workload.repeats)])))
        except UnsupportedError as error:  # Most often the prompt is too long for this model.
            refusals.append(error)
    if not items:
        raise refusals[0]
    detail = ", ".join(f"{item.id} {item.value:,.0f}" for item in items) + " tokens/s"
    capacity = client.report.capacity if client.report else None
    if capacity and capacity.drafts_by_default and client.settings.floors.acceptance_length is None:
        # These prompts are random, so an acceptance that nobody asked for would only add noise to a verdict.
        return Outcome("measured", f"{detail}, without drafts", items)
    caveat = ""
    if capacity and capacity.min_draft_depth < capacity.draft_depth:
        # Those steps picked their depths by their timings, and may have verified no draft at all.
        timed = await read_counters(client.transport, [_DRAFTS, _ACCEPTED])
        if await _stream_with_all_drafts(client, workload):
            before = timed
        else:
            caveat = f"; the steps picked their own depths, for lack of the server's {TOKEN_VARIABLE}"
    after = await read_counters(client.transport, [_DRAFTS, _ACCEPTED])
    drafts = after.get(_DRAFTS, 0) - before.get(_DRAFTS, 0)
    accepted = after.get(_ACCEPTED, 0) - before.get(_ACCEPTED, 0)
    if drafts >= 1:
        items.append(Item(id=ACCEPTANCE, value=1 + accepted / drafts))
        detail += f"; acceptance length {items[-1].value:.2f}"
    return Outcome("measured", detail + caveat, items)


def performance(form: str) -> Gate:
    return Gate("performance", partial(_run, _WORKLOADS[form]), method=asdict(_WORKLOADS[form]))
