# SPDX-License-Identifier: Apache-2.0
"""The stages' routes. Where none serves, a layer calls the plain operators' kernels in turn."""

from typing import Any

import torch

from hostler_kernels.formats.base import Plain
from hostler_kernels.gemm.gemv.plan import gemv_contract
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.moe.experts.op import EXPERTS, THIN_EXPERTS
from hostler_kernels.ops.moe.routing.op import ROUTING
from hostler_kernels.ops.norm_rope.op import QKV_ROPE
from hostler_kernels.ops.stages import reference
from hostler_kernels.ops.stages.plan import stage_tile
from hostler_kernels.ops.stages.reference import (
    EmbedProblem,
    GatedProblem,
    NormTensors,
    RotaryProblem,
    RoutedExpertsProblem,
    StageProblem,
)
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Problem, Route, needs_gpu

_GEMV_MAX_ROWS = 8  # An activation or a copy costs next to nothing, so it serves all of these.
# Every thread block repeats a prologue, so its cost grows with the rows and with the matrix.
_NORM_MAX_ROWS = 2
_NORM_MAX_BYTES = 16 << 20
_CHEAP_NORM_BYTES = 2 << 20  # So few thread blocks repeat the norm that it pays for all of a GEMV's rows.
_ROUTING_MAX_ROWS = 1
_ROUTING_MAX_EXPERTS = 128  # Among more, one warp takes longer to pick than a kernel of its own does.


def _needs_sm_80(problem: Problem) -> str | None:
    return "needs sm_80" if problem.device.capability < 80 else None


def _weight_bytes(problem: StageProblem) -> int:
    return problem.linear.format.bytes((problem.linear.out_features, problem.linear.in_features))


def _product_contract(problem: StageProblem) -> str | None:
    linear = problem.linear
    if linear.groups > 1 or linear.format.gathers_inputs:
        return "needs one matrix with no act-order"
    return gemv_contract(linear, linear.format, linear.in_features) or _needs_sm_80(problem)


def _epilogue_contract(problem: StageProblem) -> str | None:
    return "does not norm its inputs" if problem.norm else _product_contract(problem)


def _norm_contract(problem: StageProblem) -> str | None:
    if not problem.norm:
        return "is for inputs that are yet to be normed"
    if reason := _product_contract(problem):
        return reason
    if _weight_bytes(problem) > _NORM_MAX_BYTES:
        return f"needs a matrix of at most {_NORM_MAX_BYTES >> 20} MiB"
    return None if stage_tile(problem, 1) else "needs inputs that a thread block can hold"


def _normed_rows(problem: StageProblem, most: int) -> int:
    """The largest power of two up to `most` whose inputs a thread block can hold."""
    rows = 1
    while 2 * rows <= most and not _norm_contract(problem) and stage_tile(problem, 2 * rows):
        rows *= 2
    return rows


def _norm_max_rows(problem: StageProblem) -> int:
    is_cheap = _weight_bytes(problem) <= _CHEAP_NORM_BYTES
    return _normed_rows(problem, _GEMV_MAX_ROWS if is_cheap else _NORM_MAX_ROWS)


def _rotary_max_rows(problem: RotaryProblem) -> int:
    """It saves two launches, which pays for all of a GEMV's rows unless the heads' norms need clusters."""
    return _normed_rows(problem, _GEMV_MAX_ROWS if problem.rope.norm_epsilon is None else _NORM_MAX_ROWS)


def _rotary_contract(problem: RotaryProblem) -> str | None:
    """With no norm to take over as well, this kernel is slower than those that it would replace."""
    rope = problem.rope
    if reason := _norm_contract(problem):
        return reason
    if rope.gated or rope.norms_values or rope.values_from_keys:
        return "needs plain values, and no output gate"
    if rope.head_dim % 16:
        return "needs a head size that is a multiple of 16"
    if rope.norm_epsilon is not None:
        if problem.device.capability < 90:
            return "needs sm_90 or later for the heads' norms"
        if rope.head_dim not in (32, 64, 128):  # A cluster has from two to eight thread blocks.
            return "needs a head size of 32, 64 or 128 for the heads' norms"
    return None


def _routed_contract(problem: RoutedExpertsProblem) -> str | None:
    routing = problem.routing
    is_scaled = routing.scales_experts or routing.score_scale != 1
    if routing.scoring == "sqrtsoftplus" or routing.hashed or routing.limits_groups or is_scaled:
        return "needs a plain top-k of softmax or sigmoid scores"
    if routing.num_experts > _ROUTING_MAX_EXPERTS:
        return f"needs at most {_ROUTING_MAX_EXPERTS} experts"
    if any(format.gathers_inputs for format in problem.experts.formats):
        return "needs weights with no act-order"
    return THIN_EXPERTS.contract(problem.experts) or _needs_sm_80(problem)


def _routed_max_rows(problem: RoutedExpertsProblem) -> int:
    return min(_ROUTING_MAX_ROWS, THIN_EXPERTS.row_limit(problem.experts) or _ROUTING_MAX_ROWS)


