# SPDX-License-Identifier: Apache-2.0
"""The table of operators, and the kernels that one engine binds from it."""

import functools
from collections.abc import Collection
from typing import Any, cast

from hostler_kernels.ops.activation.op import ACTIVATION
from hostler_kernels.ops.add_norm.op import ADD_NORM
from hostler_kernels.ops.attention.block_sparse.op import BLOCK_SPARSE_ATTENTION
from hostler_kernels.ops.attention.dcp.op import (
    DCP_MERGE,
    GLOBAL_TOPK,
    LOCAL_PLACES,
    ORDER_PAGES,
    PACK_CANDIDATES,
    PACK_PARTIALS,
)
from hostler_kernels.ops.attention.gqa.op import DECODE_ATTENTION, PREFILL_ATTENTION, WRITE_AND_DECODE
from hostler_kernels.ops.attention.group_slots.op import GROUP_SLOTS
from hostler_kernels.ops.attention.indexer.op import INDEX_SCORES, INDEX_TOPK
from hostler_kernels.ops.attention.mla.op import DENSE_MLA, MLA_CACHE_WRITE, SPARSE_MLA
from hostler_kernels.ops.cache_write.op import CACHE_WRITE
from hostler_kernels.ops.drafts.op import EXTEND_CHAIN, NEXT_TOKENS, PLAN_ROUNDS, SPLIT_DRAFTS, TAKE_ROWS
from hostler_kernels.ops.gated_delta.op import GATED_DELTA_RULE
from hostler_kernels.ops.host_table.op import HOST_TABLE
from hostler_kernels.ops.hyper_connections.op import HC_GATE, HC_POST, HC_PRE
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.mla_stages.op import ABSORB, HEAD_VALUES, LATENTS
from hostler_kernels.ops.model_ends.op import JOIN_NORMS, MEAN_NORM, OFFER_LOGITS, PLACE_LOGITS, SPREAD_LOGITS
from hostler_kernels.ops.moe.exl3.op import EXL3_EXPERTS
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.routing.op import ROUTING
from hostler_kernels.ops.ngram_draft.op import NGRAM_DRAFT
from hostler_kernels.ops.ngram_embedding.op import NGRAM_IDS
from hostler_kernels.ops.norm_rope.op import NORM_ROPE, QKV_ROPE
from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.sandwich_norm.op import SANDWICH_NORM
from hostler_kernels.ops.stages.op import (
    EMBED,
    GATED_LINEAR,
    LOGITS,
    NORM_LINEAR,
    ROTARY_LINEAR,
    ROUTED_EXPERTS,
)
from hostler_kernels.ops.state_ring.op import CAUSAL_CONV1D, POOL, RING_UPDATE
from hostler_kernels.ops.step.op import COMMIT, GATHER, VERIFY
from hostler_kernels.ops.stream_stages.op import FEED_NORM, NGRAM_GATE
from hostler_kernels.ops.token_places.op import CHUNK_PLACES, GROUP_PLACES
from hostler_kernels.runtime.compilation import compile_in_parallel
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.routes import Arguments, Operator, P, Result, Route
from hostler_kernels.runtime.screen import example

OPERATORS: tuple[Operator[Any, ..., Any], ...] = (
    GATHER,
    CHUNK_PLACES,
    GROUP_PLACES,
    LOCAL_PLACES,
    ORDER_PAGES,
    ADD_NORM,
    SANDWICH_NORM,
    LINEAR,
    QKV_ROPE,
    CACHE_WRITE,
    PREFILL_ATTENTION,
    DECODE_ATTENTION,
    WRITE_AND_DECODE,
    NORM_ROPE,
    MLA_CACHE_WRITE,
    DENSE_MLA,
    INDEX_SCORES,
    INDEX_TOPK,
    GROUP_SLOTS,
    PACK_CANDIDATES,
    GLOBAL_TOPK,
    SPARSE_MLA,
    PACK_PARTIALS,
    DCP_MERGE,
    BLOCK_SPARSE_ATTENTION,
    RING_UPDATE,
    CAUSAL_CONV1D,
    POOL,
    GATED_DELTA_RULE,
    HC_PRE,
    HC_GATE,
    HC_POST,
    NGRAM_IDS,
    HOST_TABLE,
    ACTIVATION,
    ROUTING,
    EXPERTS,
    EXL3_EXPERTS,
    EMBED,
    LOGITS,
    NORM_LINEAR,
    GATED_LINEAR,
    ROTARY_LINEAR,
    ROUTED_EXPERTS,
    JOIN_NORMS,
    MEAN_NORM,
    PLACE_LOGITS,
    OFFER_LOGITS,
    SPREAD_LOGITS,
    LATENTS,
    ABSORB,
    HEAD_VALUES,
    FEED_NORM,
    NGRAM_GATE,
    SAMPLING,
    COMMIT,
    SPLIT_DRAFTS,
    PLAN_ROUNDS,
    TAKE_ROWS,
    VERIFY,
    NEXT_TOKENS,
    EXTEND_CHAIN,
    NGRAM_DRAFT,
)
ROUTE_NAMES = tuple(route.name for operator in OPERATORS for route in operator.routes)
LOSSY_ROUTE_NAMES = tuple(route.name for operator in OPERATORS for route in operator.routes if route.lossy)
FP8_ROUTE_NAMES = tuple(
    route.name for operator in OPERATORS for route in operator.routes if route.rounds_to_fp8
)


class Library:
    """Bind every kernel first, and then call `compile_and_screen` once, so that they compile together."""

    def __init__(self, disabled: Collection[str] = (), enabled: Collection[str] = ()) -> None:
        self._enabled = enabled
        self._disabled = disabled
        self._kernels: dict[tuple[str, object, int], Kernel[Any, ..., Any]] = {}

    @property
    def kernels(self) -> list[Kernel[Any, ..., Any]]:
        return list(self._kernels.values())

    def bind(
        self, operator: Operator[P, Arguments, Result], problem: P, max_rows: int
    ) -> Kernel[P, Arguments, Result]:
        """Returns the kernel for this problem. Layers with equal problems share one."""
        key = (operator.name, problem, max_rows)
        if key not in self._kernels:
            self._kernels[key] = Kernel(operator, problem, max_rows, self._disabled, self._enabled)
        return cast(Kernel[P, Arguments, Result], self._kernels[key])

    def compile_and_screen(self, threads: int) -> None:
        calls = [
            functools.partial(_call_on_example, kernel, route, rows)
            for kernel in self.kernels
            for route, rows in kernel.trials()
            if not kernel.problem.device.interpreted
        ]
        if calls:
            compile_in_parallel(calls, self.kernels[0].problem.device, threads)
        for kernel in self.kernels:
            kernel.compile_and_screen()

    def captures(self, rows: int) -> bool:
        """Whether no kernel waits for the device at up to this many rows, so that a step can be a graph."""
        return all(kernel.captures(rows) for kernel in self.kernels)


def _call_on_example(kernel: Kernel[P, ..., Any], route: Route[P], rows: int) -> None:
    route.load()(kernel.problem, *example(kernel.operator, kernel.problem, rows))
