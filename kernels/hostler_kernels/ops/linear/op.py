# SPDX-License-Identifier: Apache-2.0
"""The routes of a linear layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from hostler_kernels.formats.base import Plain
from hostler_kernels.formats.exl3 import EXL3
from hostler_kernels.formats.integer import Int4, Integers
from hostler_kernels.formats.qpn import QPN8
from hostler_kernels.formats.scaled import FP8, SCALED, RowFP8
from hostler_kernels.gemm.fp8.contracts import FP8_MIN_ROWS, fp8_gemm_contract
from hostler_kernels.gemm.gemv.plan import gemv_contract
from hostler_kernels.gemm.volta.contracts import needs_quadpairs, qpn8_contract, qpn_contract
from hostler_kernels.ops.linear import reference
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import (
    Implementation,
    Operator,
    Route,
    needs_exl3_kernels,
    needs_gpu,
    needs_tensor_cores,
    needs_wgmma,
)

_GEMV_MAX_ROWS = 8


def _tiles_within_groups(problem: LinearProblem, tile_n: int) -> str | None:
    """Refuses a problem in which a tile of that many outputs would cross from one group into the next."""
    is_ragged = problem.groups > 1 and problem.out_features % (problem.groups * tile_n)
    return f"needs groups whose outputs are a multiple of {tile_n}" if is_ragged else None


def _needs_cublas(problem: LinearProblem) -> str | None:
    if problem.groups > 1 and problem.out_dtype != problem.dtype:
        return "cannot keep a wider result in groups"
    return needs_gpu(problem)


def _needs_scaled_weights(problem: LinearProblem) -> str | None:
    is_scaled = isinstance(problem.format, (*SCALED, Integers))
    return None if is_scaled else "needs FP8, FP4 or integer weights as they are published"


def _gemv_contract(problem: LinearProblem) -> str | None:
    return gemv_contract(problem, problem.format, problem.in_features) or _tiles_within_groups(problem, 16)


def _cublas_contract(problem: LinearProblem) -> str | None:
    return _needs_cublas(problem) if isinstance(problem.format, Plain) else "needs plain weights"


def _exl3_contract(problem: LinearProblem) -> str | None:
    return needs_exl3_kernels(problem) if isinstance(problem.format, EXL3) else "needs EXL3 weights"


def _qpn8_contract(problem: LinearProblem) -> str | None:
    if problem.out_dtype != problem.dtype:
        return "cannot keep a wider result"
    sizes = {"inputs": problem.in_features, "outputs": problem.out_features}
    return qpn8_contract(problem, problem.format, **sizes) or _tiles_within_groups(problem, 32)


def _qpn_contract(problem: LinearProblem) -> str | None:
    return (
        _needs_scaled_weights(problem)
        or qpn_contract(problem, problem.format, inputs=problem.in_features, outputs=problem.out_features)
        or _tiles_within_groups(problem, 128)
    )


def _qpn8_dequantize_contract(problem: LinearProblem) -> str | None:
    return needs_quadpairs(problem) if isinstance(problem.format, QPN8) else "needs the layout of linear.qpn8"


def _split_k_contract(problem: LinearProblem) -> str | None:
    return _needs_scaled_weights(problem) or _tiles_within_groups(problem, 64) or needs_tensor_cores(problem)


def _warpgroup_contract(problem: LinearProblem) -> str | None:
    if reason := _needs_scaled_weights(problem):
        return reason
    if problem.in_features % 128 or problem.out_features % 128:
        return "needs sizes that are multiples of 128"
    return _tiles_within_groups(problem, 128) or needs_wgmma(problem)


def _warpgroup_max_rows(problem: LinearProblem) -> int:
    """With more, FP8 products are faster, or it pays to expand the matrix, soonest if the L2 holds it."""
    if _fp8_contract(problem) is None:
        return FP8_MIN_ROWS - 1
    weights = problem.out_features * problem.in_features
    if weights >= 2**26 and isinstance(problem.format, Int4):
        return 2048
    return 1024 if weights >= 2**24 else 512


def _dequantize_contract(problem: LinearProblem) -> str | None:
    return _needs_scaled_weights(problem) or _needs_cublas(problem)


def _fp8_contract(problem: LinearProblem, *, lossy: bool = False) -> str | None:
    if problem.out_dtype != problem.dtype:
        return "would round the inputs of a result that must stay wide"
    matrices = [(problem.format, problem.activations)]
    if reason := fp8_gemm_contract(problem, matrices, lossy=lossy):
        return reason
    if not lossy and problem.device.capability == 90 and not isinstance(problem.format, FP8 | RowFP8):
        return "is slower on sm_90 than 16 bits are, for four-bit weights"
    return _tiles_within_groups(problem, 128)


def _fp8_cublas_contract(problem: LinearProblem) -> str | None:
    """Only on sm_90 has cuBLAS scales by rows and by blocks. It wants a row's blocks in fours."""
    if reason := _fp8_contract(problem):
        return reason
    if problem.device.capability != 90:
        return "needs sm_90"
    by_blocks = problem.scheme.scales == "group"
    if problem.groups > 1 or not isinstance(problem.format, FP8 if by_blocks else RowFP8):
        return "needs one matrix of block-FP8, or of FP8 by rows with a scale for each token"
    outputs, inputs = (128, 512) if by_blocks else (16, 16)
    if problem.out_features % outputs or problem.in_features % inputs:
        return f"needs a multiple of {outputs} outputs and of {inputs} inputs"
    return None


