# SPDX-License-Identifier: Apache-2.0
"""Dequantizes the formats of scaled.py and integer.py in Triton, and feeds the weights to the tensor cores.

A code's bits, moved to the top of a 16-bit float's exponent and mantissa, are its value over a fixed power of
two. One multiplication by the scale times that power then gives the weight. With PACKED, inline PTX
does that for two weights in each instruction.
"""

import torch
import triton.language as tl

from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.formats.integer import Integers
from hostler_kernels.formats.integer_triton import decode_integers
from hostler_kernels.runtime.jit import kernel
from hostler_kernels.runtime.routes import Problem

# FP4 weights come out smaller by this, so that the largest scale times the power stays finite.
# MXFP4 in float16 would lose its smallest weights, so it takes the power in a product of its own.
_HEADROOM = tl.constexpr(512.0)


def weight_arguments(packed: Packed) -> tuple[torch.Tensor | None, ...]:
    """A kernel's three pointers for a matrix: codes, scales and factors, or None where it has none."""
    return (*packed, None, None)[:3]


def decode_constants(problem: Problem, format: Format) -> dict[str, object]:
    """GROUP_SIZE is that of integers, and 0 where a row is one group. No FORMAT may name a Triton type."""
    return {
        "FORMAT": "integer8" if format.name == "int8" else format.name,
        "GROUP_SIZE": format.groups.size or 0 if isinstance(format, Integers) else 0,
        "PACKED": problem.dtype.itemsize == 2 and not problem.device.interpreted,
    }


def _pair_to_16_bits(is_half: bool, bits: int, run: int) -> str:
    """Returns PTX that takes one run's code from each of two words, and scales both."""
    kind, exponent_bits = ("f16x2", 5) if is_half else ("bf16x2", 8)
    shift = exponent_bits - bits // 2
    magnitude = f"0x{((1 << bits - 1) - 1 << 16 - bits - shift) * 0x10001:08X}"
    move = (
        f"shl.b32 moved, $1, {bits * run - shift}"
        if bits * run > shift
        else f"shr.b32 moved, $1, {shift - bits * run}"
    )
    return f"""{{ .reg .b32 moved, sign, zero; mov.b32 zero, 0x80008000; {move};
        shl.b32 sign, $1, {bits * run}; and.b32 sign, sign, 0x80008000;
        lop3.b32 moved, moved, {magnitude}, sign, 0xEA; fma.rn.{kind} $0, moved, $2, zero; }}"""


