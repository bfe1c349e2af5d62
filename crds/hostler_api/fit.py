# SPDX-License-Identifier: Apache-2.0
"""Predicts an engine's memory budget before it starts.

Weights, request state and the cache are the engine's own figures. It measures the runtime and the workspace,
so those two are estimates here, but for the RoPE tables within the runtime.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from hostler_api.checkpoints.integer_layouts import integer_layout
from hostler_api.checkpoints.layouts import (
    FLOATS,
    FP8_BY_ROW,
    NVFP4_MODELOPT,
    NVFP4_PACKED,
    StoredLayout,
    stored_layout,
)
from hostler_api.default_speculation import (
    DEFAULT_SPECULATIONS,
    DRAFT_ROUTES,
    MAX_RECURRENT_DEPTH,
    NO_DEFAULT,
    DefaultSpeculation,
)
from hostler_api.draft_depths import HISTORY_PAGE, HISTORY_TOKENS
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import Speculation
from hostler_api.errors import HostlerError
from hostler_api.layouts import check_layout, split_granularity
from hostler_api.models.components.base import IndexerSpec
from hostler_api.models.online import OnlineQuantization
from hostler_api.models.quantization import NVFP4, ROW_FP8, Quantization
from hostler_api.models.spec import ModelSpec
from hostler_api.models.stages import Stage
from hostler_api.models.weight import Weight
from hostler_api.parallelism import Parallelism
from hostler_api.prefill_graphs import SMALL_TOKENS, prefill_graphs
from hostler_api.reports import Capacity, MemoryBudget
from hostler_api.sizing import (
    GRAPH_BYTES,
    HOST_WORKSPACE,
    Sizing,
    draft_graph_sizes,
    gpu_room,
    gpu_workspace,
    host_room,
    tokens_scored_at_once,
)
from hostler_kernels.formats.weight_layout import ROW_SCALED
from hostler_kernels.runtime.rounding import ceil_div

_GPU_RUNTIME = 1300 * 2**20  # 1.1 to 1.3 GiB on an H100: the driver's context, libraries and kernels
_CPU_RUNTIME = 512 * 2**20
_NCCL_RUNTIME = 512 * 2**20  # An allowance for its kernels and buffers, and not a measurement.
_FORKED_RUNTIME = 128 * 2**20  # A further rank on a CPU shares the first one's libraries.
_MIN_RUNTIME = 128 * 2**20  # This is less than any CUDA context, and than torch's import.
_LAYER_GRAPHS = 24 * 2**20  # The graphs' memory for each layer, fitted to the benchmark on an H100.
_FITTED_PREFILL_GRAPHS = 12  # That fit had this many graphs with prefills, of up to SMALL_TOKENS.
_LARGER_DEFAULT_SEQUENCES = (256, 128)
_TOKENS_FOR_EACH_SEQUENCE = 1024
_DRAFTS_SHARE = 1 / 5  # Of the cache's room, at most, for drafts that nobody asked for.
_ROW_SCALED_LAYOUTS: dict[StoredLayout, Quantization] = dict.fromkeys(FP8_BY_ROW, ROW_FP8)
_ROW_SCALED_LAYOUTS |= {NVFP4_MODELOPT: NVFP4, NVFP4_PACKED: NVFP4}


class StoredTensor(NamedTuple):
    """An entry of a safetensors header."""

    dtype: str
    size: int  # The bytes of all its copies.
    shape: tuple[int, ...] = ()
    copies: int = 1  # The number of experts, for a tensor that each has.


@dataclass(frozen=True)
class Hardware:
    memory: int  # The GPU's memory, or for a CPU the container's limit.
    is_gpu: bool
    has_bfloat16: bool = True
    taken: int = 0  # What is in use before the model loads, where an engine has measured that.


@dataclass(frozen=True)
class Fit:
    budget: MemoryBudget
    """The fullest device's budget. If it does not fit, the cache is the least that the settings allow."""
    capacity: Capacity | None
    """The capacity, or None if it does not fit."""
    block_bytes: int
    sizing: Sizing
    """The sizes, with the defaults that depend on memory."""
    default: DefaultSpeculation = NO_DEFAULT

    @property
    def needed(self) -> int:
        return sum(size for name, size in self.budget if name != "total")

    @property
    def room_in_blocks(self) -> int:
        return max(0, self.budget.total - self.needed + self.budget.kv_cache) // self.block_bytes


