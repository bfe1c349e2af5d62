# SPDX-License-Identifier: Apache-2.0
"""A mixture of experts: the router, and each token's experts."""

from typing import Any

from torch import Tensor

from hostler_api.models.decoder import Mixture
from hostler_engine.models.layers import FeedForward, Linear
from hostler_engine.models.workshop import Workshop
from hostler_engine.weights.parameters import Parameter
from hostler_engine.weights.shares import unsupported
from hostler_kernels.experts import EXPERTS, ExpertsProblem
from hostler_kernels.formats import MixedEXL3
from hostler_kernels.kernel import Kernel
from hostler_kernels.mixed_experts import MIXED_EXPERTS, MixedExpertsProblem
from hostler_kernels.routing import ROUTING, RoutingProblem


class Experts:
    def __init__(self, shop: Workshop, layer: int, mixture: Mixture) -> None:
        self._router = Linear(shop, f"{layer}.router", precise=True)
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
        )
        self._route = shop.library.bind(ROUTING, routing, shop.max_tokens)
        self._run = _bind(shop, mixture.top_k, self._weights)
        self._bias = shop.parameters.claim(f"{layer}.expert_bias") if mixture.scoring != "softmax" else None
        self._shared = FeedForward(shop, f"{layer}.shared_") if mixture.shared_width else None
        self._parallel = shop.parallel

    def __call__(self, rows: Tensor) -> Tensor:
        chosen, shares = self._route(self._router(rows), self._bias and self._bias.value)
        routed = self._parallel.sum(self._run(rows, chosen, shares, *(each.packed for each in self._weights)))
        return routed.add_(self._shared(rows)) if self._shared else routed


def _bind(shop: Workshop, top_k: int, weights: list[Parameter]) -> Kernel[Any]:
    down = weights[-1]
    sizes = shop.device, shop.dtype, down.shape[0], top_k, down.shape[1], down.shape[2]
    mixed = tuple(each.format for each in weights if isinstance(each.format, MixedEXL3))
    if len(mixed) == len(weights):
        problem = MixedExpertsProblem(*sizes, mixed, shop.decode_window, shop.arena_rows, shop.arena)
        return shop.library.bind(MIXED_EXPERTS, problem, shop.max_tokens)
    if any(each.format != down.format for each in weights):
        raise unsupported(down.parts[0], "differs in format from its expert's other matrices")
    kernel = shop.library.bind(EXPERTS, ExpertsProblem(*sizes, down.format, shop.topology), shop.max_tokens)
    for each in weights:
        each.layout = kernel.problem.format
    return kernel
