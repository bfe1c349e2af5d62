# SPDX-License-Identifier: Apache-2.0
"""The most that a card could do: decode is bound by the bytes of a step, and prefill by its arithmetic."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case, Workload
from hostler_api.models.components.base import MixerSpec
from hostler_api.models.components.compressed_attention import CompressedAttentionSpec
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.components.mla import MLASpec
from hostler_api.models.components.qsa import QSASpec
from hostler_api.models.region import total_bytes
from hostler_api.models.registry import describe
from hostler_api.models.spec import ModelSpec
from hostler_api.models.weight import Scope, Weight

H100_BYTES_PER_SECOND, H200_BYTES_PER_SECOND = 3.2e12, 4.3e12
SUSTAINED_FLOPS = 675e12
FP8_SPEED = 2  # as a multiple of that, where a recipe rounds activations to FP8
HOST_LINK_BYTES_PER_SECOND = 52e9
# 132 SMs of 128 lanes at 1.755 GHz, and 4.75 instructions to decode and multiply an EXL3 weight.
TRELLIS_WEIGHTS_PER_SECOND = 6.2e12
_BLOCK = 128  # tokens, which every family's entries divide


def kv_bytes_per_token(case: Case) -> int:
    return total_bytes(describe(case.config).page_regions(_BLOCK, "auto"), case.value_bytes) // _BLOCK


def experts_touched(model: ModelSpec, tokens: int) -> float:
    """The expected count in one layer, if routing is uniform."""
    moe = model.moe
    return moe.num_experts * (1 - (1 - moe.top_k / moe.num_experts) ** tokens) if moe else 0


def tokens_per_second(case: Case, workload: Workload, gpu: str | None = None, ranks: int = 1) -> float:
    """With drafts it counts steps, each of which also runs the draft layer and the head for every draft.

    Of several ranks it is one's own limit, where they divide the cache too.
    """
    model, sequences, depth = describe(case.config), workload.sequences, workload.draft_depth
    if not workload.steps:
        touched = _touched(model, 1, ranks)
        layers = sum(
            weight.size * share / _product_speed(model, weight)
            for weight, share in touched
            if weight.name != "head"
        )
        contexts = range(_BLOCK // 16, workload.prompt, _BLOCK // 8)
        attention = sum(flops for context in contexts for _, flops in _attended(model, context, 1))
        return SUSTAINED_FLOPS / (2 * layers + attention / len(contexts) / ranks)

    rate, itemsize = (
        H200_BYTES_PER_SECOND if "H200" in (gpu or "") else H100_BYTES_PER_SECOND,
        case.value_bytes,
    )

    def weight_seconds(own: ModelSpec, weight: Weight) -> float:
        quantization = own.default_quantization(weight)
        if quantization and quantization.format == "exl3":
            return weight.size / TRELLIS_WEIGHTS_PER_SECOND
        return (quantization.bytes(weight.shape) if quantization else weight.device_bytes(itemsize)) / rate

    def step_seconds(own: ModelSpec, tokens: int) -> dict[str, float]:
        context = workload.prompt + workload.steps // 2
        cached = sequences * sum(size for size, _ in _attended(own, context, itemsize))
        return {"cache": cached / ranks / rate} | {
            weight.name: share * weight_seconds(own, weight) for weight, share in _touched(own, tokens, ranks)
        }

    total, alone = sum(step_seconds(model, sequences * (1 + depth)).values()), step_seconds(model, sequences)
    if depth:
        drafting = sum(step_seconds(replace(model, drafts=True), sequences).values()) - sum(alone.values())
        total += depth * (drafting + alone["head"])
    return sequences / total


def _product_speed(model: ModelSpec, weight: Weight) -> int:
    quantization = model.default_quantization(weight)
    return FP8_SPEED if quantization and quantization.activations else 1


def _touched(model: ModelSpec, tokens: int, ranks: int) -> Iterator[tuple[Weight, float]]:
    """Each weight but the tables, and the share of it that a rank reads."""
    for weight in replace(model, tied_head=False).weights():  # A tied head is read all the same.
        if weight.role not in ("embedding", "integers"):
            is_routed = len(weight.shape) == 3 and weight.role != "vector"
            read = experts_touched(model, tokens) / weight.shape[0] if is_routed else 1
            yield weight, read / weight.under_tp(ranks, 1).num_shards(ranks)


def _attended(model: ModelSpec, context: int, itemsize: int) -> Iterator[tuple[float, float]]:
    """The bytes that one token reads of each part of its cache, and the arithmetic on them."""
    scope = Scope(hidden_size=model.hidden_size)
    for mixer in model.mixers:
        indexer = mixer.indexer
        attended = indexer.topk * indexer.compress_ratio if indexer else mixer.inherited_topk or context
        cache = mixer if mixer.kv_source is None else model.mixers[mixer.kv_source]
        for region in cache.page_regions(scope, _BLOCK, "auto"):
            if indexer and region.name == "index":
                tokens, flops = context, 2 * indexer.num_heads * indexer.head_dim
            else:
                tokens, flops = min(context, attended, region.window or context), 4 * _query_size(mixer)
            yield region.bytes(itemsize) * tokens / _BLOCK, flops * region.shape[-2] * tokens / _BLOCK
        for region in mixer.state_regions(scope, 0, "auto"):
            if region.name == "state":
                yield region.bytes(itemsize), 6 * region.bytes(itemsize) / 4  # three products with each value
            elif region.name == "window":
                yield region.bytes(itemsize), 4 * _query_size(mixer) * region.shape[0]


def _query_size(mixer: MixerSpec) -> int:
    if isinstance(mixer, MLASpec):
        return mixer.num_heads * mixer.qk_head_dim
    assert isinstance(mixer, GQASpec | QSASpec | CompressedAttentionSpec)
    return mixer.num_heads * mixer.head_dim
