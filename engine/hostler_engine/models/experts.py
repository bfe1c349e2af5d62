# SPDX-License-Identifier: Apache-2.0
"""A mixture of experts: the router, and each token's experts."""

from typing import Any

from torch import Tensor

from hostler_api.models.decoder import Mixture
from hostler_engine.models.context import Context
from hostler_engine.models.layers import FeedForward, Linear
from hostler_engine.models.workshop import Workshop
from hostler_engine.weights.parameters import Parameter
from hostler_engine.weights.shares import unsupported
from hostler_kernels.branches import side_by_side
from hostler_kernels.experts import EXPERTS, ExpertsProblem
from hostler_kernels.formats import MixedEXL3
from hostler_kernels.kernel import Kernel
from hostler_kernels.mixed_experts import MIXED_EXPERTS, MixedExpertsProblem
from hostler_kernels.routing import ROUTING, RoutingProblem
from hostler_kernels.streams import FEED_STREAMS, FeedProblem


class Experts:
    def __init__(self, shop: Workshop, layer: int, mixture: Mixture) -> None:
        scorers = [name for name in (f"{layer}.router", f"{layer}.shared_share") if name in shop.parameters]
        self._router, self._count = Linear(shop, *scorers, precise=True), mixture.experts
        gate, up, down = (f"{layer}.{part}" for part in ("gate", "up", "down"))
        groups = [(gate, up)] if shop.parameters.format_of(down).joins else [(gate,), (up,)]
        self._weights = [shop.parameters.claim(*names) for names in (*groups, (down,))]
        routing = RoutingProblem(
            shop.device,
            shop.dtype,
            mixture.experts,
            mixture.top_k,
            mixture.renormalize,
            mixture.scoring,
            mixture.scale,
            layer in mixture.hashed_layers,
        )
        self._route = shop.library.bind(ROUTING, routing, shop.max_tokens)
        self._run = _bind(shop, mixture, self._weights)
        self._bias, self._table = (
            shop.parameters.claim(name) if name in shop.parameters else None
            for name in (f"{layer}.expert_bias", f"{layer}.experts_by_token")
        )
        self._shared = (
            FeedForward(shop, f"{layer}.shared_", mixture.limit, summed=False)
            if mixture.shared_width
            else None
        )
        if self._shared:
            adding = FeedProblem(
                shop.device, shop.dtype, 1, self._weights[-1].shape[1], scale=1 if scorers[1:] else None
            )
            self._add = shop.library.bind(FEED_STREAMS, adding, shop.max_tokens)
        self._sum_shares, self._device = shop.parallel.sum, shop.device

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        if not (shared := self._shared):
            return self._sum_shares(self._routed(rows, context)[0])
        own, update = side_by_side(
            self._device, lambda: self._routed(rows, context), lambda: shared(rows, context)
        )
        routed, logits = own
        return self._sum_shares(self._add(routed[:, None], update, logits, None)[:, 0])

    def _routed(self, rows: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """Their sum, and the logits of the shared expert's share."""
        guide = (
            self._table.value[context.batch.tokens].int() if self._table else self._bias and self._bias.value
        )
        scores = self._router(rows)
        chosen, shares = self._route(scores[:, : self._count], guide)
        routed = self._run(rows, chosen, shares, *(each.packed for each in self._weights))
        return routed, scores[:, self._count :] if scores.shape[1] > self._count else None


def _bind(shop: Workshop, mixture: Mixture, weights: list[Parameter]) -> Kernel[Any]:
    down = weights[-1]
    sizes = shop.device, shop.dtype, down.shape[0], mixture.top_k, down.shape[1], down.shape[2]
    mixed = tuple(each.format for each in weights if isinstance(each.format, MixedEXL3))
    if len(mixed) == len(weights):
        problem = MixedExpertsProblem(
            *sizes, mixed, shop.decode_window, shop.arena_rows, shop.arena, mixture.limit
        )
        return shop.library.bind(MIXED_EXPERTS, problem, shop.max_tokens)
    if any(each.format != down.format for each in weights):
        raise unsupported(down.parts[0], "differs in format from its expert's other matrices")
    kernel = shop.library.bind(
        EXPERTS, ExpertsProblem(*sizes, down.format, shop.topology, mixture.limit), shop.max_tokens
    )
    for each in weights:
        each.layout = kernel.problem.format
    return kernel
