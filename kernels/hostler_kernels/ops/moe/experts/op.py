# SPDX-License-Identifier: Apache-2.0
"""The routes of a MoE layer's experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.formats.base import Plain
from hostler_kernels.formats.integer import Int4, Integers
from hostler_kernels.formats.scaled import FP8, MXFP4, NVFP4, SCALED, RowFP8
from hostler_kernels.gemm.fp8.contracts import FP8_MIN_ROWS, fp8_gemm_contract
from hostler_kernels.gemm.gemv.plan import MAX_WARPS, gemv_contract
from hostler_kernels.gemm.volta.contracts import qpn_contract
from hostler_kernels.gemm.wgmma.plan import too_many_experts
from hostler_kernels.ops.moe.experts import reference
from hostler_kernels.ops.moe.experts.reference import UNSORTED_MAX_TOKENS, ExpertsProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import (
    Implementation,
    Operator,
    Route,
    needs_mma,
    needs_tensor_cores,
    needs_wgmma,
)

# The larger the weights, the sooner it costs to read an expert again for each of its tokens.
_GEMV_MAX_TOKENS = {"plain": 2, "fp8": 4, "fp8-rows": 4, "mxfp8": 4, "int8": 4}
_QPN_MAX_EXPERTS = 4096  # the sort counts them in shared memory
_QUANTIZED = (*SCALED, Integers)


def _has_whole_tiles(problem: ExpertsProblem) -> str | None:
    if not all(isinstance(format, (Plain, *_QUANTIZED)) for format in problem.formats):
        return "needs weights as they are published"
    if problem.hidden_size % 16 or problem.intermediate_size % 16 or problem.hidden_padding % 16:
        return "needs sizes that are multiples of 16"
    outputs = (2 * problem.intermediate_size, problem.hidden_size)
    if any(
        isinstance(format, FP8) and size % 128 for format, size in zip(problem.formats, outputs, strict=True)
    ):
        return "needs whole blocks of scales"
    return None


def _triton_contract(problem: ExpertsProblem) -> str | None:
    return _has_whole_tiles(problem) or needs_tensor_cores(problem)


def _gemv_contract(problem: ExpertsProblem) -> str | None:
    if problem.top_k > MAX_WARPS:
        return f"needs at most {MAX_WARPS} experts for a token"
    return _has_whole_tiles(problem) or _decodes_in_cuda(problem)


def _decodes_in_cuda(problem: ExpertsProblem) -> str | None:
    up, down = problem.formats
    return gemv_contract(problem, up, problem.hidden_size) or gemv_contract(
        problem, down, problem.intermediate_size
    )


def _pipeline_contract(problem: ExpertsProblem) -> str | None:
    if not all(isinstance(format, _QUANTIZED) for format in problem.formats):
        return "needs FP8, FP4 or integer weights as they are published"
    if problem.hidden_size % 128 or problem.intermediate_size % 128:
        return "needs sizes that are multiples of 128"
    return too_many_experts(problem.num_experts) or _decodes_in_cuda(problem)


def _warpgroup_contract(problem: ExpertsProblem) -> str | None:
    return _pipeline_contract(problem) or needs_wgmma(problem)


def _mma_contract(problem: ExpertsProblem) -> str | None:
    return _pipeline_contract(problem) or needs_mma(problem)


def _fp8_contract(problem: ExpertsProblem, *, lossy: bool = False) -> str | None:
    matrices = [(format, problem.activations) for format in problem.formats]
    return fp8_gemm_contract(problem, matrices, lossy=lossy) or _triton_contract(problem)


def _fp8_warpgroup_contract(problem: ExpertsProblem) -> str | None:
    if not all(isinstance(format, FP8 | RowFP8) for format in problem.formats):
        return "needs FP8 by blocks or by rows"
    if problem.hidden_size < 256:
        return "needs a hidden size of at least 256"
    return _fp8_contract(problem) or _warpgroup_contract(problem)


def _qpn_contract(problem: ExpertsProblem) -> str | None:
    if problem.num_experts > _QPN_MAX_EXPERTS:
        return f"needs at most {_QPN_MAX_EXPERTS:,} experts"
    up, down = problem.formats
    _, _, hidden, intermediate = problem.sizes
    return (
        qpn_contract(problem, up, inputs=hidden, outputs=2 * intermediate)
        or qpn_contract(problem, down, inputs=intermediate, outputs=hidden)
        or _has_whole_tiles(problem)
    )


def _hands_over_early(problem: ExpertsProblem) -> bool:
    """Triton decodes four bits more slowly than memory gives them, so warpgroups follow the GEMVs."""
    return isinstance(problem.format, NVFP4 | MXFP4 | Int4) and _warpgroup_contract(problem) is None


def _gemv_max_tokens(problem: ExpertsProblem) -> int:
    """Among few experts, eight tokens would read too many of them twice."""
    if _hands_over_early(problem) and 8 * problem.top_k > problem.num_experts // 2:
        return 4
    return _GEMV_MAX_TOKENS.get(problem.format.name, 8)


def _unsorted_max_tokens(problem: ExpertsProblem) -> int:
    return _gemv_max_tokens(problem) if _hands_over_early(problem) else UNSORTED_MAX_TOKENS


def random_routing(tokens: int, num_experts: int, top_k: int, rng: RandomInputs) -> tuple[Tensor, Tensor]:
    """Draws topk_ids and topk_weights. Some experts stay idle, and others get several tiles."""
    scores = rng.normal(tokens, num_experts, dtype=torch.float32) + rng.normal(
        num_experts, dtype=torch.float32
    )
    best = scores.topk(top_k)
    return best.indices.int(), best.values.softmax(-1)


def _example(problem: ExpertsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    num_experts, top_k, hidden, intermediate = problem.sizes
    topk_ids, topk_weights = random_routing(tokens, num_experts, top_k, rng)
    x = rng.normal(tokens, hidden - problem.hidden_padding)
    gate_up = problem.format.random(rng, (num_experts, 2 * intermediate, hidden), hidden**-0.5)
    down = problem.formats[1].random(rng, (num_experts, hidden, intermediate), intermediate**-0.5)
    gate_up_bias = rng.normal(num_experts, 2 * intermediate) if problem.has_gate_up_bias else None
    down_bias = rng.normal(num_experts, hidden) if problem.has_down_bias else None
    return x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias


def _load_gemv() -> Implementation:
    from hostler_kernels.ops.moe.experts.gemv import experts_gemv

    return experts_gemv


def _load_unsorted() -> Implementation:
    from hostler_kernels.ops.moe.experts.unsorted import experts_unsorted

    return experts_unsorted


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.moe.experts.warpgroup import experts_warpgroup

    return experts_warpgroup


def _load_fp8() -> Implementation:
    from hostler_kernels.ops.moe.experts.fp8 import experts_fp8

    return experts_fp8


def _compare_fp8(*arguments: Any) -> Iterator[tuple[Tensor, Tensor]]:
    from hostler_kernels.ops.moe.experts.fp8 import compare_by_stage

    return compare_by_stage(*arguments)


def _load_fp8_warpgroup() -> Implementation:
    from hostler_kernels.ops.moe.experts.fp8_warpgroup import experts_fp8_warpgroup

    return experts_fp8_warpgroup


def _compare_fp8_warpgroup(*arguments: Any) -> Iterator[tuple[Tensor, Tensor]]:
    from hostler_kernels.ops.moe.experts.fp8_warpgroup import compare_by_stage

    return compare_by_stage(*arguments)


def _load_mma() -> Implementation:
    from hostler_kernels.ops.moe.experts.warpgroup import experts_mma

    return experts_mma


def _load_grouped() -> Implementation:
    from hostler_kernels.ops.moe.experts.grouped import experts_grouped

    return experts_grouped


def _load_qpn_single_token() -> Implementation:
    from hostler_kernels.ops.moe.experts.qpn import experts_qpn_single_token

    return experts_qpn_single_token


def _load_qpn_grouped() -> Implementation:
    from hostler_kernels.ops.moe.experts.qpn import experts_qpn_grouped

    return experts_qpn_grouped


_fp8_route = partial(Route[ExpertsProblem], rounds_to_fp8=True)

THIN_EXPERTS = Route("experts.thin", _load_gemv, _gemv_contract, max_rows=_gemv_max_tokens)
EXPERTS = Operator(
    "experts",
    reference.experts,
    routes=(
        THIN_EXPERTS,
        Route("experts.unsorted", _load_unsorted, _triton_contract, max_rows=_unsorted_max_tokens),
        _fp8_route(
            "experts.fp8-lossy",
            _load_fp8,
            partial(_fp8_contract, lossy=True),
            min_rows=FP8_MIN_ROWS,
            lossy=True,
            compare=_compare_fp8,
        ),
        _fp8_route(
            "experts.fp8-warpgroup",
            _load_fp8_warpgroup,
            _fp8_warpgroup_contract,
            min_rows=FP8_MIN_ROWS,
            compare=_compare_fp8_warpgroup,
        ),
        Route("experts.warpgroup", _load_warpgroup, _warpgroup_contract),
        Route("experts.mma", _load_mma, _mma_contract),
        Route("experts.grouped", _load_grouped, _triton_contract),
        _fp8_route("experts.fp8", _load_fp8, _fp8_contract, compare=_compare_fp8),
        Route("experts.qpn-m1", _load_qpn_single_token, _qpn_contract, max_rows=1),
        Route("experts.qpn-grouped", _load_qpn_grouped, _qpn_contract),
    ),
    example=_example,
    reference_captures=False,
)
