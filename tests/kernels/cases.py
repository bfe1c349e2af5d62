# SPDX-License-Identifier: Apache-2.0
"""Problems for every operator: small and ragged for the interpreter, and at real models' sizes for a GPU."""

import torch

from hostler_api.cards import CARDS
from hostler_kernels.activation import GELU_TANH, SILU, Activation
from hostler_kernels.formats.activation_scheme import PER_GROUP, PER_TENSOR, PER_TOKEN, ActivationScheme
from hostler_kernels.formats.base import Plain, Prepacked
from hostler_kernels.formats.exl3 import EXL3, MixedEXL3
from hostler_kernels.formats.groups import Groups
from hostler_kernels.formats.integer import Int4, Int8
from hostler_kernels.formats.kv import FP8Entries, NVFP4Entries
from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.formats.scaled import FP8, MXFP4, MXFP8, NVFP4, RowFP8
from hostler_kernels.ops.activation.op import ACTIVATION
from hostler_kernels.ops.activation.reference import ActivationProblem
from hostler_kernels.ops.add_norm.op import ADD_NORM
from hostler_kernels.ops.add_norm.reference import AddNormProblem
from hostler_kernels.ops.attention.block_sparse.op import BLOCK_SPARSE_ATTENTION
from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.attention.dcp.op import (
    DCP_MERGE,
    GLOBAL_TOPK,
    LOCAL_PLACES,
    ORDER_PAGES,
    PACK_CANDIDATES,
    PACK_PARTIALS,
)
from hostler_kernels.ops.attention.dcp.reference import (
    DistributedTopKProblem,
    MergeProblem,
    PagesProblem,
    PlacesProblem,
)
from hostler_kernels.ops.attention.gqa.op import DECODE_ATTENTION, PREFILL_ATTENTION, WRITE_AND_DECODE
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem, Expansion
from hostler_kernels.ops.attention.group_slots.op import GROUP_SLOTS
from hostler_kernels.ops.attention.group_slots.reference import GroupSlotsProblem
from hostler_kernels.ops.attention.indexer.op import INDEX_SCORES, INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem, TopKProblem
from hostler_kernels.ops.attention.mla.op import DENSE_MLA, MLA_CACHE_WRITE, SPARSE_MLA
from hostler_kernels.ops.attention.mla.reference import DenseMLAProblem, MLAProblem, MLAWriteProblem
from hostler_kernels.ops.cache_write.op import CACHE_WRITE
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem
from hostler_kernels.ops.drafts.op import EXTEND_CHAIN, NEXT_TOKENS, PLAN_ROUNDS, SPLIT_DRAFTS, TAKE_ROWS
from hostler_kernels.ops.gated_delta.op import GATED_DELTA_RULE
from hostler_kernels.ops.gated_delta.reference import GatedDeltaProblem
from hostler_kernels.ops.host_table.op import HOST_TABLE
from hostler_kernels.ops.host_table.reference import HostTableProblem
from hostler_kernels.ops.hyper_connections.op import HC_GATE, HC_POST, HC_PRE
from hostler_kernels.ops.hyper_connections.reference import HCGateProblem, HCPostProblem, HCPreProblem
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.ops.mla_stages.op import ABSORB, HEAD_VALUES, LATENTS
from hostler_kernels.ops.mla_stages.reference import AbsorbProblem, HeadsProblem, LatentsProblem
from hostler_kernels.ops.model_ends.op import JOIN_NORMS, MEAN_NORM, OFFER_LOGITS, PLACE_LOGITS, SPREAD_LOGITS
from hostler_kernels.ops.model_ends.reference import BestLogitsProblem, EndNormProblem, LogitsProblem
from hostler_kernels.ops.moe.exl3.op import EXL3_EXPERTS
from hostler_kernels.ops.moe.exl3.reference import EXL3ExpertsProblem
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.ops.moe.routing.op import ROUTING
from hostler_kernels.ops.moe.routing.reference import RoutingProblem
from hostler_kernels.ops.ngram_draft.op import NGRAM_DRAFT
from hostler_kernels.ops.ngram_draft.reference import NGramDraftProblem
from hostler_kernels.ops.ngram_embedding.op import NGRAM_IDS
from hostler_kernels.ops.ngram_embedding.reference import NGramProblem
from hostler_kernels.ops.norm_rope.op import NORM_ROPE, QKV_ROPE
from hostler_kernels.ops.norm_rope.reference import Norm, NormRopeProblem, QKVRopeProblem, Rope
from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.sandwich_norm.op import SANDWICH_NORM
from hostler_kernels.ops.sandwich_norm.reference import SandwichNormProblem
from hostler_kernels.ops.stages.op import (
    EMBED,
    GATED_LINEAR,
    LOGITS,
    NORM_LINEAR,
    ROTARY_LINEAR,
    ROUTED_EXPERTS,
)
from hostler_kernels.ops.stages.reference import (
    EmbedProblem,
    GatedProblem,
    InputNorm,
    RotaryProblem,
    RoutedExpertsProblem,
    StageProblem,
)
from hostler_kernels.ops.state_ring.op import CAUSAL_CONV1D, POOL, RING_UPDATE
from hostler_kernels.ops.state_ring.reference import ConvolutionProblem, PoolProblem, RingProblem
from hostler_kernels.ops.step.op import COMMIT, GATHER, VERIFY
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.ops.stream_stages.op import FEED_NORM, NGRAM_GATE
from hostler_kernels.ops.stream_stages.reference import FeedNormProblem, NGramGateProblem
from hostler_kernels.ops.token_places.op import CHUNK_PLACES, GROUP_PLACES
from hostler_kernels.ops.token_places.reference import GroupsProblem
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.routes import Problem
from tests.support.driving import INTERPRETED_H100, kernel_device

