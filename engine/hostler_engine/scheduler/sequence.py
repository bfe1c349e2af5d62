# SPDX-License-Identifier: Apache-2.0
"""One request, from its arrival to its last token."""

import math
from collections.abc import Iterable
from typing import Protocol

from msgspec.structs import replace

from hostler_engine.cache.hashing import HashChain
from hostler_engine.cache.offload import Copy
from hostler_engine.protocol.messages import FinishReason, Output, Submit
from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.protocol.step import RowOutput, RowStart


class Constraint(Protocol):
    """A grammar's state within one output."""

    @property
    def ready(self) -> bool:
        """Whether it has compiled, or failed to. Nothing else is called before that."""

    @property
    def error(self) -> str | None: ...

    @property
    def complete(self) -> bool:
        """Whether the output can take nothing more."""

    def accept(self, token: int) -> None: ...

    def mask(self) -> bytes | None:
        """The tokens that may come next, or None for any. It may find an error, or the end."""

    def masks_after(self, drafts: Iterable[int]) -> list[bytes | None]:
        """The mask after each of these tokens, as far as they are allowed. It changes nothing."""


class Sequence:
    """Its tokens outlast a preemption; its row and blocks do not."""

    def __init__(self, request: Submit, constraint: Constraint | None, block_size: int, now: float) -> None:
        self.request = request
        self.constraint = constraint
        self.tokens = list(request.prompt)
        self.chain = HashChain(request.cache_salt, block_size)
        self.ended = False
        self.broken = False  # its logits were not finite, so what it computes from then on is not cached

        self.arrived = now
        self.rank: tuple[float, int] = (request.priority, 0)  # lower goes first; the queue sets it
        self.served_at = now  # when it last had a chunk
        self.waited = 0.0
        self.preemptions = 0
        self.furthest, self.stalls = 0, 0  # where it last ran out of memory, and how often no further on
        self.lone_ooms = 0  # steps in a row that ran out of memory on one token of this sequence alone

        self.row: int | None = None
        self.blocks: list[int] = []
        self.started = False  # the device knows the row
        self.drafting = False  # the row has drafts, once the steps in flight have ended
        self.drafts: Iterable[int] = ()  # as of the last step that ended
        self.granted = 0  # blocks in the row's page table
        self.published = 0  # blocks that others can find
        self.offered = 0  # blocks that the tiers were asked to keep
        self.scheduled = 0  # most tokens in the cache once the steps in flight have ended
        self.unseen = 0  # most tokens that those steps yield
        self.steps = 0  # steps in flight
        self.copies = 0  # copies in flight
        self.restore: Copy | None = None
        self.state: list[
            int
        ] = []  # blocks of the saved state that it resumes from, until the row has its copy
        self.stranded = False  # its recurrent state is not that of its position, so it must enter again
        self.resumes_before = math.inf  # a position whose state could not be restored

        self.cached_tokens = 0
        self.queue_seconds: float | None = None  # None until its first chunk
        self._prompt_logprobs: list[TokenLogprobs] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def backlog(self) -> int:
        """Tokens that a plan could run now."""
        if (
            self.restore is not None
            or self.stranded
            or self.generated + self.unseen >= self.request.max_tokens
        ):
            return 0
        return len(self.tokens) + self.unseen - self.scheduled

    @property
    def reusable(self) -> int:
        """Most tokens that a cache may supply: the last must run, and so must any that lack a score."""
        if self.request.sampling.prompt_logprobs is not None and not self.generated:
            return min(len(self._prompt_logprobs), len(self.tokens) - 1)
        return len(self.tokens) - 1

    def start(self, row: int) -> RowStart:
        self.started, self.drafting = True, False
        sampling = self.request.sampling
        if self.generated:
            sampling = replace(sampling, prompt_logprobs=None)
        del self._prompt_logprobs[self.scheduled :]
        return RowStart(
            row, self.tokens.copy(), len(self.request.prompt), self.scheduled, sampling, self.state
        )

    def absorb(self, result: RowOutput) -> Output | None:
        """Takes a step's yield, up to the token that ends the sequence."""
        first = not self.generated
        self._prompt_logprobs += result.prompt_logprobs
        tokens: list[int] = []
        finish = None
        for token in result.tokens:
            tokens.append(token)
            if finish := self._append(token):
                break
        if not tokens:
            return None
        if finish == "error" and self.constraint is not None:
            return Output(self.request.id, finish=finish, error=self.constraint.error, refused=True)
        logprobs = list(result.logprobs[: len(tokens)])
        if not first:
            return Output(self.request.id, tokens, logprobs, finish=finish)
        scores, self._prompt_logprobs = self._prompt_logprobs, []
        waited = self.queue_seconds or 0.0
        return Output(self.request.id, tokens, logprobs, scores, self.cached_tokens, waited, finish)

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.request.sampling.stop_tokens:
            return "stop"
        if self.constraint is not None:
            self.constraint.accept(token)
            if self.constraint.error is not None:
                return "error"
            if self.constraint.complete:
                return "stop"
        return "length" if self.generated >= self.request.max_tokens else None
