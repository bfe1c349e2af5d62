# SPDX-License-Identifier: Apache-2.0
"""What the server and the core process say to each other."""

from typing import Any, Literal

from msgspec import Struct

from hostler_engine.protocol.sampling import Sampling, TokenLogprobs

FinishReason = Literal["stop", "length", "error"]


# A grammar is tried and used with these `LLParserLimits`. An optional property takes four items of a row, and
# a verbose error would quote the output so far.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 8192, "step_max_items": 200_000, "verbose_errors": False}


class ThinkingSection(Struct, frozen=True):
    """The thinking with which an output may begin."""

    start: str
    end: str
    is_open: bool  # the prompt has opened it
    budget: int | None = None  # after this many tokens of thinking, `end_tokens` are forced
    end_tokens: tuple[int, ...] = ()


class Grammar(Struct, frozen=True):
    """A constraint on the output.

    With triggers, the output is free. The grammar holds from each trigger that follows the thinking, until
    what it has read from there is whole.
    """

    source: str | None  # an llguidance grammar, already validated; with none, only the thinking is bounded
    after: tuple[int, ...] = ()  # it starts once the output has had these tokens: the end of thinking
    triggers: tuple[str, ...] = ()
    leading_triggers: tuple[str, ...] = ()  # these count only at the start of the answer
    is_best_effort: bool = False  # with triggers: if the grammar fails, the output goes on without it
    text_tokens: tuple[int, ...] = ()  # special tokens that also match the text that they spell
    thinking: ThinkingSection | None = None


class Submit(Struct, frozen=True, tag=True):
    """One sequence to generate. Its prompt and `max_tokens` fit the engine's capacity."""

    id: int
    prompt: list[int]
    max_tokens: int  # at least 1
    sampling: Sampling
    priority: int = 0  # lower runs first
    cache_salt: str = ""
    grammar: Grammar | None = None
    tenant: str = ""  # stands for the API key; keys take turns, and priorities hold within each
    wants_all_drafts: bool = False  # its steps take the deepest depth that they can, whatever that costs
    wants_no_drafts: bool = False  # steps with only such requests take none, unless the settings ask for some


class Abort(Struct, frozen=True, tag=True):
    """Drops a sequence and sends nothing more for it. An unknown id is ignored."""

    id: int


class Output(Struct, frozen=True, omit_defaults=True, gc=False):
    """A sequence's new tokens. A stop token that ends it is the last of them; a grammar's end has none."""

    id: int
    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []  # in pieces, before the first token or with it
    cached_tokens: int = 0  # with the first token
    queue_seconds: float = 0.0  # with the first token
    finish: FinishReason | None = None
    error: str | None = None
    refused: bool = False  # the error is the request's own, so sending it again would not help


class TierStats(Struct, frozen=True, kw_only=True):
    """One tier's gauges and counters."""

    enabled: bool = True  # false while the folder is locked, and after the disk has failed
    capacity_bytes: int = 0
    used_bytes: int = 0
    hit_tokens: int = 0
    recomputed_tokens: int = 0  # held here, but faster to compute again
    stored: int = 0  # entries, like the rest
    evictions: int = 0
    rejected: int = 0  # damaged, partial or vanished
    dropped: int = 0  # never stored, because the tier could not keep up
    failures: int = 0  # faults that turned the tier off
    unwritten: int = 0  # queued for the disk


class Stats(Struct, frozen=True, kw_only=True):
    """The core's gauges, and its counters since it started."""

    steps: int = 0  # moves whenever work does, prefill chunks too
    running: int = 0
    waiting: int = 0
    deferred: int = 0  # of those waiting, held for a restore or a grammar rather than for room
    kv_cache_usage: float = 0.0
    preemptions: int = 0
    ooms: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    external_prefix_queries: int = 0
    external_prefix_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted: tuple[int, ...] = ()  # draft tokens, by their position
    compilations: int = 0
    peak_memory: int = 0
    tiers: dict[str, TierStats] = {}  # by name: dram, nvme
    is_flushed: bool = False  # whether a `Flush` has ended


class Loading(Struct, frozen=True, tag=True):
    """How much of its weights the node's first rank has loaded."""

    percent: int


class Ready(Struct, frozen=True, tag=True):
    """The core has warmed up."""

    report: dict[str, Any]  # an EngineReport


class Update(Struct, frozen=True, tag=True):
    """Sent after each step, and whenever the stats change without one."""

    outputs: list[Output]
    stats: Stats


class Failed(Struct, frozen=True, tag=True):
    """The reason for which a core or a rank exits."""

    reason: str  # a Reason
    message: str
    lost_node: int | None = None  # the node of a rank that ended without giving a reason


class Draining(Struct, frozen=True, tag=True):
    """The leader's server is finishing its last requests. The cores pass it to the other nodes' servers."""


class Flush(Struct, frozen=True, tag=True):
    """Asks for all that is cached to be written to the NVMe tier."""


class Heartbeat(Struct, frozen=True, tag=True):
    """Tells that the sender is alive."""


ToCore = Submit | Abort | Draining | Flush
FromCore = Loading | Ready | Update | Failed | Draining | Heartbeat