IS_POSED = bool(kernel_device() and kernel_device().host)
_DEVICES = [kernel_device()] if IS_POSED else [INTERPRETED_H100]
REAL_DTYPE = torch.bfloat16 if _DEVICES[0].capability >= 80 else torch.float16
CLAMPED = Activation(limit=1.5, alpha=1.702, up_offset=1)
BIASED = (CLAMPED, True, True)
INT4 = Int4(Groups(size=128))
COMPACT_INT4 = Int4(Groups(size=32, compact=True))
ACT_ORDER = Int4(Groups(size=64, act_order=True))
UE8M0 = ActivationScheme("group", power_of_two=True)


def with_down(format):
    return SILU, False, False, 0, format


def in_fp8(scheme, groups=1):
    """The rest of a linear layer whose recipe asks for FP8 activations."""
    return groups, scheme


def mixed(experts, top_k, hidden, width, codebook, rates, window, arena_rows, slices=None):
    cuts = [slices and (axis, width // slices) for axis in (-2, -2, -1)]
    formats = tuple(MixedEXL3.of(codebook, rates, cut) for cut in cuts)
    return experts, top_k, hidden, width, formats, window, arena_rows


def staged(device, dtype, outputs, inputs, has_bias, format, norm, out_dtype=None):
    """`norm` is None, or the offset of its weights and the scale of the update."""
    linear = problem_of(LinearProblem, (outputs, inputs, has_bias, out_dtype, format), device, dtype)
    if norm:
        norm = InputNorm(AddNormProblem(device, dtype, inputs, 1e-5, norm[0]), norm[1])
    return StageProblem(device, dtype, linear, norm)


def gated(device, dtype, size, activation, *rest):
    stage = staged(device, dtype, 2 * size, *rest)
    return GatedProblem(**vars(stage), activation=ActivationProblem(device, dtype, size, activation))


def rotary(device, dtype, rope, *rest):
    rope = QKVRopeProblem(device, dtype, *rope)
    return RotaryProblem(
        **vars(staged(device, dtype, sum(rope.input_heads) * rope.head_dim, *rest)), rope=rope
    )


def routed(device, dtype, routing, *experts):
    experts = problem_of(ExpertsProblem, experts, device, dtype)
    routing = RoutingProblem(device, dtype, experts.num_experts, experts.top_k, *routing)
    return RoutedExpertsProblem(device, dtype, routing, experts)


def fed(device, dtype, *post):
    return FeedNormProblem(device, dtype, HCPostProblem(device, dtype, *post), 1e-6)


def latents(device, dtype, entry, norm_size, query_size=None, key_size=None, key_format=None):
    def part(size, norm, rope):
        return NormRopeProblem(device, dtype, 1, size, norm, rope)

    rope = Rope(entry.latent_dim, entry.rope_dim, True) if entry.rope_dim else None
    return LatentsProblem(
        device,
        dtype,
        entry=part(entry.size, Norm(norm_size, 1e-6), rope),
        write=MLAWriteProblem(device, dtype, entry, 16),
        query=query_size and part(query_size, Norm(query_size, 1e-5), None),
        key=key_size and part(key_size, Norm(key_size, 1e-6, centered=True), Rope(0, rope.size, False)),
        key_write=key_size and CacheWriteProblem(device, dtype, (1,), key_size, 16, key_format),
    )


NORMED = (0.0, 1.0)
SHARED_GROUPS = (4, 1, 256, 16, 4, 9, None)
# Operator, the problem's class and sizes, and row counts.
SMALL = [
    (GATHER, StepProblem, (16, 100), (1, 7)),
    (COMMIT, StepProblem, (16, 100), (1, 9)),
    (VERIFY, StepProblem, (16, 100, 4), (1, 9)),
    (SPLIT_DRAFTS, Problem, (), (9,)),
    (PLAN_ROUNDS, Problem, (), (3, 9)),
    (TAKE_ROWS, Problem, (), (3,)),
    (NEXT_TOKENS, Problem, (), (1030,)),
    (EXTEND_CHAIN, Problem, (), (5, 22)),
    (SAMPLING, StepProblem, (16, 4201), (1, 15)),
    (SAMPLING, StepProblem, (16, 301, 5), (15,)),
    (ADD_NORM, AddNormProblem, (576, 1e-5), (1, 5)),
    (ADD_NORM, AddNormProblem, (576, 1e-5, 0.0, PER_GROUP), (3,)),
    (ADD_NORM, AddNormProblem, (96, 1e-5, 1.0, PER_TOKEN), (2,)),
    (ACTIVATION, ActivationProblem, (1120, CLAMPED, UE8M0), (2,)),
    (ACTIVATION, ActivationProblem, (4128, SILU, PER_TOKEN), (2,)),
    (LINEAR, LinearProblem, (256, 512, True, None, FP8(), *in_fp8(PER_GROUP)), (9,)),
    (LINEAR, LinearProblem, (144, 192, True, None, RowFP8(), *in_fp8(PER_TENSOR)), (9,)),
    (LINEAR, LinearProblem, (16, 32, False, None, NVFP4()), (129,)),
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, FP8(), *BIASED, 0, MXFP4(), UE8M0), (17,)),
    (LINEAR, LinearProblem, (50, 48, True, None, None), (3,)),
    (LINEAR, LinearProblem, (150, 576, True, None, FP8()), (1, 19)),
    (LINEAR, LinearProblem, (128, 384, True, None, FP8()), (67,)),
    (LINEAR, LinearProblem, (70, 512, False, None, NVFP4()), (3,)),
    (LINEAR, LinearProblem, (70, 96, False, None, MXFP4()), (3,)),
    (LINEAR, LinearProblem, (70, 96, True, None, RowFP8()), (3,)),
    (LINEAR, LinearProblem, (40, 160, False, None, MXFP8()), (3,)),
    (LINEAR, LinearProblem, (40, 576, True, None, INT4), (1,)),
    (LINEAR, LinearProblem, (40, 256, False, None, Int8(Groups(size=32, compact=True))), (3,)),
    (LINEAR, LinearProblem, (128, 256, False, None, ACT_ORDER.of_shard(512, 256), 2), (3,)),
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, COMPACT_INT4, *with_down(Int8(Groups()))), (3,)),
    (EXPERTS, ExpertsProblem, (2, 2, 128, 128, ACT_ORDER, *with_down(ACT_ORDER.of_shard(256, 128))), (2,)),
    (EXPERTS, ExpertsProblem, (2, 1, 256, 128, INT4, *with_down(MXFP8())), (130,)),
    (LINEAR, LinearProblem, (150, 322, True, None, EXL3("mcg", 6)), (1, 19)),
    (LINEAR, LinearProblem, (130, 64, False, torch.float32, EXL3("mul1", 7)), (70,)),
    (CACHE_WRITE, CacheWriteProblem, ((2, 3), 48, 16, FP8Entries()), (1, 19)),
    (CACHE_WRITE, CacheWriteProblem, ((2, 5), 80, 32, NVFP4Entries()), (1, 19)),
    (PREFILL_ATTENTION, AttentionProblem, (6, 2, 48, 16, 0.2, None, 4, FP8Entries()), (37,)),
    (PREFILL_ATTENTION, AttentionProblem, (4, 2, 32, 128, 0.2, 70, 4, NVFP4Entries(), False, 0, 3), (37,)),
    (DECODE_ATTENTION, AttentionProblem, (4, 2, 32, 128, 0.2, 70, 8, FP8Entries()), (3,)),
    (DECODE_ATTENTION, AttentionProblem, (3, 1, 48, 16, 0.2, 300, 8, NVFP4Entries()), (3,)),
    (DECODE_ATTENTION, AttentionProblem, (10, 2, 128, 32, 0.1, 300, 8, FP8Entries(), True), (3,)),
    (WRITE_AND_DECODE, AttentionProblem, (4, 2, 64, 16, 0.1, 20, 8, FP8Entries()), (4,)),
    (WRITE_AND_DECODE, AttentionProblem, (2, 2, 128, 16, 0.1, 20, 8, NVFP4Entries()), (4,)),
    (DECODE_ATTENTION, AttentionProblem, (11, 1, 64, 16, 0.1, 90, 8, NVFP4Entries()), (2,)),
    (DECODE_ATTENTION, AttentionProblem, (4, 2, 64, 16, 0.1, 20, 8, FP8Entries(), False, 3), (5,)),
    (PREFILL_ATTENTION, AttentionProblem, (4, 2, 128, 16, 0.1, None, 4, FP8Entries()), (7,)),
    (PREFILL_ATTENTION, AttentionProblem, (5, 1, 256, 16, 0.1, 40, 4, FP8Entries(), False, 0, 8), (7,)),
    (EXL3_EXPERTS, EXL3ExpertsProblem, mixed(5, 2, 200, 96, "mcg", [6, 8, 6, 6, 8], 32, 64), (1, 13, 150)),
    (EXL3_EXPERTS, EXL3ExpertsProblem, mixed(3, 2, 128, 256, "3inst", [4, 12, 4], 4, 64, slices=2), (3,)),
    (ACTIVATION, ActivationProblem, (1100,), (1, 3)),
    (QKV_ROPE, QKVRopeProblem, (9, 3, 64, 16, None), (1, 19)),
    (QKV_ROPE, QKVRopeProblem, (14, 2, 80, 32, 1e-6), (7,)),
    (QKV_ROPE, QKVRopeProblem, (14, 2, 80, 32, 1e-6, 20, 1.0, True), (3,)),
    (QKV_ROPE, QKVRopeProblem, (6, 3, 48, 16, 1e-6, None, 0.0, False, True, True), (3,)),
    (ADD_NORM, AddNormProblem, (72, 1e-5, 1.0), (2,)),
    (SANDWICH_NORM, SandwichNormProblem, (72, 1e-6, 1.0, 1), (3,)),
    (SANDWICH_NORM, SandwichNormProblem, (72, 1e-6, 0.0, 3, True), (3,)),
    (SANDWICH_NORM, SandwichNormProblem, (72, 1e-6, 0.0, 0), (1,)),
    (ROUTING, RoutingProblem, (6, 3, True, "softmax", 1.0, False, 1, 1, 0.3, True), (5,)),
    (PREFILL_ATTENTION, AttentionProblem, (3, 1, 272, 64, 0.1, None, 4), (19,)),
    (DECODE_ATTENTION, AttentionProblem, (3, 1, 272, 64, 0.1, 40, 8), (1,)),
    (PREFILL_ATTENTION, AttentionProblem, (6, 2, 64, 64, 0.2, 70, 4, None, True), (19,)),
    (DECODE_ATTENTION, AttentionProblem, (6, 2, 64, 64, 0.2, 128, 8, None, True), (2,)),
    (PREFILL_ATTENTION, AttentionProblem, (6, 2, 32, 16, 0.2, None, 4), (2, 151)),
    (PREFILL_ATTENTION, AttentionProblem, (7, 1, 48, 128, 0.1, 70, 4), (97,)),
    (PREFILL_ATTENTION, AttentionProblem, (1, 1, 16, 64, 0.3, None, 3), (300,)),
    (PREFILL_ATTENTION, AttentionProblem, (3, 1, 128, 16, 0.1, None, 4), (1, 2, 151)),
    (PREFILL_ATTENTION, AttentionProblem, (4, 2, 128, 256, 0.1, None, 4), (97,)),
    (DECODE_ATTENTION, AttentionProblem, (6, 2, 32, 16, 0.2, None, 8), (1, 5)),
    (DECODE_ATTENTION, AttentionProblem, (7, 1, 48, 128, 0.1, 70, 8), (3,)),
    (DECODE_ATTENTION, AttentionProblem, (20, 1, 32, 16, 0.2, 70, 8, None, True, 4), (9,)),
    (CACHE_WRITE, CacheWriteProblem, ((1,), 24, 4, None), (19,)),
    (NORM_ROPE, NormRopeProblem, (3, 40, Norm(40, 1e-6, centered=True), Rope(0, 8, True)), (1, 5)),
    (NORM_ROPE, NormRopeProblem, (1, 24, Norm(16, 1e-6), Rope(16, 8, True, inverse=True)), (3,)),
    (
        NORM_ROPE,
        NormRopeProblem,
        (5, 600, Norm(600, 1e-6, offset=1, by_head=True), Rope(4, 12, False)),
        (2,),
    ),
    (NORM_ROPE, NormRopeProblem, (2, 20, Norm(20, 1e-6, weighted=False), None), (2,)),
    *(
        (MLA_CACHE_WRITE, MLAWriteProblem, (MLAEntry(48, 8, format), 16), (1, 13))
        for format in (None, "fp8", "nvfp4")
    ),
    *(
        (SPARSE_MLA, MLAProblem, (MLAEntry(48, 8, format), 16, 5, chosen, 0.2), (3,))
        for format, chosen in ((None, 150), ("fp8", 40), ("nvfp4", 70))
    ),
    *(
        (
            SPARSE_MLA,
            MLAProblem,
            (MLAEntry(512, 64, format), 16, 64, chosen, 0.06, 0, 0, partial),
            (rows,),
        )
        for format, chosen, partial, rows in (
            (None, 40, False, 3),
            ("fp8", 70, False, 1),
            ("nvfp4", 70, True, 1),
        )
    ),
    *(
        case
        for format in (None, "fp8", "nvfp4")
        for case in (
            (MLA_CACHE_WRITE, MLAWriteProblem, (MLAEntry(48, 0, format), 16), (5,)),
            (SPARSE_MLA, MLAProblem, (MLAEntry(512, 0, format), 16, 64, 35, 0.06), (1,)),
        )
    ),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(48, 8, "fp8"), 16, 5, 0.2, True), (6,)),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(48, 8), 16, 5, 0.2, False, True), (9,)),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(512, 64, "nvfp4"), 16, 20, 0.06, False, True), (5,)),
    (INDEX_SCORES, ScoringProblem, (5, 24, 16, None), (1, 4, 67)),
    (INDEX_SCORES, ScoringProblem, (20, 32, 4, FP8Entries()), (3,)),
    (INDEX_TOPK, TopKProblem, (37, 16), (1, 7)),
    (GROUP_SLOTS, GroupSlotsProblem, (130, 4, True), (13,)),
    (GROUP_SLOTS, GroupSlotsProblem, (3, 8, False), (5,)),
    (PACK_CANDIDATES, DistributedTopKProblem, (37, 16, 1, 3), (7,)),
    (GLOBAL_TOPK, DistributedTopKProblem, (37, 16, 1, 3), (7,)),
    (GLOBAL_TOPK, DistributedTopKProblem, (1100, 16, 4, 5), (3,)),
    (LOCAL_PLACES, PlacesProblem, (2, 3, 4), (777,)),
    (ORDER_PAGES, PagesProblem, (3, 16, (70, 1), torch.int32), (2,)),
    (ORDER_PAGES, PagesProblem, (1, 16, (5,), torch.uint8), (3,)),
    (PACK_PARTIALS, MergeProblem, (3, 2, 48), (3,)),
    (DCP_MERGE, MergeProblem, (3, 2, 48), (7,)),
    (LATENTS, latents, (MLAEntry(48, 8, "nvfp4"), 48, 40, 24, FP8Entries()), (4,)),
    (LATENTS, latents, (MLAEntry(48, 8), 56, 40, 24), (3,)),
    (LATENTS, latents, (MLAEntry(64, 0, "fp8"), 64), (3,)),
    (ABSORB, AbsorbProblem, (2, 72, 40, 20, 12, Rope(72, 12, True), True), (19, 67)),
    (ABSORB, AbsorbProblem, (2, 24, 16, 20, 8, None), (3,)),
    (HEAD_VALUES, HeadsProblem, (2, 24, 80, 20), (3,)),
    *(
        (SPARSE_MLA, MLAProblem, (MLAEntry(48, 8), 16, 5, chosen, 0.2, 0, 0, True), (3,))
        for chosen in (9, 70)
    ),
    (SPARSE_MLA, MLAProblem, (MLAEntry(48, 8), 4, 3, 70, 0.2, 9, 11), (1, 11)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(32, 8, "fp8"), 1, 3, 0, 0.2, 5, 5), (21,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, (6, 2, 48, 16, 4, 20, None), (3,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, (2, 1, 32, 16, 2, 5, NVFP4Entries()), (4,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, (2, 1, 264, 16, 2, 5, None), (3,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, SHARED_GROUPS, (257,)),
    (PREFILL_ATTENTION, AttentionProblem, (134, 2, 20, 64, 0.2, 30, 4, None, True), (7,)),
    (DECODE_ATTENTION, AttentionProblem, (67, 1, 20, 64, 0.2, 30, 8, None, True), (2,)),
    (RING_UPDATE, RingProblem, (1100, 5), (1, 20)),
    (RING_UPDATE, RingProblem, (48, 3, True), (11,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (70, 11, 4, 3), (1, 24)),
    (POOL, PoolProblem, (70, 5, 4), (1, 24)),
    (POOL, PoolProblem, (24, 9, 4, True, True), (24,)),
    (POOL, PoolProblem, (24, 16, 16, True), (50,)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (1, 2, 12, 40, 3), (1, 5, 111)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (2, 2, 20, 12, 3, True, -5.0), (1, 111)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (1, 1, 12, 12, 0, True), (30,)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (2, 4, 128, 128, 0), (5,)),
    (HC_PRE, HCPreProblem, (3, 90, 1e-6, 1e-6, 20), (3,)),
    (HC_PRE, HCPreProblem, (4, 24, 1e-6, 1e-6), (2, 17)),
    (HC_GATE, HCGateProblem, (3, 50, 140), (5,)),
    (HC_GATE, HCGateProblem, (4, 28, 328), (1, 3)),
    (HC_POST, HCPostProblem, (3, 600, 2, 0.25), (3,)),
    (HC_POST, HCPostProblem, (3, 50, 2, 1, True), (3,)),
    (HC_POST, HCPostProblem, (1, 50), (3,)),
    (NGRAM_IDS, NGramProblem, (4, 6, 7), (25,)),
    (NORM_ROPE, NormRopeProblem, (3, 20, Norm(20, 1e-6), None, True), (2,)),
    (NORM_ROPE, NormRopeProblem, (3, 20, Norm(20, 1e-6), None, True, True), (2,)),
    (NORM_ROPE, NormRopeProblem, (1, 24, Norm(12, 1e-6, centered=True), None), (2,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (120, 7, 4, 1, 12), (3,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (120, 7, 4, 1, 12, (12,)), (3,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (120, 7, 4, 1, 12, (3, 9)), (19,)),
    (LINEAR, LinearProblem, (192, 64, False, None, None, 3), (3,)),
    (LINEAR, LinearProblem, (256, 160, False, None, FP8(), 2), (3,)),
    (LINEAR, LinearProblem, (17, 2600, False, None, None), (1, 2, 7)),
    (HOST_TABLE, HostTableProblem, (20,), (3,)),
    (HOST_TABLE, HostTableProblem, (20, True), (3,)),
    (ACTIVATION, ActivationProblem, (50, Activation(limit=1.5)), (3,)),
    (ACTIVATION, ActivationProblem, (50, GELU_TANH), (3,)),
    (ACTIVATION, ActivationProblem, (50, CLAMPED), (3,)),
    (EXPERTS, ExpertsProblem, (3, 2, 32, 32, None, Activation(limit=0.5)), (3,)),
    (NGRAM_DRAFT, NGramDraftProblem, (31, 0, 100, 64), (1, 13)),
    (NGRAM_DRAFT, NGramDraftProblem, (4, 3, 3, 64), (8,)),
    (ROUTING, RoutingProblem, (20, 3, True, "sigmoid", 2.5), (9,)),
    (ROUTING, RoutingProblem, (30, 4, True, "sigmoid", 2.5, False, 5, 2), (19,)),
    (ROUTING, RoutingProblem, (20, 3, False, "sqrtsoftplus"), (5,)),
    (ROUTING, RoutingProblem, (20, 3, True, "sqrtsoftplus", 1.5, True), (5,)),
    (ROUTING, RoutingProblem, (6, 3, False), (1, 9)),
    (ROUTING, RoutingProblem, (32, 8, True), (6,)),
    (EXPERTS, ExpertsProblem, (6, 3, 96, 48, None), (1, 3, 13, 70, 300)),
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, FP8()), (3,)),
    (EXPERTS, ExpertsProblem, (3, 2, 96, 64, NVFP4()), (3, 70)),
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, NVFP4()), (170,)),
    (EXPERTS, ExpertsProblem, (40, 2, 128, 256, NVFP4()), (5,)),
    (EXPERTS, ExpertsProblem, (3, 1, 256, 128, MXFP4()), (9, 40)),
    (EXPERTS, ExpertsProblem, (2, 1, 384, 128, RowFP8(), *BIASED, 0, FP8(), PER_TOKEN), (130,)),
    (EXPERTS, ExpertsProblem, (3, 2, 96, 32, MXFP4()), (3,)),
    (EXPERTS, ExpertsProblem, (3, 2, 32, 48, None, GELU_TANH, True), (2,)),
    (EXPERTS, ExpertsProblem, (3, 2, 128, 128, MXFP4(), *BIASED, 64), (3,)),
    (EXL3_EXPERTS, EXL3ExpertsProblem, (*mixed(3, 2, 128, 256, "mcg", [6] * 3, 4, 64, 2), *BIASED), (3,)),
    (CHUNK_PLACES, Problem, (), (1, 777)),
    (GROUP_PLACES, GroupsProblem, (4,), (777,)),
    (FEED_NORM, fed, (3, 50, 2, 0.25), (3,)),
    (NGRAM_GATE, NGramGateProblem, (3, 50, 1e-6), (3,)),
    (EMBED, EmbedProblem, (1100,), (3,)),
    (EMBED, EmbedProblem, (20, range(200, 300), 3, False, True), (19,)),
    (EMBED, EmbedProblem, (6, None, 1, False, False, True), (3,)),
    (JOIN_NORMS, EndNormProblem, (Norm(50, 1e-6, offset=1),), (3,)),
    (MEAN_NORM, EndNormProblem, (Norm(50, 1e-6), 3), (3,)),
    (OFFER_LOGITS, BestLogitsProblem, (3, 50, 5), (2,)),
    (SPREAD_LOGITS, BestLogitsProblem, (3, 2100, 70), (2,)),
    (PLACE_LOGITS, LogitsProblem, (3, 2100, 0.5), (2,)),
    (PLACE_LOGITS, LogitsProblem, (1, 50, 2.0, 30.0), (2,)),
    (LOGITS, staged, (50, 48, True, None, None), (3,)),
    (LOGITS, staged, (50, 48, False, None, None), (9,)),
    (NORM_LINEAR, staged, (21, 576, True, None, (1.0, 0.75), torch.float32), (1,)),
    (GATED_LINEAR, gated, (21, CLAMPED, 96, True, RowFP8(), None), (7,)),
    (GATED_LINEAR, gated, (12, SILU, 416, False, NVFP4(), NORMED), (1, 2)),
    (ROTARY_LINEAR, rotary, ((2, 1, 32, 16, 1e-6, None, 1.0), 40, False, None, NORMED), (2,)),
    (ROTARY_LINEAR, rotary, ((2, 1, 16, 16, None, 12), 96, True, None, NORMED), (1, 7)),
    (ROUTED_EXPERTS, routed, ((True, "sigmoid", 2.5), 70, 3, 32, 16, None, *BIASED), (1,)),
]
REAL = [
    (GATHER, StepProblem, (64, 151936), (1, 49)),
    (COMMIT, StepProblem, (64, 151936), (1, 49)),
    (SAMPLING, StepProblem, (64, 151936), (1, 49)),
    (SAMPLING, StepProblem, (64, 49155), (15,)),
    (SAMPLING, StepProblem, (64, 49155, 15), (49,)),
    (VERIFY, StepProblem, (64, 49155, 31), (49,)),
    *(
        (each, Problem, (), (49,))
        for each in (SPLIT_DRAFTS, PLAN_ROUNDS, TAKE_ROWS, NEXT_TOKENS, EXTEND_CHAIN)
    ),
    (ADD_NORM, AddNormProblem, (4096, 1e-6), (1, 3001)),
    (ADD_NORM, AddNormProblem, (5120, 1e-6, 0.0, PER_GROUP), (3001,)),
    (ACTIVATION, ActivationProblem, (17408, SILU, PER_TOKEN), (3001,)),
    (LINEAR, LinearProblem, (5120, 17408, False, None, FP8(), *in_fp8(PER_GROUP)), (193, 3001)),
    (LINEAR, LinearProblem, (4608, 3584, True, None, RowFP8(), *in_fp8(PER_TOKEN)), (3001,)),
    (LINEAR, LinearProblem, (4096, 4096, False, None, INT4), (3001,)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, FP8(), *with_down(None), PER_GROUP), (1501,)),
    (LINEAR, LinearProblem, (49155, 1024, False, torch.float32, None), (1, 49)),
    (LINEAR, LinearProblem, (5120, 2048, False, None, FP8()), (1, 13, 25, 97, 193)),
    (LINEAR, LinearProblem, (2048, 4096, False, None, NVFP4()), (7, 49)),
    (LINEAR, LinearProblem, (5120, 17408, False, None, INT4), (1, 7, 49, 777)),
    (LINEAR, LinearProblem, (4096, 2048, False, None, ACT_ORDER.of_shard(4096, 2048)), (3,)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 512, INT4, *with_down(COMPACT_INT4)), (3, 200, 1501)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 512, Int8(Groups(size=32)), *with_down(MXFP8())), (3, 1501)),
    (LINEAR, LinearProblem, (14336, 4096, False, None, EXL3("mcg", 6)), (1, 49, 777)),
    (LINEAR, LinearProblem, (49155, 1024, False, torch.float32, EXL3("mul1", 16)), (49,)),
    (CACHE_WRITE, CacheWriteProblem, ((2, 8), 128, 64, FP8Entries()), (3001,)),
    (CACHE_WRITE, CacheWriteProblem, ((2, 8), 128, 64, NVFP4Entries()), (3001,)),
    (
        PREFILL_ATTENTION,
        AttentionProblem,
        (32, 8, 128, 64, 0.088, None, 64, FP8Entries(), False, 0, 99),
        (4501,),
    ),
    (
        PREFILL_ATTENTION,
        AttentionProblem,
        (8, 2, 256, 16, 0.06, 500, 64, NVFP4Entries(), False, 0, 99),
        (777,),
    ),
    (DECODE_ATTENTION, AttentionProblem, (8, 2, 256, 16, 0.06, 500, 64, FP8Entries()), (7,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 8, 128, 64, 0.088, None, 64, NVFP4Entries()), (49,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 2, 128, 64, 0.088, None, 64, FP8Entries(), True), (1,)),
    (WRITE_AND_DECODE, AttentionProblem, (32, 4, 128, 64, 0.088, None, 64, FP8Entries()), (1, 25)),
    (WRITE_AND_DECODE, AttentionProblem, (16, 2, 256, 16, 0.06, None, 64, NVFP4Entries()), (7,)),
    (PREFILL_ATTENTION, AttentionProblem, (40, 8, 128, 16, 0.088, None, 64, NVFP4Entries()), (777,)),
    (
        EXL3_EXPERTS,
        EXL3ExpertsProblem,
        mixed(256, 8, 6144, 512, "mcg", [6] * 192 + [8] * 64, 32, 1024, 1),
        (1, 25, 1030),
    ),
    (ACTIVATION, ActivationProblem, (12288,), (1, 3001)),
    (QKV_ROPE, QKVRopeProblem, (32, 8, 128, 64, 1e-6), (1, 3001)),
    (QKV_ROPE, QKVRopeProblem, (24, 4, 256, 64, 1e-6, 64, 1.0, True), (777,)),
    (QKV_ROPE, QKVRopeProblem, (32, 4, 512, 64, 1e-6, None, 0.0, False, True, True), (777,)),
    (SANDWICH_NORM, SandwichNormProblem, (2816, 1e-6, 0.0, 3, True), (1, 3001)),
    (ROUTING, RoutingProblem, (128, 8, True, "softmax", 1.0, False, 1, 1, 2816**-0.5, True), (3001,)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 4, 512, 64, 1.0, None, 64), (777,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 4, 512, 64, 1.0, None, 64), (7,)),
    (PREFILL_ATTENTION, AttentionProblem, (64, 8, 64, 64, 0.125, 128, 64, None, True), (777,)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 8, 64, 64, 0.125, None, 64), (3001,)),
    (DECODE_ATTENTION, AttentionProblem, (64, 8, 64, 64, 0.125, None, 64, None, True), (7,)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 8, 128, 64, 0.088, None, 64), (2, 97, 4501)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 4, 128, 16, 0.088, 1000, 64), (3001,)),
    (PREFILL_ATTENTION, AttentionProblem, (8, 2, 256, 256, 0.06, None, 64), (777,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 8, 128, 64, 0.088, None, 64), (1, 7, 49)),
    (DECODE_ATTENTION, AttentionProblem, (32, 4, 128, 16, 0.088, 1000, 64), (1, 49)),
    (DECODE_ATTENTION, AttentionProblem, (8, 2, 256, 256, 0.06, None, 64), (3,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 4, 128, 64, 0.088, None, 64, None, False, 15), (49,)),
    (DECODE_ATTENTION, AttentionProblem, (24, 4, 256, 16, 0.06, 500, 64, FP8Entries(), True, 3), (13,)),
    (NORM_ROPE, NormRopeProblem, (1, 576, Norm(512, 1e-6), Rope(512, 64, True)), (3001,)),
    *(
        (MLA_CACHE_WRITE, MLAWriteProblem, (MLAEntry(512, 64, format), 64), (3001,))
        for format in ("fp8", "nvfp4")
    ),
    *(
        (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, format), 64, 16, 2048, 0.0625), (rows,))
        for format, rows in ((None, 777), ("fp8", 1), ("nvfp4", 25))
    ),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(512, 64), 64, 128, 0.135, True), (1, 97)),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(512, 64, "fp8"), 64, 20, 0.0625, False), (777,)),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(512, 64, "nvfp4"), 64, 16, 0.135, True, True), (25,)),
    (INDEX_SCORES, ScoringProblem, (32, 128, 64, FP8Entries()), (3, 97)),
    (INDEX_TOPK, TopKProblem, (2048, 64), (97,)),
    (GROUP_SLOTS, GroupSlotsProblem, (512, 4, True), (97,)),
    (PACK_CANDIDATES, DistributedTopKProblem, (2048, 64, 1, 4), (97,)),
    (GLOBAL_TOPK, DistributedTopKProblem, (2048, 64, 1, 4), (97,)),
    (LOCAL_PLACES, PlacesProblem, (1, 4), (777,)),
    (ORDER_PAGES, PagesProblem, (4, 64, (46,), torch.int64), (7,)),
    (PACK_PARTIALS, MergeProblem, (4, 16, 512), (97,)),
    (DCP_MERGE, MergeProblem, (4, 16, 512), (97,)),
    (LATENTS, latents, (MLAEntry(512, 64, "nvfp4"), 512, 2048, 128, FP8Entries()), (777,)),
    (ABSORB, AbsorbProblem, (16, 192, 512, 256, 64, Rope(192, 64, True), True), (4, 777)),
    (HEAD_VALUES, HeadsProblem, (16, 192, 512, 256), (4,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, "nvfp4"), 64, 64, 2048, 0.0625, 0, 0, True), (4, 193)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, "nvfp4"), 64, 16, 2048, 0.0625), (385,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 0, "fp8"), 64, 16, 2051, 0.0625), (193,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(448, 64), 32, 64, 512, 0.044, 128, 131), (25, 97)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, "fp8"), 64, 64, 2048, 0.0625), (97,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64), 64, 128, 2048, 0.0625), (193,)),
    (MLA_CACHE_WRITE, MLAWriteProblem, (MLAEntry(512, 0, "nvfp4"), 64), (3001,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 0, "fp8"), 64, 64, 2051, 0.0625), (3,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, (24, 2, 256, 64, 4, 512, None), (97, 777)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, (16, 2, 512, 64, 4, 512, FP8Entries()), (7,)),
    (DECODE_ATTENTION, AttentionProblem, (71, 1, 100, 64, 0.1, None, 64), (7,)),
    (RING_UPDATE, RingProblem, (10240, 7), (777,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (10240, 7, 4, 1, 96), (1, 777)),
    (POOL, PoolProblem, (512, 131, 128, True), (777,)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (16, 48, 128, 128, 3), (135,)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (16, 48, 128, 128, 0), (1,)),
    (GATED_DELTA_RULE, GatedDeltaProblem, (64, 64, 128, 128, 3, True, -5.0), (135,)),
    (CAUSAL_CONV1D, ConvolutionProblem, (24576, 7, 4, 1, 8256, (64, 8192)), (1, 777)),
    (NORM_ROPE, NormRopeProblem, (48, 128, Norm(128, 1e-6), None, True, True), (777,)),
    (HC_PRE, HCPreProblem, (4, 4096, 1e-6, 1e-6, 20), (1, 777)),
    (HC_GATE, HCGateProblem, (4, 2560, 320), (1, 777)),
    (HC_POST, HCPostProblem, (4, 4096, 2, 1, True), (777,)),
    (NGRAM_IDS, NGramProblem, (3, 16, 248044), (777,)),
    (EXPERTS, ExpertsProblem, (16, 6, 4096, 2048, MXFP4()), (3,)),
    (HOST_TABLE, HostTableProblem, (160, True), (777,)),
    (NGRAM_DRAFT, NGramDraftProblem, (12, 3, 4096, 64), (49,)),
    (ROUTING, RoutingProblem, (256, 8, True, "sigmoid", 2.5), (3001,)),
    (ROUTING, RoutingProblem, (256, 8, True, "sigmoid", 2.5, False, 8, 4), (3001,)),
    (ROUTING, RoutingProblem, (128, 8, True), (1, 3001)),
    (EXPERTS, ExpertsProblem, (128, 8, 2048, 768, None), (1, 3, 13, 49, 385, 3001)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, FP8()), (3, 7, 1501)),
    (EXPERTS, ExpertsProblem, (128, 8, 2048, 768, NVFP4()), (49, 97)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, NVFP4()), (3, 7, 200, 1501)),
    (EXPERTS, ExpertsProblem, (32, 4, 2944, 2944, MXFP4(), *BIASED, 64), (3, 200, 1501)),
    (EXL3_EXPERTS, EXL3ExpertsProblem, (*mixed(8, 4, 2880, 768, "mcg", [6] * 8, 32, 1024), *BIASED), (25,)),
    (CHUNK_PLACES, Problem, (), (3001,)),
    (GROUP_PLACES, GroupsProblem, (128,), (3001,)),
    (FEED_NORM, fed, (4, 2560, 2, 0.25), (777,)),
    (NGRAM_GATE, NGramGateProblem, (4, 2560, 1e-6), (777,)),
    (EMBED, EmbedProblem, (5120,), (777,)),
    (EMBED, EmbedProblem, (6144, range(38720, 77440), 1, True, True), (777,)),
    (JOIN_NORMS, EndNormProblem, (Norm(6144, 1e-5),), (777,)),
    (MEAN_NORM, EndNormProblem, (Norm(4096, 1e-5), 4), (777,)),
    (OFFER_LOGITS, BestLogitsProblem, (4, 38720, 128), (25,)),
    (SPREAD_LOGITS, BestLogitsProblem, (4, 38720, 128), (25,)),
    (PLACE_LOGITS, LogitsProblem, (4, 38720, 1.0, 30.0), (25,)),
    (LOGITS, staged, (49155, 1024, False, None, None, torch.float32), (1, 49)),
    (NORM_LINEAR, staged, (128, 2048, False, None, NORMED, torch.float32), (1, 2, 7)),
    (GATED_LINEAR, gated, (17408, SILU, 5120, False, FP8(), None), (1, 7)),
    (GATED_LINEAR, gated, (3072, SILU, 1024, False, None, NORMED), (1,)),
    (ROTARY_LINEAR, rotary, ((32, 4, 128, 64, 1e-6), 2048, False, NVFP4(), NORMED), (1,)),
    (ROTARY_LINEAR, rotary, ((32, 8, 64, 64, None), 2048, False, None, NORMED), (2, 7)),
    (ROTARY_LINEAR, rotary, ((32, 8, 64, 64, None), 2048, True, INT4, NORMED), (3,)),
    (ROTARY_LINEAR, rotary, ((16, 8, 128, 64, 1e-6), 2048, False, FP8(), NORMED), (2,)),
    (ROUTED_EXPERTS, routed, ((True,), 128, 8, 2048, 768, NVFP4()), (1,)),
]
# These are slow to build for the emulator, so the mma routes have one case for each of their forms.
SMALL_FOR_MMA = [
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, NVFP4(), *with_down(FP8())), (3, 170)),
    (EXL3_EXPERTS, EXL3ExpertsProblem, mixed(5, 2, 256, 256, "mcg", [6] * 5, 8, 96), (150,)),
    (PREFILL_ATTENTION, AttentionProblem, (3, 1, 128, 16, 0.1, None, 4), (1, 151)),
    (PREFILL_ATTENTION, AttentionProblem, (4, 2, 128, 64, 0.1, None, 4, NVFP4Entries()), (7,)),
    (BLOCK_SPARSE_ATTENTION, BlockSparseProblem, SHARED_GROUPS, (257,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, "nvfp4"), 16, 16, 171, 0.06, 0, 0, True), (2,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 64, "fp8"), 16, 16, 50, 0.06), (3,)),
    (SPARSE_MLA, MLAProblem, (MLAEntry(512, 0, "fp8"), 16, 64, 70, 0.06), (3,)),
    (DENSE_MLA, DenseMLAProblem, (MLAEntry(512, 64), 16, 10, 0.06, False, True), (5,)),
]
# Packed weights have decoders of their own for float16.
REAL_IN_FLOAT16 = [
    (LINEAR, LinearProblem, (5120, 2048, False, None, FP8()), (1, 97)),
    (LINEAR, LinearProblem, (2048, 4096, False, None, MXFP4()), (7, 49, 777)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, NVFP4(), *with_down(MXFP4())), (3, 200, 1501)),
]


