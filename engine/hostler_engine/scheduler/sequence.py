# SPDX-License-Identifier: Apache-2.0
"""One request, from its arrival to its last token."""

import math
from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from hostler_api.reports import Capacity
from hostler_engine.cache.hashing import HashChain, owner_id
from hostler_engine.cache.offload import Copy
from hostler_engine.protocol.messages import FinishReason, Output, Submit
from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.protocol.step import Chunk, ChunkOutput, RequestStart
from hostler_engine.scheduler.block_table import BlockTable
from hostler_engine.scheduler.depth_policy import Acceptance


class Constraint(Protocol):
    """A grammar's state within one output."""

    @property
    def ready(self) -> bool:
        """Whether the grammar has compiled, or failed to. Nothing else is called before that."""

    @property
    def error(self) -> str | None: ...

    @property
    def complete(self) -> bool:
        """Whether the output can take nothing more."""

    @property
    def is_active(self) -> bool:
        """Whether the next token needs a mask."""

    def accept(self, token: int) -> None: ...

    def mask(self) -> bytes | None:
        """Returns the tokens that may come next, or None for any. It may find an error, or the end."""

    def masks_after(self, drafts: Iterable[int]) -> list[bytes | None]:
        """Returns the mask after each of these tokens, as far as they are allowed. It changes nothing."""


@dataclass(frozen=True)
class Restore:
    """A prefix hit that is on its way from the tiers."""

    copy: Copy
    num_blocks: int  # the hit's length
    indices: list[int]  # for each block that the copy moves, its index in its block table


class SharedPrefill(NamedTuple):
    """A running sequence that computes the first blocks of a waiting one's prompt."""

    sequence: "Sequence"
    num_blocks: int


@dataclass(slots=True)
class Allocation:
    """What a sequence holds on the device from an admission to the next. `KVCacheManager` keeps it."""

    slot: int | None = None
    block_tables: list[BlockTable] = field(default_factory=list)  # one for each cache group
    end: int = 0  # the position up to which every table has blocks
    is_mapped: bool = False  # the device's tables need no update
    state_blocks: list[int] = field(default_factory=list)  # a saved state, until the slot has loaded it
    num_computed_tokens: int = 0  # as of the last step or restore that ended
    num_cached_blocks: int = 0  # leading blocks that other sequences can find
    num_offloaded_blocks: int = 0  # leading blocks that the tiers were asked to keep
    num_inflight_copies: int = 0
    restore: Restore | None = None

    @property
    def num_blocks(self) -> int:
        return sum(len(table.blocks) for table in self.block_tables)


