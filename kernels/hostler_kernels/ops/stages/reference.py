# SPDX-License-Identifier: Apache-2.0
"""Each stage as the plain operators that it stands for, with their roundings.

Where a problem has a `norm`, the stage's first argument is a sublayer's output that has yet to be added to
the residual, and the product reads the RMSNorm of that sum.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.ops.activation.reference import ActivationProblem, activation
from hostler_kernels.ops.add_norm.reference import AddNormProblem, add_norm
from hostler_kernels.ops.linear.reference import LinearProblem, quantized_linear
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem, experts
from hostler_kernels.ops.moe.routing.reference import RoutingProblem, select_experts
from hostler_kernels.ops.norm_rope.reference import QKVRopeProblem, qkv_rope
from hostler_kernels.runtime.routes import Problem


class InputNorm(NamedTuple):
    """The residual sum and RMSNorm before a product."""

    add_norm: AddNormProblem
    scale: float  # of the update


class NormTensors(NamedTuple):
    """What an `InputNorm` reads beside the update, and what it writes."""

    residual: Tensor  # [tokens, hidden size], which stays as it is
    weight: Tensor  # [hidden size]
    summed: Tensor  # It takes the new residual.


@dataclass(frozen=True)
class StageProblem(Problem):
    linear: LinearProblem
    norm: InputNorm | None


@dataclass(frozen=True)
class GatedProblem(StageProblem):
    activation: ActivationProblem


@dataclass(frozen=True)
class RotaryProblem(StageProblem):
    rope: QKVRopeProblem


@dataclass(frozen=True)
class RoutedExpertsProblem(Problem):
    routing: RoutingProblem
    experts: ExpertsProblem


@dataclass(frozen=True)
class EmbedProblem(Problem):
    width: int
    shard: range | None = None  # the ids whose rows this rank has; the others get zeros
    copies: int = 1  # of each row, side by side
    with_zeros: bool = True
    masks_first_token: bool = False  # a sequence's first token gets zeros
    holds_ids: bool = False  # the table is of int64, and the result of int32


def embed(
    problem: EmbedProblem, ids: Tensor, table: Tensor, positions: Tensor | None = None
) -> tuple[Tensor | None, Tensor]:
    """Returns an empty residual, [tokens, width], or None, and the rows, [tokens, copies x width]."""
    if shard := problem.shard:
        is_elsewhere = (ids < shard.start) | (ids >= shard.stop)
        rows = table.index_select(0, (ids - shard.start).masked_fill(is_elsewhere, 0))
        rows.masked_fill_(is_elsewhere[:, None], 0)
    else:
        rows = table.index_select(0, ids)
    if positions is not None:
        rows.masked_fill_(positions[:, None] == 0, 0)
    zeros = torch.zeros_like(rows) if problem.with_zeros else None
    rows = rows.int() if problem.holds_ids else rows
    return zeros, rows.repeat(1, problem.copies) if problem.copies > 1 else rows


def linear_into(problem: StageProblem, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
    """Copies the product into `out`, a contiguous [tokens, out_features]."""
    out.copy_(quantized_linear(problem.linear, x, weight, bias))


def norm_linear(
    problem: StageProblem, x: Tensor, norm: NormTensors | None, weight: Packed, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the product, [tokens, out_features], and the inputs that it read, [tokens, in_features]."""
    if problem.norm and norm:
        x = add_norm(
            problem.norm.add_norm, x, norm.summed.copy_(norm.residual), norm.weight, problem.norm.scale
        )
    return quantized_linear(problem.linear, x, weight, bias), x


def gated_linear(
    problem: GatedProblem, x: Tensor, norm: NormTensors | None, weight: Packed, bias: Tensor | None
) -> Tensor:
    """Returns the activation of the product, [tokens, intermediate size]."""
    gate_up, _ = norm_linear(problem, x, norm, weight, bias)
    return activation(problem.activation, gate_up)


def rotary_linear(
    problem: RotaryProblem,
    x: Tensor,
    norm: NormTensors | None,
    weight: Packed,
    bias: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    upcoming: Tensor | None = None,
) -> Tensor:
    """Returns `qkv_rope` of the product. `upcoming` holds the weights that are read next, as a hint."""
    qkv, _ = norm_linear(problem, x, norm, weight, bias)
    return qkv_rope(problem.rope, qkv, cache, positions, slots, cos_sin_cache, q_norm, k_norm)


def routed_experts(
    problem: RoutedExpertsProblem,
    x: Tensor,
    scores: Tensor,
    correction_bias: Tensor | None,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """Returns `experts` by the routing of `scores`, [tokens, experts], whose rows may lie apart."""
    topk_ids, topk_weights = select_experts(problem.routing, scores, correction_bias)
    return experts(problem.experts, x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias)