@dataclass(frozen=True)
class ModelFacts:
    """What `config.json` and the tensor headers say. Without headers, the config alone decides."""

    model: ModelSpec
    packed: Mapping[str, int]
    """The bytes of each quantized weight with its scales, by the weight's name."""
    formats: Mapping[str, Quantization] = field(default_factory=dict)
    """The formats of those whose scales a device holds in its own way, which depends on the shard."""
    has_draft_weights: bool = False
    """Whether the tensors were checked, and hold a whole draft layer in formats that the engine loads."""

    @classmethod
    def of(cls, model: ModelSpec, tensors: Mapping[str, StoredTensor]) -> "ModelFacts":
        """Tensors that the spec lacks, such as a vision tower's, are never loaded and do not count."""
        tensors = {model.canonical_name(name): tensor for name, tensor in tensors.items()}
        module_bytes = Counter[str]()
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            if suffix != "bias":
                module_bytes[module] += tensor.size
        packed = {}
        formats = {}
        for weight in replace(model, drafts=model.mtp is not None).as_stored(tensors).weights():
            if weight.held_as != "stored" or not weight.is_matrix:
                continue
            stored = weight.stored
            count = weight.stored_count
            first = tensors.get(stored.name.format(expert=0))
            experts = range(count if tensors else 0)
            size = sum(module_bytes[module] for expert in experts for module in stored.modules(expert))
            if own := _device_format(model, weight, tensors):
                formats[weight.name] = own
                packed[weight.name] = own.bytes(weight.shape)
            elif size and not (first and first.dtype in FLOATS):
                packed[weight.name] = size * weight.size // (count * math.prod(stored.shape))
            elif not tensors and (quantization := model.default_quantization(weight)):
                packed[weight.name] = quantization.bytes(weight.shape)
        return cls(model, packed, formats)

    def quantized_online(self, online: OnlineQuantization) -> "ModelFacts":
        if not online.names:
            return self
        targets = ((weight, online.target(weight)) for weight in self.model.weights())
        packed = {weight.name: target.bytes(weight.shape) for weight, target in targets if target}
        return replace(self, packed=packed | dict(self.packed))

    def split_granularity(self, weight: Weight) -> int:
        quantization = (
            self.formats.get(weight.name)
            or self.model.default_quantization(weight)
            or self.model.quantization
        )
        return split_granularity(weight, quantization if weight.name in self.packed else None)

    def check_layout(self, layout: Parallelism) -> None:
        """Raises `HostlerError`, with the layouts that would work."""
        check_layout(layout, self.model, self.split_granularity)

    def weights_bytes(self, itemsize: int, tp_size: int = 1, stage: Stage | None = None) -> int:
        """Returns the bytes of the weights on the first TP rank of a stage."""
        total = 0
        for weight in (stage or self.model).weights():
            if weight.is_on_rank(0, tp_size):
                shard = weight.under_tp(tp_size, self.split_granularity(weight)).shard_shape(tp_size)
                whole_bytes = self.packed.get(weight.name, weight.device_bytes(itemsize))
                if own := self.formats.get(weight.name):
                    total += own.of_shard(weight.shape[-1], shard[-1]).bytes(shard)
                else:
                    total += whole_bytes * math.prod(shard) // weight.size
        return total


def _device_format(
    model: ModelSpec, weight: Weight, tensors: Mapping[str, StoredTensor]
) -> Quantization | None:
    """Returns a weight's format, if its tensors' sizes do not tell what it takes on a device."""
    declared = model.default_quantization(weight)
    if not tensors:
        return declared if declared and (declared.groups or declared.format in ROW_SCALED) else None
    module = weight.stored.modules()[0]
    if integers := integer_layout(module, weight.stored.shape, tensors.get, declared):
        return integers.quantization(act_order=bool(integers.group_index) and model.recipe.act_order)
    return _ROW_SCALED_LAYOUTS.get(stored_layout(module, weight.stored.shape, tensors.get))


def activation_bytes(config: EngineConfig, model: ModelSpec, hardware: Hardware) -> int:
    """Returns the size of one number in the engine's dtype."""
    dtype = config.engine.dtype
    has_16_bits = hardware.is_gpu and (hardware.has_bfloat16 or not model.overflows_float16)
    return 4 if dtype == "float32" or (dtype == "auto" and not has_16_bits) else 2