class Sequence:
    """A request inside the scheduler. Its tokens outlast a preemption; its allocation does not."""

    def __init__(
        self, request: Submit, constraint: Constraint | None, capacity: Capacity, now: float
    ) -> None:
        self.request = request
        self.constraint = constraint
        self.tokens = list(request.prompt)
        self._prompt_length = len(request.prompt)
        self._stop_tokens = request.sampling.stop_tokens
        self.max_length = len(request.prompt) + request.max_tokens
        self.chain = HashChain(request.cache_salt, capacity.block_size, len(capacity.cache_groups))
        self.owner = owner_id(request.tenant, request.cache_salt)
        self.acceptance = Acceptance()
        self.ended = False
        self.broken = False  # its logits were not finite, so what it computes from then on is not cached

        # Its place in the queues.
        self.is_running = False
        self.arrival = 0
        self.sort_key: tuple[float, int] = (request.priority, 0)  # lower goes first
        self.served_at = now  # when it last had a chunk
        self.starved_seconds = 0.0
        self.num_preemptions = 0
        self.shared_prefill: SharedPrefill | None = None

        # Its place in the cache.
        self.allocation = Allocation()
        self.needs_readmission = False  # its blocks or its recurrent state do not match its position
        self.max_hit_blocks = math.inf  # a longer prefix hit has failed to restore

        # What the device knows, once the steps in flight have ended. Drafts make the counts upper bounds.
        self.is_started = False  # its slot has had a `RequestStart`
        self.has_drafts = False
        self.num_drafts_made = 0  # if it has any
        self.num_scheduled_tokens = 0  # in the cache
        self.num_inflight_tokens = 0  # that those steps will have sampled
        self.num_inflight_drafts = 0  # among those
        self.num_inflight_steps = 0
        self.drafts: abc.Sequence[int] = ()  # as of the last step that ended

        # Its steps that ran out of memory.
        self.num_single_token_ooms = 0  # in a row, with no other token in the step
        self.furthest_oom_position = 0
        self.num_ooms_without_progress = 0

        # What its first output reports.
        self._arrived_at = now
        self._queue_seconds: float | None = None
        self._num_cached_tokens = 0
        self._prompt_logprobs: list[TokenLogprobs] = []

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_pending_tokens(self) -> int:
        """The tokens that a plan could run now."""
        if self.allocation.restore is not None or self.needs_readmission:
            return 0
        length = len(self.tokens) + self.num_inflight_tokens
        return length - self.num_scheduled_tokens if length < self.max_length else 0

    @property
    def may_need_mask(self) -> bool:
        """Whether the newest chunk may. Any token in flight before the one it samples can open a call."""
        return self.constraint is not None and (self.num_inflight_tokens > 1 or self.constraint.is_active)

    @property
    def num_reusable_tokens(self) -> int:
        """The most tokens that a cache may supply. The last must run, and so must any that lack a logprob."""
        if self.request.sampling.prompt_logprobs is not None and not self.num_output_tokens:
            return min(len(self._prompt_logprobs), len(self.tokens) - 1)
        return len(self.tokens) - 1

    def start(self, slot: int, now: float) -> RequestStart:
        """Returns what the device needs before the sequence's first chunk in that slot."""
        if self._queue_seconds is None:
            self._queue_seconds = now - self._arrived_at
            self._num_cached_tokens = self.num_scheduled_tokens
        self.is_started = True
        self.has_drafts = False
        del self._prompt_logprobs[self.num_scheduled_tokens :]
        sampling = self.request.sampling
        return RequestStart(
            slot=slot,
            tokens=self.tokens.copy(),
            prompt_length=len(self.request.prompt),
            num_computed_tokens=self.num_scheduled_tokens,
            sampling=replace(sampling, prompt_logprobs=None) if self.num_output_tokens else sampling,
            state_blocks=self.allocation.state_blocks,
            owner=self.owner,
        )

    def chunk_scheduled(self, chunk: Chunk, now: float) -> None:
        """Counts a chunk as in flight, as if all of its drafts will be accepted."""
        self.num_scheduled_tokens += chunk.num_tokens
        self.num_inflight_tokens += chunk.samples + chunk.num_drafts
        self.num_inflight_drafts += chunk.num_drafts
        self.num_inflight_steps += 1
        self.has_drafts = chunk.samples
        self.served_at = now

    def chunk_completed(self, chunk: Chunk, output: ChunkOutput) -> None:
        """Takes the rejected drafts back out of the counts."""
        max_output_tokens = chunk.samples + chunk.num_drafts
        self.num_scheduled_tokens -= max_output_tokens - len(output.tokens)
        self.num_inflight_tokens -= max_output_tokens
        self.num_inflight_drafts -= chunk.num_drafts
        self.num_inflight_steps -= 1
        self.drafts = output.drafts
        self.num_single_token_ooms = 0

    def chunk_rolled_back(self, chunk: Chunk) -> None:
        """Undoes `chunk_scheduled`. The device may have lost the slot's contents, so it starts again."""
        self.num_scheduled_tokens -= chunk.num_tokens
        self.num_inflight_tokens -= chunk.samples + chunk.num_drafts
        self.num_inflight_drafts -= chunk.num_drafts
        self.num_inflight_steps -= 1
        self.is_started = False
        self.allocation.is_mapped = False
        for table in self.allocation.block_tables:
            table.unmap()

    def append_output(self, output: ChunkOutput) -> Output | None:
        """Appends a chunk's tokens, up to one that ends the sequence, and returns what to tell the server."""
        is_first_output = len(self.tokens) == self._prompt_length
        if output.prompt_logprobs:
            self._prompt_logprobs += output.prompt_logprobs
        tokens: list[int] = []
        finish: FinishReason | None = None
        for token in output.tokens:
            tokens.append(token)
            self.tokens.append(token)
            if token in self._stop_tokens:
                finish = "stop"
            elif self.constraint is not None:
                finish = _accept(self.constraint, token)
            if finish is None and len(self.tokens) >= self.max_length:
                finish = "length"
            if finish is not None:
                break
        if not tokens:
            return None
        if finish == "error" and self.constraint is not None:
            return Output(self.request.id, finish=finish, error=self.constraint.error, refused=True)
        logprobs = list(output.logprobs[: len(tokens)]) if output.logprobs else []
        if not is_first_output:
            return Output(self.request.id, tokens, logprobs, finish=finish)
        prompt_logprobs = self._prompt_logprobs
        self._prompt_logprobs = []
        return Output(
            self.request.id,
            tokens,
            logprobs,
            prompt_logprobs=prompt_logprobs,
            cached_tokens=self._num_cached_tokens,
            queue_seconds=self._queue_seconds or 0.0,
            finish=finish,
        )


def _accept(constraint: Constraint, token: int) -> FinishReason | None:
    constraint.accept(token)
    if constraint.error is not None:
        return "error"
    return "stop" if constraint.complete else None
