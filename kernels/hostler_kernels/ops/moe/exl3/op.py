# SPDX-License-Identifier: Apache-2.0
"""The routes of EXL3 experts."""

from typing import Any

from hostler_kernels.gemm.wgmma.plan import too_many_experts, wgmma_contract
from hostler_kernels.ops.moe.exl3 import reference
from hostler_kernels.ops.moe.exl3.reference import (
    DECODE_TILE_M,
    PIPELINED_TILE_M,
    SERIAL_TILE_M,
    EXL3ExpertsProblem,
)
from hostler_kernels.ops.moe.experts.op import random_routing
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_exl3_kernels


def _contract(problem: EXL3ExpertsProblem) -> str | None:
    if problem.formats[0].codebook != problem.formats[1].codebook:
        return "needs one codebook for gate and up"
    return "needs at most 4,096 experts" if problem.num_experts > 4096 else needs_exl3_kernels(problem)


def _warpgroup_contract(problem: EXL3ExpertsProblem) -> str | None:
    return _contract(problem) or wgmma_contract(problem, problem.num_experts)


def _mma_contract(problem: EXL3ExpertsProblem) -> str | None:
    if problem.device.capability == 90:
        return "is for cards with no wgmma"
    return _contract(problem) or too_many_experts(problem.num_experts)


def _bit_widths(problem: EXL3ExpertsProblem) -> list[str]:
    """The experts' bits for a weight, named as EXL3 names them: K3, K3.5 and so on."""
    half_bits = {each for format in problem.formats for each in format.half_bits}
    return [f"K{each / 2:g}" for each in sorted(half_bits)]


def _describe_decode(problem: EXL3ExpertsProblem) -> str:
    return f"one grid over {', '.join(_bit_widths(problem))}, in blocks of {DECODE_TILE_M} rows"


def _describe_prefill(problem: EXL3ExpertsProblem, tile_m: int = PIPELINED_TILE_M) -> str:
    order = " then ".join(_bit_widths(problem))
    return f"{order}, in blocks of {tile_m} rows, through an arena of {problem.arena_rows} rows"


def _describe_serial(problem: EXL3ExpertsProblem) -> str:
    return _describe_prefill(problem, SERIAL_TILE_M)


def _example(problem: EXL3ExpertsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    topk_ids, topk_weights = random_routing(tokens, problem.num_experts, problem.top_k, rng)
    x = rng.normal(tokens, problem.hidden_size)
    up_shape = (problem.intermediate_size, problem.hidden_size)
    weights = (
        format.random(rng, (problem.num_experts, *shape), shape[1] ** -0.5)
        for format, shape in zip(problem.formats, (up_shape, up_shape, up_shape[::-1]), strict=True)
    )
    gate_up_bias = rng.normal(problem.num_experts, 2 * up_shape[0]) if problem.has_gate_up_bias else None
    down_bias = rng.normal(problem.num_experts, up_shape[1]) if problem.has_down_bias else None
    return x, topk_ids, topk_weights, *weights, gate_up_bias, down_bias


def _load_decode() -> Implementation:
    from hostler_kernels.ops.moe.exl3.decode import exl3_experts_decode

    return exl3_experts_decode


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.moe.exl3.prefill import exl3_experts_warpgroup

    return exl3_experts_warpgroup


def _load_mma() -> Implementation:
    from hostler_kernels.ops.moe.exl3.prefill import exl3_experts_mma

    return exl3_experts_mma


def _load_serial() -> Implementation:
    from hostler_kernels.ops.moe.exl3.prefill import exl3_experts_serial

    return exl3_experts_serial


EXL3_EXPERTS = Operator(
    "mixed_experts",
    reference.exl3_experts,
    routes=(
        Route(
            "experts.exl3-grid",
            _load_decode,
            _contract,
            max_rows=lambda problem: problem.decode_window,
            plan=_describe_decode,
        ),
        Route(
            "experts.exl3-warpgroup",
            _load_warpgroup,
            _warpgroup_contract,
            batch_invariant=True,
            plan=_describe_prefill,
        ),
        Route("experts.exl3-mma", _load_mma, _mma_contract, batch_invariant=True, plan=_describe_prefill),
        Route("experts.exl3-serial", _load_serial, _contract, batch_invariant=True, plan=_describe_serial),
    ),
    example=_example,
    reference_captures=False,
)