def _example(problem: StageProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    x, weight, bias = LINEAR.example(problem.linear, tokens, rng)
    if not problem.norm:
        return x, None, weight, bias
    # Each token has a norm of its own, and the weights leave the product's inputs near 1.
    residual = rng.normal(*x.shape) * torch.arange(1, tokens + 1, dtype=x.dtype, device=x.device)[:, None]
    return x, NormTensors(residual, rng.normal(x.shape[1]), rng.normal(*x.shape)), weight, bias


def _rotary_example(problem: RotaryProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    x, norm, weight, bias = _example(problem, tokens, rng)
    return x, norm, weight, bias, *QKV_ROPE.example(problem.rope, tokens, rng)[1:], weight[0]


def _routed_example(problem: RoutedExpertsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    x, _, _, *weights = EXPERTS.example(problem.experts, tokens, rng)
    scores, correction_bias = (*ROUTING.example(problem.routing, tokens, rng), None)[:2]
    return x, scores, correction_bias, *weights


def _embed_example(problem: EmbedProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Of a shard it draws only the first rows, and a third of the ids are 0 or just past its end."""
    shape = (99, problem.width + 16)
    table = (rng.integers(0, 999, *shape).long() if problem.holds_ids else rng.normal(*shape))[:, :-16]
    ids = rng.integers(0, 99, tokens)
    if shard := problem.shard:
        ids = (shard.start + ids % min(99, len(shard))).where(ids % 3 > 0, ids % 2 * shard.stop)
    return ids, table, rng.integers(0, 4, tokens) if problem.masks_first_token else None


def _logits_example(problem: StageProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    linear = problem.linear
    return *LINEAR.example(linear, tokens, rng), rng.normal(
        tokens, linear.out_features, dtype=linear.out_dtype
    )


def _cublas_logits_contract(problem: StageProblem) -> str | None:
    linear = problem.linear
    if not isinstance(linear.format, Plain) or linear.has_bias:
        return "needs plain weights, and no bias"
    return needs_gpu(problem)


def _load_cublas_logits() -> Implementation:
    from hostler_kernels.ops.stages.cublas import linear_into_cublas

    return linear_into_cublas


def _load_embed() -> Implementation:
    from hostler_kernels.ops.stages.embed import embed

    return embed


def _load_logits() -> Implementation:
    from hostler_kernels.ops.stages.gemv import linear_into_gemv

    return linear_into_gemv


def _load_norm_linear() -> Implementation:
    from hostler_kernels.ops.stages.gemv import norm_linear_gemv

    return norm_linear_gemv


def _load_gated() -> Implementation:
    from hostler_kernels.ops.stages.gemv import gated_linear_gemv

    return gated_linear_gemv


def _load_rotary() -> Implementation:
    from hostler_kernels.ops.stages.gemv import rotary_linear_gemv

    return rotary_linear_gemv


def _load_routed() -> Implementation:
    from hostler_kernels.ops.stages.gemv import routed_experts_gemv

    return routed_experts_gemv


EMBED = Operator(
    "embed",
    reference.embed,
    routes=(Route[EmbedProblem]("stage.embed", _load_embed, needs_gpu, batch_invariant=True),),
    example=_embed_example,
    is_stage=True,
)
LOGITS = Operator(
    "logits",
    reference.linear_into,
    routes=(
        Route("stage.logits", _load_logits, _epilogue_contract, _GEMV_MAX_ROWS, builds_on=("linear.thin",)),
        Route(
            "stage.logits-cublas",
            _load_cublas_logits,
            _cublas_logits_contract,
            min_rows=_GEMV_MAX_ROWS + 1,
            builds_on=("linear.cublas", "stage.logits"),
        ),
    ),
    example=_logits_example,
    writes=(3,),
    is_stage=True,
)
NORM_LINEAR = Operator(
    "norm_linear",
    reference.norm_linear,
    routes=(
        Route("stage.norm", _load_norm_linear, _norm_contract, _norm_max_rows, builds_on=("linear.thin",)),
    ),
    example=_example,
    writes=(1,),
    is_stage=True,
)
GATED_LINEAR = Operator(
    "gated_linear",
    reference.gated_linear,
    routes=(
        Route[GatedProblem](
            "stage.norm-gated",
            _load_gated,
            _norm_contract,
            _norm_max_rows,
            builds_on=("linear.thin", "stage.norm", "stage.gated"),
        ),
        Route[GatedProblem](
            "stage.gated", _load_gated, _epilogue_contract, _GEMV_MAX_ROWS, builds_on=("linear.thin",)
        ),
    ),
    example=_example,
    writes=(1,),
    is_stage=True,
)
ROTARY_LINEAR = Operator(
    "rotary_linear",
    reference.rotary_linear,
    routes=(
        Route[RotaryProblem](
            "stage.norm-rotary",
            _load_rotary,
            _rotary_contract,
            _rotary_max_rows,
            builds_on=("linear.thin", "stage.norm"),
        ),
    ),
    example=_rotary_example,
    writes=(1, 4),
    is_stage=True,
)
ROUTED_EXPERTS = Operator(
    "routed_experts",
    reference.routed_experts,
    routes=(
        Route("stage.top-k", _load_routed, _routed_contract, _routed_max_rows, builds_on=("experts.thin",)),
    ),
    example=_routed_example,
    is_stage=True,
)