def problem_of(kind, sizes, device, dtype):
    """None stands for the run's own type, as a result's type or as a plain format."""
    if kind is LinearProblem:
        sizes = (*sizes[:3], sizes[3] or dtype, *sizes[4:])
    if kind in (LinearProblem, ExpertsProblem):
        sizes = (*sizes[:4], sizes[4] or Plain(dtype), *sizes[5:])
    if kind is EXL3ExpertsProblem:
        sizes = (*sizes[:7], Arena(), *sizes[7:])
    if kind is AttentionProblem and len(sizes) == 11:  # The last is the blocks of an expansion.
        sizes = (*sizes[:10], Expansion(Arena(), sizes[10]))
    return kind(device, dtype, *sizes)


def trials(cases, dtype=torch.float16, devices=_DEVICES):
    """Each route that an H100 admits for each case, or else the posed card, with its row counts."""
    for operator, kind, sizes, row_counts in cases:
        problems = [problem_of(kind, sizes, device, dtype) for device in devices]
        for route in operator.routes:
            if route.prepack and not isinstance(problems[0].format, Prepacked):
                continue
            served = [
                rows
                for rows in row_counts
                if route.min_rows <= rows <= (route.row_limit(problems[0]) or rows)
            ]
            if served and not all(map(route.contract, problems)):
                yield operator, route, kind, sizes, served


def mma_trials(cases):
    """The trials of the routes on mma, which an H100 mostly leaves to cards with no wgmma."""
    small_card = INTERPRETED_H100.posing_as(CARDS["sm_120"])
    on_mma = ("mma", "latent-quantized")
    return [trial for trial in trials(cases, torch.bfloat16, [small_card]) if trial[1].name.endswith(on_mma)]


def real_trials():
    return trials(REAL, REAL_DTYPE)


def trial_name(trial):
    sizes = (getattr(size, "name", size) for size in trial[3] if not isinstance(size, tuple))
    sizes = (size.function if isinstance(size, Activation) else size for size in sizes)
    sizes = (size.scales if isinstance(size, ActivationScheme) else size for size in sizes)
    return f"{trial[1].name}-{'-'.join(map(str, sizes))}"