def _compare_fp8(
    function: Implementation, problem: LinearProblem, *arguments: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    yield function(problem, *arguments), reference.fp8_linear(problem, *arguments)


def _in_qpn8_layout(problem: LinearProblem) -> LinearProblem:
    return replace(problem, format=QPN8(problem.format))


def _example(problem: LinearProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    shape = (problem.out_features, problem.in_features)
    weight = problem.format.random(rng, shape, problem.in_features**-0.5)
    bias = rng.normal(problem.out_features) if problem.has_bias else None
    return rng.normal(tokens, problem.groups * problem.in_features), weight, bias


def _load_gemv() -> Implementation:
    from hostler_kernels.ops.linear.gemv import linear_gemv

    return linear_gemv


def _load_cublas() -> Implementation:
    from hostler_kernels.ops.linear.cublas import linear_cublas

    return linear_cublas


def _load_exl3() -> Implementation:
    from hostler_kernels.ops.linear.exl3 import linear_exl3

    return linear_exl3


def _load_exl3_dequantize() -> Implementation:
    from hostler_kernels.ops.linear.exl3 import linear_exl3_dequantize

    return linear_exl3_dequantize


def _load_qpn() -> Implementation:
    from hostler_kernels.ops.linear.qpn import linear_qpn

    return linear_qpn


def _load_qpn8() -> Implementation:
    from hostler_kernels.ops.linear.qpn8 import linear_qpn8

    return linear_qpn8


def _load_qpn8_dequantize() -> Implementation:
    from hostler_kernels.ops.linear.qpn8 import linear_qpn8_dequantize

    return linear_qpn8_dequantize


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.linear.stream_k import linear_warpgroup

    return linear_warpgroup


def _load_split_k() -> Implementation:
    from hostler_kernels.ops.linear.split_k import linear_split_k

    return linear_split_k


def _load_fp8_cublas() -> Implementation:
    from hostler_kernels.ops.linear.fp8 import linear_fp8_cublas

    return linear_fp8_cublas


def _load_fp8() -> Implementation:
    from hostler_kernels.ops.linear.fp8 import linear_fp8

    return linear_fp8


def _load_dequantize() -> Implementation:
    from hostler_kernels.ops.linear.dequantize import linear_dequantize

    return linear_dequantize


_fp8_route = partial(Route[LinearProblem], rounds_to_fp8=True, compare=_compare_fp8)

LINEAR = Operator(
    "linear",
    reference.quantized_linear,
    routes=(
        Route("linear.thin", _load_gemv, _gemv_contract, max_rows=_GEMV_MAX_ROWS),
        Route("linear.cublas", _load_cublas, _cublas_contract),
        Route("linear.exl3", _load_exl3, _exl3_contract, max_rows=256),
        Route("linear.exl3-expanded", _load_exl3_dequantize, _exl3_contract),
        Route("linear.qpn8", _load_qpn8, _qpn8_contract, max_rows=8, lossy=True, prepack=_in_qpn8_layout),
        Route("linear.qpn8-expanded", _load_qpn8_dequantize, _qpn8_dequantize_contract),
        _fp8_route(
            "linear.fp8-lossy",
            _load_fp8,
            partial(_fp8_contract, lossy=True),
            min_rows=FP8_MIN_ROWS,
            lossy=True,
        ),
        Route(
            "linear.warpgroup",
            _load_warpgroup,
            _warpgroup_contract,
            min_rows=_GEMV_MAX_ROWS + 1,
            max_rows=_warpgroup_max_rows,
        ),
        Route("linear.split-k", _load_split_k, _split_k_contract, max_rows=128),
        Route("linear.qpn", _load_qpn, _qpn_contract, max_rows=128),
        _fp8_route("linear.fp8-cublas", _load_fp8_cublas, _fp8_cublas_contract),
        _fp8_route("linear.fp8", _load_fp8, _fp8_contract),
        Route("linear.expanded", _load_dequantize, _dequantize_contract),
    ),
    example=_example,
)