def predict(config: EngineConfig, facts: ModelFacts, hardware: Hardware, *, at_best: bool = False) -> Fit:
    """`at_best` takes the estimates at their least, so what fails then cannot fit.

    Raises `HostlerError` for settings that no amount of memory would mend.
    """
    facts = replace(facts, model=facts.model.speculating(config.engine.speculation))
    facts.check_layout(config.parallelism)
    sizing = Sizing(config, facts.model, hardware.is_gpu)
    sizing = replace(sizing, is_tight=sizing.on_gpu) if at_best else sized_for(sizing, hardware)
    default = NO_DEFAULT if at_best else default_speculation(sizing, facts, hardware)
    fit = _predict(sizing.with_default(default.speculation), facts, hardware, at_best=at_best)
    return replace(fit, default=default)


def sized_for(sizing: Sizing, hardware: Hardware) -> Sizing:
    """Settles what depends on a GPU's memory: whether it is tight, what adds speed, and `maxSequences`.

    The engine and `hostler plan` both ask here. It predicts from `config.json` alone, so they get one answer.
    """
    if not sizing.on_gpu:
        return sizing
    fit_of = partial(_predict, facts=ModelFacts.of(sizing.model, {}), hardware=hardware)
    fit = fit_of(sizing)
    if _is_tight(fit):
        return replace(sizing, is_tight=True)
    expanding = replace(sizing, expands_cache=True)
    expanding_fit = fit_of(expanding)
    if hardware.has_bfloat16 and _costs_little(expanding_fit, fit, sizing):  # Older cards have no such route.
        sizing = expanding
        fit = expanding_fit
    if sizing.graphed_tokens > SMALL_TOKENS:
        small = replace(sizing, has_large_graphs=False)
        if not _costs_little(fit, small_fit := fit_of(small), sizing):
            sizing = small
            fit = small_fit
    # Drafts pay only while few sequences run.
    if sizing.config.engine.max_sequences or sizing.draft_depth or fit.capacity is None:
        return sizing
    for sequences in _LARGER_DEFAULT_SEQUENCES:
        larger = replace(sizing, default_sequences=sequences)
        larger_fit = fit_of(larger)
        if (capacity := larger_fit.capacity) and _costs_little(larger_fit, fit, sizing):
            is_filled = capacity.pool_blocks >= sequences * capacity.blocks_needed(_TOKENS_FOR_EACH_SEQUENCE)
            if is_filled and capacity.max_model_len == fit.capacity.max_model_len:
                return larger
    return sizing


def default_speculation(sizing: Sizing, facts: ModelFacts, hardware: Hardware) -> DefaultSpeculation:
    """Settles an unset `engine.speculation`. The engine's ranks, `hostler plan` and the tuner all ask here.

    `sizing` is from `sized_for`. It takes the first of `DEFAULT_SPECULATIONS` that the checkpoint allows, and
    that leaves every other default and most of the cache as they are.
    """
    config = sizing.config
    if not (hardware.is_gpu and config.engine.leaves_speculation_open):
        return NO_DEFAULT
    if disabled := next((name for name in config.engine.kernels.disable if name in DRAFT_ROUTES), None):
        return DefaultSpeculation(None, f"{disabled} is disabled")
    if sizing.is_tight:
        return DefaultSpeculation(None, "memory is tight")
    if not facts.has_draft_weights:  # The engine then reads no headers for this, and so they must not count.
        facts = ModelFacts.of(facts.model, {})
    plain = _predict(sizing, facts, hardware)
    passed_over = ""
    for speculation in DEFAULT_SPECULATIONS:
        if plain.capacity and plain.capacity.state_blocks and speculation.depth > MAX_RECURRENT_DEPTH:
            continue
        if speculation.method == "MTP" and not facts.has_draft_weights:
            passed_over = "the checkpoint has no draft layer that can be loaded" if facts.model.mtp else ""
        elif obstacle := _obstacle(speculation, plain, facts, hardware):
            passed_over = f"{speculation.method} with a depth of {speculation.depth} {obstacle}"
        else:
            return DefaultSpeculation(speculation, passed_over)
    return DefaultSpeculation(None, passed_over)


