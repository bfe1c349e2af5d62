# SPDX-License-Identifier: Apache-2.0
"""The engine's sizes: what was asked for, the defaults, and what fits. `hostler plan` uses the same."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from hostler_api.cache_groups import GroupLayout, divide_into_groups
from hostler_api.draft_depths import SHORT_DEPTH, DraftDepths
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import Speculation
from hostler_api.errors import HostlerError
from hostler_api.layouts import check_layout
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.region import Region, total_bytes
from hostler_api.models.spec import ModelSpec
from hostler_api.models.stages import Stage, split_into_stages
from hostler_api.prefill_graphs import GRAPHED_TOKENS, SMALL_TOKENS, spare_chunks
from hostler_api.reasons import Reason
from hostler_api.reports import CacheGroup, Capacity
from hostler_kernels.runtime.rounding import ceil_div

MAX_STEPS_IN_FLIGHT = 2  # Each further pipeline stage adds one.
# The driver's own memory grows a little after warm-up, as libraries load kernels for new shapes.
DRIVER_GROWTH = 256 * 2**20
GRAPH_BYTES = 12 * 2**20  # Each graph takes this beside the pool, which the largest one sizes.
_MAX_INNER_SAVES = 8  # Each takes as much memory as a running sequence's recurrent state.
_MAX_EXPANDED_BYTES = 512 * 2**20
_EXPANDED_SEQUENCES = 4
# On a CPU: the server, its tokenizer and a step's activations.
HOST_WORKSPACE = 768 * 2**20


def default_max_sequences(on_gpu: bool) -> int:
    """Returns the least default. `fit.sized_for` raises it on a GPU with memory to spare."""
    return 64 if on_gpu else 8


def default_max_batch_tokens(on_gpu: bool) -> int:
    return 8192 if on_gpu else 256


def decode_graph_sizes(max_sequences: int) -> list[int]:
    """Returns the numbers of sequences for which a decode step is captured, in ascending order."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, max_sequences, 128))
    return [*(size for size in sizes if size < max_sequences), max_sequences]


