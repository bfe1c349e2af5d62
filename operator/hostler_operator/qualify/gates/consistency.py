# SPDX-License-Identifier: Apache-2.0
"""The `consistency` gate: a server agrees with itself cold and cached, alone and batched, and with drafts.

In 16 bits, another batch can flip an expert and move one token by whole logits. So only medians are bounded,
and a comparison that misses its bound is tried once more, on other prompts, before it counts.
"""

import itertools
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from statistics import median

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_operator.qualify.bounds import consistency_bound, inconsistency
from hostler_operator.qualify.client import COMPLETIONS, ModelClient, map_concurrently
from hostler_operator.qualify.evidence import Item
from hostler_operator.qualify.gates.bits_per_byte import require_finite
from hostler_operator.qualify.gates.gate import Gate, Outcome
from hostler_operator.qualify.gates.texts import fresh_text
from hostler_operator.qualify.responses import Completion, ScoredToken, TokenizeResponse
from hostler_operator.qualify.transport import FaultError, UnsupportedError

_PROMPTS_BY_CONCURRENCY = {1: 3, 2: 4, 5: 5, 8: 8}
_TOKENS = 5
_SHORT_WORDS = 12
_REPEATED_WORDS = 4
_REPEATS = 3
# A server that states no cacheable length gets each of these in turn, until one hits.
_GUESSED_WORDS = (64, 1024, 4096)
_MAX_TOKENIZED_WORDS = 1024
_MAX_CACHED_TOKENS = 2**22

_Comparison = Callable[[int], Awaitable[float]]
"""Takes a number of prompts, and returns the median change of their log-probabilities."""


def _logprob_change(first: Completion, second: Completion) -> float:
    """Returns the median change over the prompt's tokens or over the generated ones, whichever is larger."""
    echoed = first.prompt_tokens if len(first.scored_tokens) > _TOKENS else 0
    pairs = list(zip(first.scored_tokens, second.scored_tokens, strict=False))
    in_prompt = [
        abs(require_finite(one.logprob) - require_finite(other.logprob)) for one, other in pairs[1:echoed]
    ]
    generated = []
    for one, other in pairs[echoed:]:
        generated += _top_logprob_changes(one, other) + _top_logprob_changes(other, one)
        if one.token != other.token:  # From here on, their contexts differ.
            break
    if not generated:
        raise UnsupportedError("the server gives no log-probabilities")
    return max(median(in_prompt or [0.0]), median(generated))


def _top_logprob_changes(one: ScoredToken, other: ScoredToken) -> list[float]:
    """Returns how far each of the likeliest tokens of `one` has moved in `other`.

    A token that has left the likeliest is only known to lie below the last of them.
    """
    others = {top.token: require_finite(top.logprob) for top in other.top_logprobs or [other]}
    changes = []
    for top in one.top_logprobs or [one]:
        logprob = require_finite(top.logprob)
        if top.token in others:
            changes.append(abs(logprob - others[top.token]))
        else:
            changes.append(max(0.0, logprob - min(others.values())))
    return changes


