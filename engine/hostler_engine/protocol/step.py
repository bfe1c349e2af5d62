# SPDX-License-Identifier: Apache-2.0
"""The step protocol: the plan that every rank receives, and the result that comes back. It has no tensors.

A running request owns a slot of the device's request table, which holds its tokens, its length and its block
tables. The device appends what it samples, so a plan may continue a request whose last token the host has not
seen yet.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from hostler_api.reports import EngineReport
from hostler_engine.protocol.sampling import Sampling, TokenLogprobs

NULL_BLOCK = -1  # in a block table, for an entry that a sliding window has left


class RequestStart(Struct, frozen=True):
    """Gives a slot to a request, whether it is new or resumes."""

    slot: int
    tokens: Sequence[int]  # the prompt, then what was generated before a preemption
    prompt_length: int
    num_computed_tokens: int  # leading tokens whose cache entries are in place; fewer than all
    sampling: Sampling
    state_blocks: Sequence[int] = ()  # they hold its recurrent state after the computed tokens
    owner: int = 0  # stands for its key and salt; it drafts only from the past answers of the same


class PastAnswer(Struct, frozen=True):
    """The end of a sequence that has ended, for suffix lookup."""

    owner: int
    tokens: Sequence[int]


class BlockTableUpdate(Struct, frozen=True):
    """Writes `blocks` into a slot's block table for one cache group, from entry `first` on.

    There is at least one block, and either all are `NULL_BLOCK` or none is.
    """

    slot: int
    group: int
    first: int
    blocks: Sequence[int]


class StateSave(Struct, frozen=True):
    """Has `blocks` take a request's recurrent state, as it is after `num_tokens` of a chunk."""

    num_tokens: int
    blocks: Sequence[int]


class Chunk(Struct, frozen=True, gc=False):
    """The tokens that a step runs for one request: a part of a prompt, or one token and its drafts."""

    slot: int
    position: int  # tokens computed before this chunk; an upper bound while drafts are in flight
    num_tokens: int
    samples: bool  # it reaches the request's last token, so the step samples the next
    num_drafts: int = 0  # among `num_tokens`; each that is accepted yields one more token
    # In order. Up to `Capacity.inner_saves` of a step's lie before their chunks' ends.
    state_saves: Sequence[StateSave] = ()

    @property
    def is_decode(self) -> bool:
        """Whether the chunk is one token, apart from its drafts."""
        return self.num_tokens - self.num_drafts == 1


class StepPlan(Struct, frozen=True):
    """One step. Starts apply first, then updates. It has at least one chunk, and at most one for a slot."""

    chunks: Sequence[Chunk]
    starts: Sequence[RequestStart] = ()
    block_table_updates: Sequence[BlockTableUpdate] = ()
    masked: bool = False  # the step pauses before sampling, until `Executor.sample` brings grammar masks
    next_draft_depth: int | None = None  # the drafts to make, at least; by default, as many as the engine can
    past_answers: Sequence[PastAnswer] = ()


class ChunkOutput(Struct, frozen=True):
    """What one chunk yielded."""

    slot: int
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs] = ()  # one for each token, if asked for
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # for the prompt's tokens from `position + 1` on
    broken: bool = False  # the logits were not finite, so `tokens` mean nothing and the request must fail
    drafts: Sequence[int] = ()  # the request's next chunk would verify the first of these


class RequestAdvance(Struct, frozen=True):
    """Tells the earlier pipeline stages what the last stage sampled for a request."""

    slot: int
    position: int  # of the first of `tokens`
    tokens: Sequence[int]  # the new ones, and then the drafts
    num_accepted_drafts: int


class StepResult(Struct, frozen=True):
    outputs: Sequence[ChunkOutput]  # one for each chunk, in the plan's order
    compilations: int = 0  # kernels compiled since warm-up
    peak_memory: int = 0  # most bytes held on the device so far, comparable with the budget's total


def mask_allows(mask: bytes | None, token: int) -> bool:
    """Reads a mask as `Executor.sample` takes it. None allows every token."""
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


class StepOutOfMemoryError(Exception):
    """An allocation failed. No result is due, and each slot of the plan needs its start and tables again."""


class Executor(Protocol):
    """Runs plans in order. At most `sizing.MAX_STEPS_IN_FLIGHT` may be submitted and not yet collected."""

    report: EngineReport
    is_async: bool  # `submit` returns before the step has run, so planning ahead pays

    def submit(self, plan: StepPlan) -> None:
        """Queues a step. May raise `StepOutOfMemoryError`."""

    def sample(self, masks: Mapping[int, bytes]) -> None:
        """Ends the masked step that was submitted last. May raise `StepOutOfMemoryError`.

        A slot's mask has ceil(vocab_size / 32) little-endian words; bit t allows token t. More masks may
        follow it, one for the token after each draft.
        """

    def collect(self) -> StepResult:
        """Waits for the oldest step. After that, the device no longer touches anything on its behalf."""


class RankExecutor(Executor, Protocol):
    """The executor of one rank among several."""

    def advance(self, advances: Sequence[RequestAdvance]) -> None:
        """Records what the last pipeline stage sampled. It is called before each `submit`."""