_PTX = tl.constexpr(
    tuple(
        _pair_to_16_bits(is_half, bits, run)
        for is_half in (False, True)
        for bits in (8, 4)
        for run in range(16 // bits)
    )
)


def choose_block_k(format: Format, k: int, preferred: int) -> int:
    """The inputs in one tile. A tile divides K, and in FP8 it lies within one group of scales."""
    return min(preferred, k & -k, 128 if format.name.startswith("fp8") else preferred)


@kernel()
def decode_top_code(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Decodes the top E4M3 or E2M1 code of each 16-bit word to float32."""
    magnitude = (words & 0x7F00) >> 1 if BITS == 8 else (words & 0x7000) >> 3
    bits = (words & 0x8000 | magnitude).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (2.0**8 if BITS == 8 else 2.0**14)


@kernel()
def _decode_run(
    words: tl.tensor,
    scales: tl.tensor,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    PACKED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Decodes one run's codes. `words` is [rows, groups, run length], and `scales` broadcasts over it."""
    BITS: tl.constexpr = 4 if FORMAT == "nvfp4" or FORMAT == "mxfp4" else 8
    if PACKED:
        IS_HALF: tl.constexpr = tl.float16 == DTYPE
        PTX: tl.constexpr = _PTX.value[(6 if IS_HALF else 0) + (RUN if BITS == 8 else 2 + RUN)]
        POWER: tl.constexpr = 2.0 ** ((16 if IS_HALF else 128) - (8 if BITS == 8 else 2))
        if IS_HALF and FORMAT == "mxfp4":
            powers = tl.full(scales.shape, POWER, DTYPE)
            weights = tl.inline_asm_elementwise(
                PTX, "=r,r,r", [words, powers], powers.dtype, True, 2
            ) * scales.to(DTYPE)
        else:
            folded = (scales * (POWER if BITS == 8 else POWER / _HEADROOM)).to(DTYPE)
            weights = tl.inline_asm_elementwise(PTX, "=r,r,r", [words, folded], folded.dtype, True, 2)
    else:
        weights = decode_top_code(words.to(tl.int32) << BITS * RUN, BITS) * scales
    return weights


@kernel()
def _groups_of_32(rows: tl.tensor, k_start: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    return rows[:, None] * (K // 32) + k_start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]


@kernel()
def _load_powers(pointers: tl.tensor) -> tl.tensor:
    """Loads UE8M0 scales of [rows, groups], as [rows, groups, 1] in float32."""
    return (tl.load(pointers).to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]


@kernel()
def dequantize_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    k_start: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, BLOCK_K] weights from input `k_start` on, not yet multiplied by `row_factors`."""
    BITS: tl.constexpr = 4 if FORMAT == "nvfp4" or FORMAT == "mxfp4" or FORMAT == "int4" else 8
    RUNS: tl.constexpr = 16 // BITS
    offsets = tl.arange(0, BLOCK_K // RUNS)[None, :]
    words = tl.load(codes + rows[:, None] * (K // RUNS) + k_start // RUNS + offsets)
    words = tl.reshape(words, [rows.shape[0], BLOCK_K // 32, 32 // RUNS])
    if FORMAT == "int4" or FORMAT == "integer8":
        if GROUP_SIZE == 0:
            entries = tl.load(scales + rows)[:, None]
        else:
            starts = k_start + (32 * tl.arange(0, BLOCK_K // 32 if BLOCK_K > GROUP_SIZE else 1))[None, :]
            entries = tl.load(
                scales + rows[:, None] * ((K + GROUP_SIZE - 1) // GROUP_SIZE) + starts // GROUP_SIZE
            )
        ordered = decode_integers(words, entries[:, :, None], BITS, PACKED, DTYPE)
    elif BITS == 8:
        if FORMAT == "mxfp8":
            scale = _load_powers(scales + _groups_of_32(rows, k_start, K, BLOCK_K))
        elif FORMAT == "fp8":
            tl.static_assert(BLOCK_K <= 128)
            scale = tl.load(scales + rows // 128 * ((K + 127) // 128) + k_start // 128)[:, None, None]
        else:
            scale = tl.load(scales + rows)[:, None, None]
        runs = tl.join(
            _decode_run(words, scale, 0, FORMAT, PACKED, DTYPE),
            _decode_run(words, scale, 1, FORMAT, PACKED, DTYPE),
        )
        ordered = tl.permute(runs, [0, 1, 3, 2])
    else:
        groups = _groups_of_32(rows, k_start, K, BLOCK_K)
        if FORMAT == "nvfp4":
            scale_pair = tl.load(scales.to(tl.pointer_type(tl.uint16)) + groups).to(tl.int32)[:, :, None]
            first_scale = decode_top_code(scale_pair << 8, 8)
            second_scale = decode_top_code(scale_pair, 8)
        else:
            first_scale = _load_powers(scales + groups)
            second_scale = first_scale
        runs = tl.join(
            tl.join(
                _decode_run(words, first_scale, 0, FORMAT, PACKED, DTYPE),
                _decode_run(words, first_scale, 1, FORMAT, PACKED, DTYPE),
            ),
            tl.join(
                _decode_run(words, second_scale, 2, FORMAT, PACKED, DTYPE),
                _decode_run(words, second_scale, 3, FORMAT, PACKED, DTYPE),
            ),
        )
        ordered = tl.permute(runs, [0, 1, 4, 3, 2])
    return tl.reshape(ordered, [rows.shape[0], BLOCK_K])


@kernel()
def row_factors(
    factors: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr, PACKED: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns [rows]: what each dequantized row must still be multiplied by."""
    IS_SMALLER: tl.constexpr = FORMAT == "nvfp4" or (FORMAT == "mxfp4" and tl.float16 != DTYPE)
    result = tl.full(rows.shape, _HEADROOM if PACKED and IS_SMALLER else 1.0, tl.float32)
    if FORMAT == "nvfp4":
        result *= tl.load(factors + rows)
    return result


@kernel()
def dot_dequantized(
    x_ptrs: tl.tensor,
    mask: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    split_start: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED: tl.constexpr,
    K: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns [activation rows, weight rows], summed over SPLIT_SIZE inputs from `split_start` on.

    `x_ptrs` points at the start of each activation row. The weights take the instruction's long side, which
    is the one that it reads from registers.
    """
    acc = tl.zeros([rows.shape[0], mask.shape[0]], tl.float32)
    for step in range(SPLIT_SIZE // BLOCK_K):
        k_start = split_start + step * BLOCK_K
        weights = dequantize_tile(
            codes, scales, rows, k_start, FORMAT, GROUP_SIZE, PACKED, K, BLOCK_K, x_ptrs.dtype.element_ty
        )
        inputs = tl.load(x_ptrs[None, :] + (k_start + tl.arange(0, BLOCK_K))[:, None], mask[None, :], 0)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
        if PACKED:
            # Unless the sums are used, Triton decodes the next tile into registers that `wgmma` still reads.
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
    return tl.trans(acc * row_factors(factors, rows, FORMAT, PACKED, x_ptrs.dtype.element_ty)[:, None])
