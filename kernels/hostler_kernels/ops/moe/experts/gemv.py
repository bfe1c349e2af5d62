# SPDX-License-Identifier: Apache-2.0
"""Experts for very few tokens, as `gemv_moe_up.cu` and `gemv_moe_down.cu`.

Each assignment reads its expert, even if another one reads it too.
"""

from typing import NamedTuple

from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.gemv.plan import plan_gemv
from hostler_kernels.ops.moe.experts.act_order import in_held_order
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.ops.moe.routing.reference import RoutingProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Argument, aligned_contiguous, float_bits


class Scores(NamedTuple):
    """A router's scores, from which the kernels pick the experts themselves."""

    problem: RoutingProblem
    values: Tensor  # [tokens, experts] in float32
    correction_bias: Tensor | None  # [experts]


def experts_gemv(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    return launch_experts(problem, x, (topk_ids, topk_weights), gate_up, down, gate_up_bias, down_bias)


def _top_k_constants(routing: RoutingProblem | None) -> dict[str, int]:
    """The constants of `top_k.cuh`."""
    return {
        "NUM_EXPERTS": routing.num_experts if routing else 0,
        "SIGMOID": routing is not None and routing.scoring == "sigmoid",
        "RENORMALIZE": routing is not None and routing.renormalize,
        "ROUTED_SCALE_BITS": float_bits(routing.scale) if routing else 0,
    }


def launch_experts(
    problem: ExpertsProblem,
    x: Tensor,
    routing: tuple[Tensor, Tensor] | Scores,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """`routing` is topk_ids and topk_weights, or for weights with no act-order the scores that give them."""
    _, top_k, hidden_size, intermediate_size = problem.sizes
    intermediate = x.new_empty(len(x) * top_k, intermediate_size)
    out = x.new_empty(x.shape)
    up_format, down_format = problem.formats
    topk_ids = topk_weights = None
    scores: tuple[Argument, ...] = (None, 0, None)
    if isinstance(routing, Scores):
        scores = (routing.values, 4 * routing.values.stride(0), routing.correction_bias)
    else:
        topk_ids, topk_weights = routing
    top_k_constants = _top_k_constants(routing.problem if isinstance(routing, Scores) else None)

    inputs = x
    if topk_ids is not None:
        inputs, gate_up = in_held_order(problem.device, up_format, x, gate_up, topk_ids)
    program, num_ctas = plan_gemv(
        "gemm/gemv/gemv_moe_up.cu",
        problem,
        up_format,
        n=2 * intermediate_size,
        k=hidden_size,
        matrices=top_k,
        OUTPUTS=intermediate_size,
        WIDTH=inputs.shape[1],
        TOP_K=len(intermediate) // len(inputs),
        HAS_BIAS=gate_up_bias is not None,
        **activation_bits(problem.activation),
        **top_k_constants,
    )
    launch_program(
        program,
        (len(intermediate), num_ctas),
        problem.device,
        aligned_contiguous(inputs),
        *weight_arguments(gate_up),
        topk_ids,
        intermediate,
        gate_up_bias,
        *scores,
    )

    if topk_ids is not None:
        intermediate, down = in_held_order(problem.device, down_format, intermediate, down, topk_ids)
    program, num_ctas = plan_gemv(
        "gemm/gemv/gemv_moe_down.cu",
        problem,
        down_format,
        n=x.shape[1],
        k=intermediate.shape[1],
        warp_sets=top_k,
        OUTPUTS=hidden_size,
        WIDTH=x.shape[1],
        TOP_K=top_k,
        HAS_BIAS=down_bias is not None,
        **top_k_constants,
    )
    launch_program(
        program,
        (len(x), num_ctas),
        problem.device,
        intermediate,
        *weight_arguments(down),
        topk_ids,
        topk_weights,
        out,
        down_bias,
        *scores,
    )
    return out