class _Comparisons:
    """The gate's comparisons. Those of batches share one set of prompts that ran alone."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self._alone: list[tuple[str, Completion]] = []

    async def batched(self, concurrency: int, count: int) -> float:
        """Returns the median change between prompts that run alone and the same ones in a batch."""
        if count > len(self._alone):
            prompts = [fresh_text(_SHORT_WORDS) for _ in range(max(count, *_PROMPTS_BY_CONCURRENCY.values()))]
            self._alone = list(zip(prompts, await map_concurrently(self._scored, prompts, 1), strict=True))
        prompts = [prompt for prompt, _ in self._alone[:count]]
        together = await map_concurrently(
            self._scored, prompts, min(concurrency, self._client.safe_concurrency(128))
        )
        return median(map(_logprob_change, (alone for _, alone in self._alone), together))

    def discard_prompts(self) -> None:
        """The next comparison gets new prompts."""
        self._alone = []

    async def cached(self, count: int) -> float:
        """Returns the median change between prompts that run cold and the same ones from the prefix cache."""
        if (report := self._client.report) is None:
            return await self._cached_at_a_guessed_length(count)
        length = report.capacity.shortest_cacheable_prompt
        if length is None or length > _MAX_CACHED_TOKENS:
            raise UnsupportedError("no prompt that fits the context and the cache is long enough for a hit")
        prompts = [await self._fresh_tokens(length) for _ in range(count)]
        median_change = await self._cold_and_cached(
            prompts, min(_TOKENS, report.capacity.max_model_len - length)
        )
        if median_change is None:
            raise FaultError(f"a repeated prompt of {length} tokens did not hit the prefix cache")
        return median_change

    async def drafted(self, count: int) -> float:
        """Returns the median change between answers that take no drafts, and ones that take all they can."""
        if not (mark := self._client.transport.endpoint.all_drafts_mark):
            raise UnsupportedError(f"it needs the server's {TOKEN_VARIABLE}")
        changes = []
        for _ in range(count):
            # A model goes on repeating such a prompt, so the drafts are right.
            prompt = " ".join([fresh_text(_REPEATED_WORDS)] * _REPEATS)
            fields = {"prompt": prompt, "max_tokens": _TOKENS, "logprobs": 5, "ignore_eos": True}
            plain = await self._client.send(COMPLETIONS, fields)
            changes.append(_logprob_change(plain, await self._client.send(COMPLETIONS, fields, mark)))
        return median(changes)

    async def chunked_prefill(self) -> str:
        """Sends a prompt that is one token longer than a prefill chunk, and returns a note on it."""
        client = self._client
        if client.report is None:
            raise UnsupportedError("the server does not say how long a chunk is")
        capacity = client.report.capacity
        length = capacity.max_batch_tokens + 1
        if length + 2 > capacity.max_model_len:
            return "every prompt fits one chunk"
        prompt = random.choices(range(capacity.vocab_size), k=length)
        try:
            reply = await client.complete(prompt, 2, logprobs=1)
        except UnsupportedError as error:
            raise FaultError(f"a prompt of {length} tokens, one more than a chunk, failed: {error}") from None
        logprobs = [require_finite(token.logprob) for token in reply.scored_tokens]
        if not logprobs or reply.prompt_tokens != length:
            raise FaultError(f"a prompt of {length} tokens, one more than a chunk, got no whole answer")
        return f"{length} tokens in two chunks work"

    async def _cached_at_a_guessed_length(self, count: int) -> float:
        shortest, *longer = _GUESSED_WORDS
        fitting = [words for words in longer if 2 * words <= (self._client.max_model_len or 0)]
        for words in [shortest, *fitting]:
            median_change = await self._cold_and_cached([fresh_text(words) for _ in range(count)], _TOKENS)
            if median_change is not None:
                return median_change
        raise UnsupportedError("the server reports no cache hit")

    async def _cold_and_cached(self, prompts: Sequence[str | list[int]], tokens: int) -> float | None:
        """Returns the median change, or None as soon as a repeated prompt misses the cache."""
        changes = []
        for prompt in prompts:
            cold = await self._generate(prompt, tokens)
            warm = await self._generate(prompt, tokens)
            changes.append(_logprob_change(cold, warm))
            if warm.cached_tokens <= cold.cached_tokens:
                return None
        return median(changes)

    async def _fresh_tokens(self, length: int) -> list[int]:
        """Returns a new prompt as ids, since no count of words has the same length under every tokenizer."""
        body = self._client.request_body({"prompt": fresh_text(min(length, _MAX_TOKENIZED_WORDS))})
        tokens = TokenizeResponse.parse(await self._client.transport.json("/tokenize", body)).tokens
        return list(itertools.islice(itertools.cycle(tokens), length))

    async def _scored(self, prompt: str) -> Completion:
        # Other servers may refuse to echo, or reuse a cache for it.
        return await self._generate(prompt, _TOKENS, **({"echo": True} if self._client.report else {}))

    async def _generate(self, prompt: str | list[int], tokens: int, **fields: bool) -> Completion:
        return await self._client.complete(prompt, tokens, logprobs=5, ignore_eos=True, **fields)


async def _run(client: ModelClient) -> Outcome:
    bound = consistency_bound(client.settings, client.report.dtype if client.report else None)
    run = _Comparisons(client)
    notes = []
    items: list[Item] = []
    comparisons: list[tuple[str, _Comparison, int]] = [
        (f"concurrency-{concurrency}", partial(run.batched, concurrency), count)
        for concurrency, count in _PROMPTS_BY_CONCURRENCY.items()
    ]
    comparisons.append(("cached", run.cached, 3))
    if client.report and client.report.capacity.drafts_by_default:
        comparisons.append(("drafts", run.drafted, 3))
    for name, compare, count in comparisons:
        try:
            if (value := await compare(count)) > bound:
                run.discard_prompts()
                value = await compare(2 * max(_PROMPTS_BY_CONCURRENCY.values()))
        except UnsupportedError as error:
            if not items:
                raise
            notes.append(f"{name} skipped: {error}")
            continue
        items.append(Item(id=name, value=value))
    # The engine has compared another build's NVMe entries with a cold run, and has dropped any that differ.
    if inherited := client.report.inherited_cache if client.report else None:
        if inherited.is_kept:
            items.append(Item(id="inherited", value=inherited.change))
        notes.append(f"another build's NVMe entries were {'kept' if inherited.is_kept else 'dropped'}")
    try:
        notes.append(await run.chunked_prefill())
    except UnsupportedError as error:
        notes.append(f"long prompt skipped: {error}")
    if breach := inconsistency(items, bound):
        return Outcome("failed", breach, items)
    largest = max(item.value for item in items)
    return Outcome("passed", "; ".join([f"medians up to {largest:.2g}, within {bound:g}", *notes]), items)


CONSISTENCY = Gate("consistency", _run)