def _obstacle(speculation: Speculation, plain: Fit, facts: ModelFacts, hardware: Hardware) -> str | None:
    """Returns why the engine that `plain` predicts should not add these drafts, if it should not."""
    try:
        sizing = plain.sizing.with_default(speculation)
        if sizing.model.drafts:
            replace(facts, model=sizing.model).check_layout(sizing.config.parallelism)
    except HostlerError:
        return "does not suit the layout or the cache's settings"
    fit = _predict(sizing, facts, hardware)
    if fit.capacity is None or plain.capacity is None or _is_tight(fit):
        return "would make memory tight"
    if not sizing.config.kv_cache.blocks and not _costs_little(fit, plain, sizing, share=_DRAFTS_SHARE):
        return f"would take {1 - fit.room_in_blocks / plain.room_in_blocks:.0%} of the KV cache's room"
    if fit.capacity.max_model_len < plain.capacity.max_model_len == sizing.length:
        return "would shorten the longest sequence"
    return None


def _is_tight(fit: Fit) -> bool:
    """What only adds speed must not decide whether the engine starts, even if the estimate is far too low."""
    return (fit.room_in_blocks - fit.sizing.least_blocks) * fit.block_bytes < fit.budget.workspace


def _costs_little(fit: Fit, without: Fit, sizing: Sizing, share: float = 1 / 8) -> bool:
    """Whether an addition takes at most that share of the cache's room, and fits at twice its estimate."""
    cost = without.room_in_blocks - fit.room_in_blocks
    return cost <= share * without.room_in_blocks and fit.room_in_blocks - cost >= sizing.least_blocks


def _predict(sizing: Sizing, facts: ModelFacts, hardware: Hardware, *, at_best: bool = False) -> Fit:
    config = sizing.config
    facts = replace(facts, model=sizing.model)
    layout = config.parallelism
    itemsize = activation_bytes(config, facts.model, hardware)
    if hardware.is_gpu:
        total = gpu_room(config, hardware.memory)
        runtime = max(hardware.taken, _GPU_RUNTIME + _NCCL_RUNTIME * (layout.ranks > 1))
        online = OnlineQuantization.of(config.engine.kernels)
        graphs = _LAYER_GRAPHS * facts.model.num_layers // layout.pipeline
        graphs += further_graph_bytes(sizing, itemsize)
        workspace = gpu_workspace(0 if at_best else _step_bytes(sizing, itemsize))
        workspace += 0 if at_best else graphs + _arena_bytes(sizing, facts, online) + sizing.expanded_bytes
        facts = facts.quantized_online(online)
    else:
        local_ranks = layout.ranks_per_node
        total = host_room(config, facts.model, itemsize, hardware.memory) // local_ranks
        runtime = (_CPU_RUNTIME + _FORKED_RUNTIME * (local_ranks - 1)) // local_ranks
        workspace = HOST_WORKSPACE // local_ranks
        facts = ModelFacts(facts.model, packed={})  # A CPU dequantizes weights as they load.
    workspace += sizing.null_blocks * sizing.block_bytes(itemsize)
    num_states = sizing.sequences + sizing.inner_saves
    recurrent_state = num_states * sizing.state_blocks(itemsize) * sizing.block_bytes(itemsize)
    by_stage = [
        (
            facts.weights_bytes(itemsize, layout.tensor, stage),
            facts.model.rope_bytes(sizing.length, stage.layers),
        )
        for stage in sizing.stages
    ]
    weights, rope_tables = max(by_stage, key=sum)
    fixed = {
        "runtime": (_MIN_RUNTIME if at_best else runtime) + rope_tables,
        "weights": weights,
        "row_state": _request_table_bytes(sizing) + recurrent_state + _draft_head_bytes(sizing),
        "workspace": workspace,
    }
    try:
        capacity = sizing.capacity(total - sum(fixed.values()), itemsize)
    except HostlerError:
        capacity = None
    blocks = capacity.blocks if capacity else sizing.least_blocks
    block_bytes = sizing.all_groups_block_bytes(itemsize)
    return Fit(
        MemoryBudget(total=total, kv_cache=blocks * block_bytes, **fixed), capacity, block_bytes, sizing
    )


