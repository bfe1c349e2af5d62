# SPDX-License-Identifier: Apache-2.0
"""A linear layer: activations times a matrix that holds one output feature in each row."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from hostler_kernels.formats.activation_scheme import ActivationScheme
from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.formats.fp8_activations import quantize
from hostler_kernels.formats.fp8_weights import decode_through_fp8, served_scheme
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two
from hostler_kernels.runtime.routes import Problem

_ONEDNN_MIN_WEIGHTS = 2**18  # below this, oneDNN's overhead for each call outweighs its gain
_ONEDNN_MAX_TOKENS = 256
_ONEDNN_FEW_TOKENS = 32
_WIDEN_MIN_TOKENS = 16  # with fewer, the conversion can cost more than it saves
_WIDENED_WEIGHTS = 2**22  # at a time, which bounds the memory


@dataclass(frozen=True)
class LinearProblem(Problem):
    out_features: int
    in_features: int
    has_bias: bool
    out_dtype: torch.dtype
    format: Format
    # With several groups, a token has each group's inputs in turn, and each is read by an equal part of the
    # outputs. That needs a format that joins, and no bias.
    groups: int = 1
    activations: ActivationScheme | None = None  # Set where the checkpoint's recipe rounds the inputs to FP8.

    @cached_property
    def scheme(self) -> ActivationScheme:
        """How the FP8 routes round the inputs."""
        return served_scheme(self.format, self.activations)


def plain_linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`, but faster for a large matrix on a CPU.

    float32 goes to oneDNN, which beats BLAS. float16 is widened, since few CPUs have products for it.
    """
    is_large = matrix.numel() >= _ONEDNN_MIN_WEIGHTS and len(x) > 0
    if is_large and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        parts = [_onednn_linear(part, matrix, bias) for part in x.split(_ONEDNN_MAX_TOKENS)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
    if is_large and x.is_cpu and x.dtype == torch.float16 and len(x) >= _WIDEN_MIN_TOKENS and bias is None:
        wide = x.float()
        slices = matrix.split(ceil_div(_WIDENED_WEIGHTS, matrix.shape[1]))
        return torch.cat([linear(wide, part.float()).half() for part in slices], dim=-1)
    return linear(x, matrix, bias)


def _onednn_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Pads the tokens to one of 13 counts, since oneDNN keeps about 0.7 MB for each shape it has seen."""
    num_tokens = len(x)
    bucket = min(next_power_of_two(num_tokens), ceil_div(num_tokens, 32) * 32)
    if bucket > num_tokens:
        x = pad(x, (0, 0, 0, bucket - num_tokens))
    if 1 < bucket <= _ONEDNN_FEW_TOKENS and bias is None:
        # oneDNN repacks its second operand at each call, which for a matrix costs as much as this product.
        transposed: Tensor = torch.ops.mkldnn._linear_pointwise(matrix, x, None, "none", [], "")
        return transposed.T[:num_tokens].contiguous()
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return out[:num_tokens]


def grouped_linear(problem: LinearProblem, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies by a plain matrix of [out_features, in_features], group by group."""
    if problem.groups == 1:
        return plain_linear(x, matrix, bias)
    out = x.new_empty(len(x), problem.out_features)
    inputs, results = (each.unflatten(1, (problem.groups, -1)).transpose(0, 1) for each in (x, out))
    torch.bmm(inputs, matrix.view(problem.groups, -1, problem.in_features).mT, out=results)
    return out


def quantized_linear(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Makes [tokens, out_features] of [tokens, groups x in_features]. The weight may be in any format."""
    matrix = problem.format.decode(weight).to(problem.dtype)
    return grouped_linear(problem, x, matrix, bias).to(problem.out_dtype)


def by_group(problem: LinearProblem, x: Tensor) -> Tensor:
    """Gives each group of a token a row of its own."""
    return x if problem.groups == 1 else x.reshape(-1, problem.in_features)


def fp8_linear(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """The result of the FP8 routes: both sides are rounded to E4M3, and the rest is float32."""
    inputs = quantize(by_group(problem, x), problem.scheme).decode().reshape(len(x), -1)
    matrix = decode_through_fp8(problem.format, weight)
    return grouped_linear(problem, inputs, matrix, None if bias is None else bias.float()).to(
        problem.out_dtype
    )
