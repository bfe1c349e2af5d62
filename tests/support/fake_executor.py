# SPDX-License-Identifier: Apache-2.0
"""An executor with no model, whose tokens still depend on every cache entry that a real one would read."""

import zlib
from collections import deque
from dataclasses import dataclass, field

from hostler_api.reports import Capacity, EngineReport, MemoryBudget
from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.protocol.step import (
    MAX_STEPS_IN_FLIGHT,
    RowOutput,
    RowStart,
    StepOutOfMemoryError,
    StepResult,
)

VOCABULARY = 7


def capacity(
    blocks=16, block_size=4, max_sequences=4, max_batch_tokens=16, vocab_size=VOCABULARY, depth=0, **states
):
    return Capacity(
        blocks=blocks,
        block_size=block_size,
        max_model_len=blocks * block_size,
        max_sequences=max_sequences,
        max_batch_tokens=max_batch_tokens,
        vocab_size=vocab_size,
        draft_depth=depth,
        draft_layer=depth > 1,
        **states,
    )


def entries(tokens, tenant=0):
    """The cache entries of a text. Each depends on all tokens up to its own."""
    state = tenant
    return [state := zlib.crc32(token.to_bytes(4, "little"), state) for token in tokens]


def choose(entry, mask=None):
    if mask is None:
        return entry % VOCABULARY
    bits = int.from_bytes(mask, "little")
    allowed = [token for token in range(bits.bit_length()) if bits >> token & 1]
    return allowed[entry % len(allowed)]


def score(token, entry):
    return TokenLogprobs(token, -float(entry), 1, [])


@dataclass
class _Row:
    start: RowStart
    tokens: list[int]
    computed: int
    pages: list[int] = field(default_factory=list)
    drafts: list[int] | None = None
    state_is_unread: bool = True


class FakeExecutor:
    """Runs each step as late as it may, at `collect`, so that anything freed too early is caught.

    A sequence's seed stands for its tenant: entries differ by seed, so that sharing across tenants shows.
    """

    def __init__(self, sizes, *, overlaps=True):
        budget = MemoryBudget(total=0, runtime=0, weights=0, row_state=0, workspace=0, kv_cache=0)
        self.report = EngineReport(
            device="fake", dtype="float32", capacity=sizes, budget=budget, routes=[], graph_sizes=[]
        )
        self.overlaps = overlaps
        self.blocks = [[None] * sizes.block_size for _ in range(sizes.blocks)]
        self.runs_out = lambda plan: False
        self.overflows = lambda tokens: False
        self.plans = []
        self.most_in_flight = 0
        self._sizes = sizes
        self._rows = {}
        self._queue = deque()  # a plan, the state and page table of each of its rows, and its masks

    def submit(self, plan):
        rows = [chunk.row for chunk in plan.chunks]
        assert len(set(rows)) == len(rows) > 0 and max(rows) < self._sizes.max_sequences
        assert sum(chunk.count for chunk in plan.chunks) <= self._sizes.max_batch_tokens
        assert len(self._queue) < MAX_STEPS_IN_FLIGHT + self._sizes.stages - 1
        if self._sizes.stages > 1:  # the first stage knows only the tokens that have come back
            assert not {
                each.row for queued, _, _ in self._queue for each in queued.chunks if each.samples
            } & {*rows}
        busy = {chunk.row for queued, _, _ in self._queue for chunk in queued.chunks}
        for start in plan.starts:
            assert start.row not in busy and start.computed < len(start.tokens)
            self._rows[start.row] = _Row(start, list(start.tokens), start.computed)
        for grant in plan.grants:
            assert grant.first == len(self._rows[grant.row].pages)
            self._rows[grant.row].pages += grant.pages
        if not plan.masked and self.runs_out(plan):
            raise StepOutOfMemoryError
        self.plans.append(plan)
        self._queue.append((plan, [(self._rows[row], self._rows[row].pages.copy()) for row in rows], {}))
        self.most_in_flight = max(self.most_in_flight, len(self._queue))

    def sample(self, masks):
        plan, _, kept = self._queue[-1]
        assert plan.masked
        if self.runs_out(plan):
            self._queue.pop()
            raise StepOutOfMemoryError
        kept.update(masks)

    def collect(self):
        plan, rows, masks = self._queue.popleft()
        pairs = zip(plan.chunks, rows, strict=True)
        return StepResult([self._run(chunk, *row, masks.get(chunk.row)) for chunk, row in pairs])

    def pages_in_flight(self):
        return {page for _, rows, _ in self._queue for _, pages in rows for page in pages}

    def _run(self, chunk, row, pages, masks):
        size, sampling, first = self._sizes.block_size, row.start.sampling, row.computed
        end, drafts = first + chunk.count - chunk.drafts, row.drafts[: chunk.drafts] if chunk.drafts else []
        assert (
            chunk.position >= first if self._sizes.draft_depth else chunk.position == first
        ) and end <= len(row.tokens)
        assert chunk.samples == (end == len(row.tokens)) and first + chunk.count <= self._sizes.max_model_len
        expected = entries(row.tokens[:end] + drafts, sampling.seed)
        if row.state_is_unread:
            parts = range(self._sizes.state_blocks if first else 0)
            assert [self.blocks[block] for block in row.start.state] == [
                [(expected[first - 1], part)] * size for part in parts
            ]
            row.state_is_unread = False
        for part, block in enumerate(chunk.saves):
            assert chunk.position == first and not drafts
            self.blocks[block] = [(expected[-1], part)] * size
        for position in range(first, len(expected)):
            self.blocks[pages[position // size]][position % size] = expected[position]
        assert [self.blocks[pages[at // size]][at % size] for at in range(len(expected))] == expected
        scored = range(first + 1, min(end + 1, row.start.prompt_length))
        scores = [score(row.tokens[at], expected[at - 1]) for at in scored if sampling.prompt_logprobs == 0]
        tokens, logprobs, width = [], [], 4 if chunk.drafts else len(masks or b"")
        for round, entry in enumerate(expected[end - 1 :] if chunk.samples else ()):
            mask = (masks or b"")[round * width :][:width]
            tokens.append(choose(entry, mask if mask.strip(b"\xff") else None))
            logprobs.append(score(tokens[-1], entry))
            if tokens != drafts[: round + 1]:
                break
        broken = self.overflows(row.tokens[:end])
        row.tokens += tokens
        row.computed = end + max(0, len(tokens) - 1)
        row.drafts = self._draft(row.tokens, sampling.seed) if tokens else None
        return RowOutput(chunk.row, tokens, logprobs, scores, broken, row.drafts or ())

    def _draft(self, tokens, tenant):
        """Each is right two times in three."""
        drafts = []
        for _ in range(self._sizes.draft_depth):
            entry = entries(tokens + drafts, tenant)[-1]
            drafts.append(choose(entry + (entry % 3 == 0)))
        return drafts