def draft_graph_sizes(depths: DraftDepths, depth: int, max_tokens: int) -> list[int]:
    """Returns `decode_graph_sizes` for the steps of one depth."""
    *smaller, largest = decode_graph_sizes(min(depths.max_sequences(depth), max_tokens // (1 + depth)))
    if depth and depths.is_default:
        smaller = [size for size in smaller if size.bit_count() == 1]
    return [*smaller, largest]


def gpu_room(config: EngineConfig, memory: int) -> int:
    """Returns the bytes that the engine stays within, on a GPU with that much memory."""
    return int(memory * config.engine.gpu_memory_utilization)


def gpu_workspace(step_bytes: int) -> int:
    """Returns what to set aside for steps, given what the largest one takes."""
    return step_bytes * 5 // 4 + DRIVER_GROWTH  # Steps of mixed sizes fragment the allocator.


def tokens_scored_at_once(entries: int) -> int:
    """Returns the number of tokens whose index scores are held together, in about 256 MiB."""
    return max(16, 2**26 // entries // 16 * 16)


def host_table_bytes(model: ModelSpec, itemsize: int) -> int:
    return sum(weight.host_bytes(itemsize) for weight in model.weights())


def host_room(config: EngineConfig, model: ModelSpec, itemsize: int, memory: int) -> int:
    """Returns what a node with that much memory has beside its part of the DRAM tier and n-gram table."""
    layout = config.parallelism
    table_nodes = ceil_div(layout.tensor, layout.ranks_per_node)  # The table lies on one stage.
    tier = config.kv_cache.dram_bytes // layout.nodes
    return memory - tier - host_table_bytes(model, itemsize) // table_nodes


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True)
class Sizing:
    """The bounds that are known before any memory is measured, for one device."""

    config: EngineConfig
    model: ModelSpec
    on_gpu: bool
    stage_number: int = 0
    default_sequences: int | None = None  # For an unset `maxSequences`, once the GPU's memory is known.
    has_large_graphs: bool = True  # False where the GPU's memory is too tight for them.
    expands_cache: bool = False  # The GPU has memory to spare for `expanded_bytes`.
    is_tight: bool = False  # The settings leave so little memory that it has nothing which only adds speed.
    default_speculation: Speculation | None = None  # For an unset `speculation`, as `fit` has chosen it.

    def __post_init__(self) -> None:
        check_layout(self.config.parallelism, self.model)
        self._check_cache_settings()
        self._check_length()
        self._check_dtype()

    @cached_property
    def shard(self) -> ModelSpec:
        """The model in the sizes of one TP rank."""
        return self.model.shard(self.config.parallelism.tensor)

    @cached_property
    def stages(self) -> list[Stage]:
        return split_into_stages(self.model, self.config.parallelism.pipeline)

    @property
    def stage(self) -> Stage:
        return self.stages[self.stage_number]

    @property
    def block_size(self) -> int:
        """Tokens in a block, of which each device holds one page."""
        return self.page_size * self.config.parallelism.decode_context

    @property
    def page_size(self) -> int:
        """The tokens of a block that one device holds. Only the default grows to what the model needs."""
        settings = self.config.kv_cache
        if "block_size" in settings.model_fields_set:
            return settings.block_size
        return max(settings.block_size, self.model.min_block_size)

    @property
    def length(self) -> int:
        return self.config.engine.max_model_len or self.model.max_positions

    @property
    def sequences(self) -> int:
        asked = self.config.engine.max_sequences
        return asked or self.default_sequences or default_max_sequences(self.on_gpu)

    @property
    def tokens(self) -> int:
        asked = self.config.engine.max_batch_tokens or default_max_batch_tokens(self.on_gpu)
        return min(asked, self.sequences * self.length)

    @property
    def chunks(self) -> int:
        return min(self.sequences, self.tokens)

    @property
    def spare_chunks(self) -> int:
        """The rows of a step's plan beyond `chunks`, which only a graph's padding takes."""
        return spare_chunks(self.chunks)

    @property
    def logit_rows(self) -> int:
        """The most positions that a step samples, with its padding."""
        depths = self.draft_depths
        return depths.max_rows + self.spare_chunks * (1 + depths.beside_prefills[-1])

    @property
    def graphed_tokens(self) -> int:
        """The most tokens of a step that has prefills and runs as a graph.

        Under DCP a larger prefill gathers the cache, which no graph can hold.
        """
        if self.is_tight and (len(self.stages) > 1 or self.chunks == 1):
            return 0
        is_large = self.has_large_graphs and not self.is_tight and self.config.parallelism.decode_context == 1
        most = GRAPHED_TOKENS if is_large else SMALL_TOKENS
        return min(self.tokens, most) if self.on_gpu else 0

    @property
    def least_blocks(self) -> int:
        """The fewest blocks for each cache group that the settings allow."""
        length = ceil_div(self.config.engine.max_model_len or 1, self.block_size)
        return self.config.kv_cache.blocks or ceil_div(self._pool_blocks_held(length), len(self.cache_groups))

    @property
    def speculation(self) -> Speculation | None:
        return self.config.engine.asked_speculation or self.default_speculation

    @property
    def draft_depth(self) -> int:
        speculation = self.speculation
        return min(speculation.depth, self.tokens - 1) if speculation else 0

    @cached_property
    def draft_depths(self) -> DraftDepths:
        """Each depth has its own graphs. So if memory is tight, short drafts have one length by default."""
        speculation = self.speculation
        most = self.draft_depth
        least = min(speculation.min_depth, most) if speculation else 0
        is_asked = speculation is not None and "min_depth" in speculation.model_fields_set
        if self.is_tight and not is_asked and most <= SHORT_DEPTH:
            least = most
        return DraftDepths(least, most, self.model.drafts, self.chunks, self.default_speculation is not None)

    @property
    def has_fp8_draft_head(self) -> bool:
        return self.speculation is not None and self.speculation.draft_head == "FP8"

    @property
    def decode_window(self) -> int:
        """The defaults of `maxSequences` and `speculation` keep it small: the grid is made for few rows."""
        at_least_default = replace(self, default_sequences=None) if self.default_sequences else self
        rows = at_least_default.draft_depths.max_rows
        if self.default_speculation:
            rows = max(at_least_default.chunks, min(rows, default_max_sequences(self.on_gpu)))
        return self.config.engine.kernels.decode_window or rows

    @property
    def arena_rows(self) -> int:
        return min(self.config.engine.kernels.prefill_arena_rows, self.tokens)

    @cached_property
    def expanded_bytes(self) -> int:
        """The scratch memory in which a prefill holds one GQA layer's quantized cache in 16 bits."""
        if not self.expands_cache or self.config.kv_cache.dtype == "auto":
            return 0
        sizes = [0]
        for layer in self.shard.active_layers:
            if isinstance(gqa := layer.mixer, GQASpec):
                visible = min(self.length, (gqa.sliding_window or self.length) + self.tokens)
                blocks = min(self.sequences, _EXPANDED_SEQUENCES) * ceil_div(visible, self.page_size)
                sizes.append(blocks * self.page_size * 4 * gqa.num_kv_heads * gqa.head_dim)
        return min(max(sizes), _MAX_EXPANDED_BYTES)

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        """A window's table also covers the steps in flight, so that a prefill never waits to free a block."""
        steps_in_flight = MAX_STEPS_IN_FLIGHT + len(self.stages) - 1
        tokens_ahead = steps_in_flight * self.tokens + 2 * self.draft_depth
        groups = []
        for window, _ in self._group_layouts:
            # The one more is for a window that starts in the middle of a block.
            max_blocks = None if window is None else ceil_div(window - 1 + tokens_ahead, self.block_size) + 1
            groups.append(CacheGroup(window=window, max_blocks=max_blocks))
        return groups

    @property
    def page_regions_by_group(self) -> list[list[Region]]:
        """For each cache group, what one of its blocks holds on this stage."""
        return [layout.regions_by_stage[self.stage_number] for layout in self._group_layouts]

    def block_bytes(self, itemsize: int) -> int:
        """Returns a block's size. It is the same on every stage, so that their pools and tiers fill alike."""
        layouts = self._group_layouts
        return max(total_bytes(regions, itemsize) for each in layouts for regions in each.regions_by_stage)

    def all_groups_block_bytes(self, itemsize: int) -> int:
        """Returns the size of one block for each cache group, which is the unit of `kvCache.blocks`."""
        return len(self.cache_groups) * self.block_bytes(itemsize)

    @property
    def null_blocks(self) -> int:
        """The blocks beside the pool: one of zeros, if there are windows whose freed entries point at it."""
        return int(any(group.window is not None for group in self.cache_groups))

    @property
    def state_regions(self) -> list[Region]:
        return self._state_regions(self.stage)

    def state_blocks(self, itemsize: int) -> int:
        largest = max(total_bytes(self._state_regions(stage), itemsize) for stage in self.stages)
        return ceil_div(largest, self.block_bytes(itemsize))

    @property
    def inner_saves(self) -> int:
        """The spare recurrent states beside the sequences' own: one for each boundary in a whole chunk."""
        interval = self._state_interval_blocks * self.block_size
        return min(ceil_div(self.tokens, interval), 1 if self.is_tight else _MAX_INNER_SAVES)

    def with_default(self, speculation: Speculation | None) -> "Sizing":
        """Returns these sizes with the default's drafts, which change no other default."""
        if speculation is None:
            return self
        return replace(self, model=self.model.speculating(speculation), default_speculation=speculation)

    def capacity(self, room: int, itemsize: int) -> Capacity:
        """Sizes the cache from the bytes that are left for it."""
        asked = self.config.kv_cache.blocks
        needed = self.least_blocks
        block_bytes = self.all_groups_block_bytes(itemsize)
        state_blocks = self.state_blocks(itemsize)
        fitting = max(0, room) // block_bytes
        if needed > fitting:
            setting = "kvCache.blocks" if asked else "engine.maxModelLen"
            raise HostlerError(
                Reason.INSUFFICIENT_MEMORY,
                f"The KV cache needs {gib(needed * block_bytes)}, but {gib(max(0, room))} is left, enough "
                f"for {self._longest_sequence(fitting)} tokens. Lower {setting} or engine.maxBatchTokens, "
                "or add memory.",
            )
        if not self.on_gpu:
            # A host's memory is shared, so the default takes half, and no more than full sequences could use.
            per_sequence = ceil_div(self.length, self.block_size) + 2 * state_blocks
            fitting = max(needed, min(fitting // 2, self.sequences * per_sequence))
        blocks = asked or fitting
        return Capacity(
            blocks=blocks,
            block_size=self.block_size,
            max_model_len=self._longest_sequence(blocks),
            max_sequences=self.sequences,
            max_batch_tokens=self.tokens,
            graphed_tokens=self.graphed_tokens,
            vocab_size=self.model.vocab_size,
            draft_depth=self.draft_depth,
            min_draft_depth=self.draft_depths.least,
            draft_layer=self.model.drafts,
            drafts_by_default=self.default_speculation is not None,
            state_blocks=state_blocks,
            inner_saves=self.inner_saves if state_blocks else 0,
            resume_blocks=self._state_interval_blocks if state_blocks else 1,
            stages=len(self.stages),
            cache_groups=self.cache_groups,
        )

    @property
    def _state_interval_blocks(self) -> int:
        return ceil_div(self.config.kv_cache.state_interval, self.block_size)

    @cached_property
    def _group_layouts(self) -> list[GroupLayout]:
        return divide_into_groups([self._page_regions(stage) for stage in self.stages], self.length)

    def _pool_blocks_held(self, length: int) -> int:
        """Returns the most blocks that a sequence holds in all groups, if it is `length` blocks long."""
        return sum(group.blocks_held(length) for group in self.cache_groups)

    def _longest_sequence(self, blocks: int) -> int:
        """Returns the longest sequence, in tokens, that fits a pool of that many blocks for each group."""
        lengths = range(1, ceil_div(self.length, self.block_size) + 1)
        longest = bisect_right(lengths, blocks * len(self.cache_groups), key=self._pool_blocks_held)
        return min(self.length, longest * self.block_size)

    def _page_regions(self, stage: Stage) -> list[Region]:
        return list(self.shard.page_regions(self.page_size, self.config.kv_cache.dtype, stage.layers))

    def _state_regions(self, stage: Stage) -> list[Region]:
        return list(self.shard.state_regions(self.draft_depth, self.config.kv_cache.dtype, stage.layers))

    def _check_cache_settings(self) -> None:
        dtype = self.config.kv_cache.dtype
        odd_sizes = [size for mixer in self.model.mixers for size in mixer.quantized_dims if size % 16]
        if dtype != "auto" and odd_sizes:
            message = (
                f"kvCache.dtype {dtype} needs a head size that is a multiple of 16, "
                f"but the model's is {odd_sizes[0]}. Use auto."
            )
            raise HostlerError(Reason.INVALID_CONFIG, message)
        minimum = self.model.min_block_size
        if self.page_size < minimum:
            message = f"The model needs a kvCache.blockSize of {minimum} or more. Leave it out."
            raise HostlerError(Reason.INVALID_CONFIG, message)

    def _check_dtype(self) -> None:
        if self.config.engine.dtype == "float16" and self.model.overflows_float16:
            message = (
                f"engine.dtype is float16, which the activations of {self.model.family} overflow. "
                "Leave it out, or use bfloat16 or float32."
            )
            raise HostlerError(Reason.INVALID_CONFIG, message)

    def _check_length(self) -> None:
        length = self.config.engine.max_model_len
        blocks = self.config.kv_cache.blocks
        if length and length > self.model.max_positions:
            cause = f"the model has {self.model.max_positions} positions. Lower it"
        elif length and blocks and length > blocks * self.block_size:
            cause = f"kvCache.blocks holds {blocks * self.block_size} tokens. Lower it, or add blocks"
        else:
            return
        raise HostlerError(Reason.INVALID_CONFIG, f"engine.maxModelLen is {length}, but {cause}.")