def further_graph_bytes(sizing: Sizing, itemsize: int) -> int:
    """Returns what the graphs take beyond the fitted ones: further depths and sizes, and a larger pool."""
    depths = sizing.draft_depths
    decodes = sum(len(draft_graph_sizes(depths, depth, sizing.tokens)) for depth in depths.choices[1:])
    prefills = max(0, len(prefill_graphs(depths, sizing.graphed_tokens)) - _FITTED_PREFILL_GRAPHS)
    pool = _step_bytes(sizing, itemsize) * max(0, sizing.graphed_tokens - SMALL_TOKENS) // sizing.tokens
    pool = gpu_workspace(pool) - gpu_workspace(0)
    return GRAPH_BYTES * (decodes + prefills) + pool + _stage_bytes(sizing, itemsize)


def _stage_bytes(sizing: Sizing, itemsize: int) -> int:
    """Returns the buffers in which a pipeline stage's graphs find their input and leave their output."""
    values = (1 + sizing.model.layers[0].residual.num_streams) * sizing.model.hidden_size
    return min(2, len(sizing.stages) - 1) * sizing.graphed_tokens * values * itemsize


def _draft_head_bytes(sizing: Sizing) -> int:
    """Returns the size of the FP8 copy of the head, which has a scale for each row."""
    if not sizing.has_fp8_draft_head:
        return 0
    tp_size = sizing.config.parallelism.tensor
    table = next(weight for weight in sizing.model.weights() if weight.is_vocab_table)
    rows, inputs = table.under_tp(tp_size, 1).shard_shape(tp_size)
    return rows * (inputs + 4)


def _request_table_bytes(sizing: Sizing) -> int:
    """Returns the size of the device's record of the running requests, with a step's plan and logits."""
    vocab_size = sizing.model.vocab_size
    block_tables = len(sizing.cache_groups) * ceil_div(sizing.length, sizing.block_size)
    grammar_mask = ceil_div(vocab_size, 32)
    marks_and_bias = 2 * vocab_size
    sampling_settings = 16
    request_words = sizing.length + block_tables + marks_and_bias + grammar_mask + sampling_settings
    depths = sizing.draft_depths
    step_words = sizing.logit_rows * (vocab_size + grammar_mask * (depths.most > 0))
    step_words += 5 * (sizing.chunks + sizing.spare_chunks)
    history_words = (HISTORY_TOKENS + 2 * HISTORY_TOKENS // HISTORY_PAGE) * depths.looks_up
    return 4 * (sizing.sequences * request_words + step_words + history_words)


def _step_bytes(sizing: Sizing, itemsize: int) -> int:
    """Returns one layer's activations over the largest batch, or the sampler's copies of the logits."""
    model = sizing.shard
    hidden_size = model.hidden_size
    dcp_size = sizing.config.parallelism.decode_context
    mixer = max(
        layer.mixer.activations_per_token(hidden_size) + layer.residual.activations_per_token(hidden_size)
        for layer in model.active_layers
    )
    ffn = max(layer.ffn.activations_per_token(hidden_size) for layer in model.active_layers)
    # Under DCP, each rank attends with the heads of all ranks.
    activations = sizing.tokens * (3 * hidden_size + dcp_size * mixer + ffn) * itemsize
    indexers = (layer.mixer.indexer for layer in model.active_layers)
    activations += max((_indexer_bytes(sizing, indexer) for indexer in indexers if indexer), default=0)
    return max(activations, 3 * 4 * sizing.draft_depths.max_rows * model.vocab_size)


def _indexer_bytes(sizing: Sizing, indexer: IndexerSpec) -> int:
    entries = max(1, sizing.length // indexer.compress_ratio // sizing.config.parallelism.decode_context)
    scores = min(sizing.tokens, tokens_scored_at_once(entries)) * entries
    return 4 * (scores + 2 * sizing.tokens * indexer.topk)


def _arena_bytes(sizing: Sizing, facts: ModelFacts, online: OnlineQuantization) -> int:
    """EXL3 experts keep float32 sums of each assignment's products, and the rows between them in float16."""
    model = facts.model
    if (moe := sizing.shard.moe) is None:
        return 0
    for weight in model.weights():
        quantization = model.quantization if weight.name in facts.packed else online.target(weight)
        if len(weight.shape) == 3 and quantization and quantization.format == "exl3":
            local_slices = weight.stored.slices // sizing.config.parallelism.tensor or 1
            assignment_bytes = 10 * moe.intermediate_size + 4 * model.hidden_size * local_slices
            return sizing.arena_rows * moe.top_k * assignment_bytes
    return 0
