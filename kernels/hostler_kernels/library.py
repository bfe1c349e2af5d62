# SPDX-License-Identifier: Apache-2.0
"""The route table, and the kernels that one engine binds from it."""

import functools
from collections.abc import Collection
from typing import Any

from hostler_kernels.activation import ACTIVATION
from hostler_kernels.attention import DECODE_ATTENTION, PREFILL_ATTENTION
from hostler_kernels.cache_write import CACHE_WRITE
from hostler_kernels.compilation import compile_in_parallel
from hostler_kernels.delta_rule import DELTA_RULE
from hostler_kernels.experts import EXPERTS
from hostler_kernels.grouped_attention import CHOSEN_GROUPS_ATTENTION
from hostler_kernels.host_table import HOST_TABLE
from hostler_kernels.indexer import INDEX_CHOICE, INDEX_SCORES
from hostler_kernels.interleaved import MERGE_RANKS, OFFER, WINNERS
from hostler_kernels.kernel import Kernel
from hostler_kernels.latent import LATENT_ATTENTION, RECORD_WRITE
from hostler_kernels.linear import LINEAR
from hostler_kernels.lookup import LOOKUP
from hostler_kernels.mixed_experts import MIXED_EXPERTS
from hostler_kernels.ngram_ids import NGRAM_IDS
from hostler_kernels.norm import ADD_NORM
from hostler_kernels.norm_rotate import NORM_ROTATE
from hostler_kernels.recent import CONVOLUTION, POOL, REMEMBER
from hostler_kernels.rotary import ROTARY
from hostler_kernels.routes import Operator, P, Route
from hostler_kernels.routing import ROUTING
from hostler_kernels.sampling import SAMPLING
from hostler_kernels.screen import example
from hostler_kernels.step import COMMIT, GATHER
from hostler_kernels.streams import FEED_STREAMS, GATE_STREAMS, READ_STREAMS

OPERATORS: tuple[Operator[Any], ...] = (
    GATHER,
    ADD_NORM,
    LINEAR,
    ROTARY,
    CACHE_WRITE,
    PREFILL_ATTENTION,
    DECODE_ATTENTION,
    NORM_ROTATE,
    RECORD_WRITE,
    INDEX_SCORES,
    INDEX_CHOICE,
    OFFER,
    WINNERS,
    LATENT_ATTENTION,
    MERGE_RANKS,
    CHOSEN_GROUPS_ATTENTION,
    REMEMBER,
    CONVOLUTION,
    POOL,
    DELTA_RULE,
    READ_STREAMS,
    GATE_STREAMS,
    FEED_STREAMS,
    NGRAM_IDS,
    HOST_TABLE,
    ACTIVATION,
    ROUTING,
    EXPERTS,
    MIXED_EXPERTS,
    SAMPLING,
    COMMIT,
    LOOKUP,
)
ROUTE_NAMES = tuple(route.name for operator in OPERATORS for route in operator.routes)
LOSSY_ROUTE_NAMES = tuple(route.name for operator in OPERATORS for route in operator.routes if route.lossy)


class Library:
    """Bind every kernel first, then `settle` once, so that they all compile together."""

    def __init__(self, disabled: Collection[str] = (), enabled: Collection[str] = ()) -> None:
        self._enabled = enabled
        self._disabled = disabled
        self._kernels: dict[tuple[str, object, int], Kernel[Any]] = {}

    @property
    def kernels(self) -> list[Kernel[Any]]:
        return list(self._kernels.values())

    def bind(self, operator: Operator[P], problem: P, max_rows: int) -> Kernel[P]:
        key = (operator.name, problem, max_rows)
        if key not in self._kernels:
            self._kernels[key] = Kernel(operator, problem, max_rows, self._disabled, self._enabled)
        return self._kernels[key]

    def settle(self, threads: int) -> None:
        calls = [
            functools.partial(_rehearse, kernel, route, rows)
            for kernel in self.kernels
            for route, rows in kernel.trials()
            if not kernel.problem.device.interpreted
        ]
        if calls:
            compile_in_parallel(calls, self.kernels[0].problem.device, threads)
        for kernel in self.kernels:
            kernel.settle()

    def captures(self, rows: int) -> bool:
        """No kernel waits for the device at up to this many rows, so a step can be a graph."""
        return all(kernel.captures(rows) for kernel in self.kernels)


def _rehearse(kernel: Kernel[P], route: Route[P], rows: int) -> None:
    route.load()(kernel.problem, *example(kernel.operator, kernel.problem, rows))
