# SPDX-License-Identifier: Apache-2.0
"""What an engine says about itself. Readers ignore unknown keys, since the engine may be newer."""

from pydantic import ConfigDict, Field, computed_field

from hostler_api.draft_depths import DraftDepths
from hostler_api.schema import Schema
from hostler_kernels.runtime.rounding import ceil_div


class Report(Schema):
    model_config = ConfigDict(extra="ignore")


class FailureReport(Report):
    """The termination message of an engine that gave up."""

    version: int = 1
    reason: str = Field(pattern="^[A-Za-z]{1,64}$")  # It becomes a metric's label.
    message: str


class RouteReport(Report):
    """The route that serves one operator over a range of row counts."""

    operator: str
    route: str
    min_rows: int
    max_rows: int | None
    batch_invariant: bool = False
    """Whether a row's result has the same bits, whatever rows run beside it."""
    plan: str | None = None
    """How the route runs, where it has a choice."""
    refusals: dict[str, str] = Field(default={})
    """Why each preferred route was passed over."""


class LinkReport(Report):
    """The link between two ranks, as measured at start."""

    ranks: tuple[int, int]
    bandwidth: float
    """Bytes a second each way, while both ranks send."""
    latency: float
    """The seconds in which they exchange a few bytes."""
    peer_access: bool
    """Whether each can write straight into the other's memory, correctly and fast."""
    problem: str | None = None
    """If it is slow, the likely cause and remedy."""

    @property
    def summary(self) -> str:
        return (
            f"Ranks {self.ranks[0]} and {self.ranks[1]}: {self.bandwidth / 1e9:.1f} GB/s, "
            f"{self.latency * 1e6:.0f} µs, {'' if self.peer_access else 'no '}peer access"
        )


class MemoryBudget(Report):
    """Bytes on one device. The parts add up to at most `total`."""

    total: int
    """What the engine stays within."""
    runtime: int
    """What is taken before the model loads: the driver's context, the libraries and the RoPE tables."""
    weights: int
    row_state: int
    """The state that each request slot holds on the device, outside the KV cache."""
    workspace: int
    """The worst step's activations, and the graphs."""
    kv_cache: int

    @property
    def outside_cache(self) -> int:
        return self.runtime + self.weights + self.row_state + self.workspace


class CacheGroup(Report):
    """Layers that share a block table. A block holds its tokens' keys and values for one group."""

    window: int | None = None
    """The tokens that each of these layers attends to, or None for full attention."""
    max_blocks: int | None = None
    """The most blocks that one sequence holds: its window, and the steps in flight."""

    def first_block(self, position: int, block_size: int) -> int:
        """Returns the index of the first block that the token at `position` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1) // block_size

    def blocks_held(self, length: int) -> int:
        """Returns how many blocks a sequence holds at most, if it is `length` blocks long."""
        return length if self.max_blocks is None else min(length, self.max_blocks)


class Capacity(Report):
    """The engine's sizes, with every default resolved."""

    blocks: int
    """The pool has this many for each cache group: `blocks * block_size` tokens of every layer."""
    block_size: int = Field(ge=1, le=2**16)
    """Tokens in a block, over all the ranks that divide the cache by token."""
    max_model_len: int
    max_sequences: int
    max_batch_tokens: int = Field(ge=1, le=2**20)
    graphed_tokens: int = 0
    """The most tokens of a step with prefills that can have a CUDA graph."""
    vocab_size: int = Field(ge=1, le=2**24)
    draft_depth: int = 0
    """The most drafts that a step verifies for a sequence."""
    min_draft_depth: int = 0
    draft_layer: bool = False
    """Whether the drafts come from a layer with a cache of its own."""
    drafts_by_default: bool = False
    """Whether the engine chose to speculate, where `engine.speculation` is unset."""
    state_blocks: int = 0
    """The blocks that a saved recurrent state takes."""
    inner_saves: int = 0
    """The most recurrent states that one step can save from inside its chunks."""
    resume_blocks: int = Field(default=1, ge=1, le=2**16)
    """A prefix hit ends at a multiple of this many blocks."""
    stages: int = 1
    """The number of pipeline stages."""
    cache_groups: list[CacheGroup] = Field(default=[CacheGroup()], min_length=1)
    """Those with full attention come first."""

    @property
    def pool_blocks(self) -> int:
        """The blocks of the one pool that all cache groups draw on."""
        return self.blocks * len(self.cache_groups)

    @property
    def draft_depths(self) -> DraftDepths:
        max_chunks = min(self.max_sequences, self.max_batch_tokens)
        return DraftDepths(
            self.min_draft_depth, self.draft_depth, self.draft_layer, max_chunks, self.drafts_by_default
        )

    def blocks_needed(self, num_tokens: int) -> int:
        """Returns the most blocks of the pool that a sequence of that many tokens holds."""
        return sum(group.blocks_held(ceil_div(num_tokens, self.block_size)) for group in self.cache_groups)

    def hit_blocks(self, held: int) -> int:
        """Returns the most blocks that a prefix hit supplies, when the caches hold a prompt's first `held`.

        A draft layer's entry for a token depends on the next one, so the block after the hit must match too.
        """
        return max(0, held - self.draft_layer) // self.resume_blocks * self.resume_blocks

    @computed_field  # type: ignore[prop-decorator]
    @property
    def shortest_cacheable_prompt(self) -> int | None:
        """A prompt of this many tokens hits the cache when it is repeated. It is None if none fits."""
        held = self.resume_blocks + self.draft_layer
        tokens = held * self.block_size + 1  # The last token always runs.
        states = self.state_blocks * (held // self.resume_blocks)
        return tokens if tokens < self.max_model_len and held + 1 + states <= self.blocks else None


class InheritedCache(Report):
    """How the NVMe entries that another build had left compared with a cold run, when this engine started."""

    change: float
    """The median change in log-probability."""
    is_kept: bool


class EngineReport(Report):
    """What a started engine runs on and with."""

    version: int = 1
    device: str
    """The GPU's name, or `cpu`."""
    dtype: str
    weights: str | None = None
    """The identity of the loaded weights: a hash of their bytes, or how dummy ones were drawn."""
    positions: str | None = None
    """A hash of the model's RoPE and window settings."""
    speculation: str | None = None
    """In words: its method and depth, and what the default has passed over."""
    capacity: Capacity
    budget: MemoryBudget
    """The budget of the fullest device."""
    rank_weights: list[int] = Field(default=[])
    """Bytes of weights on each device, if there are several."""
    links: list[LinkReport] = Field(default=[])
    """All pairs of ranks on a node, and the like ranks of adjacent nodes."""
    peer_level: str | None = None
    """The NCCL_P2P_LEVEL that the ranks use, if it is not NCCL's default."""
    routes: list[RouteReport]
    fallbacks: dict[str, str] = Field(default={})
    """Routes that their contracts admitted but that cannot serve here, each with the reason."""
    lossy: list[str] = Field(default=[])
    """The lossy routes that serve."""
    arena_bytes: int = 0
    """Scratch memory of the EXL3 experts. It is part of the workspace."""
    inherited_cache: InheritedCache | None = None
    graph_sizes: list[int]
    """Batch sizes whose decode step is a CUDA graph."""
