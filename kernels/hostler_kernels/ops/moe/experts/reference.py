# SPDX-License-Identifier: Apache-2.0
"""The routed experts of a mixture of experts (MoE): the weighted sum of each token's top-k.

An assignment is one token with one of its experts.
Its index is token x top_k + the expert's index in the top-k.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from hostler_kernels.activation import SILU, Activation
from hostler_kernels.formats.activation_scheme import ActivationScheme
from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.formats.fp8_activations import quantize
from hostler_kernels.formats.fp8_weights import decode_through_fp8, served_scheme
from hostler_kernels.ops.activation.reference import ActivationProblem, activation
from hostler_kernels.ops.linear.reference import plain_linear
from hostler_kernels.runtime.rounding import next_power_of_two
from hostler_kernels.runtime.routes import Problem

UNSORTED_MAX_TOKENS = 16  # experts.unsorted holds every token in one tile


@dataclass(frozen=True)
class ExpertsProblem(Problem):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int  # on this rank
    format: Format
    activation: Activation = SILU
    has_gate_up_bias: bool = False
    has_down_bias: bool = False  # of several ranks, only one adds it
    hidden_padding: int = 0  # the last of `hidden_size`, which the weights have as zeros and the tokens lack
    down_format: Format | None = None  # if it differs from `format`
    activations: ActivationScheme | None = None  # set where the checkpoint's recipe rounds the inputs to FP8

    @property
    def formats(self) -> tuple[Format, Format]:
        """Those of gate-up and of down."""
        return self.format, self.down_format or self.format

    @property
    def activation_problem(self) -> ActivationProblem:
        return ActivationProblem(self.device, self.dtype, self.intermediate_size, self.activation)

    @cached_property
    def schemes(self) -> tuple[ActivationScheme, ...]:
        """How the FP8 routes round the inputs of gate-up and of down."""
        return tuple(served_scheme(format, self.activations) for format in self.formats)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.num_experts, self.top_k, self.hidden_size, self.intermediate_size

    def assignments_per_expert(self, num_tokens: int) -> float:
        """The mean that tiles are chosen by. It rounds the tokens up, so that few sizes compile anew."""
        return next_power_of_two(num_tokens) * self.top_k / self.num_experts


def padded_inputs(problem: ExpertsProblem, x: Tensor) -> Tensor:
    return pad(x, (0, problem.hidden_padding)) if problem.hidden_padding else x


def experts(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, hidden size less its padding], as `x` is.

    topk_ids      [tokens, top_k] in int32
    topk_weights  [tokens, top_k] in float32
    gate_up       [experts, 2 x intermediate size, hidden size], gates first
    down          [experts, hidden size, intermediate size]
    gate_up_bias  [experts, 2 x intermediate size]
    down_bias     [experts, hidden size]
    """

    def project(inputs: Tensor, format: Format, packed: Packed, bias: Tensor | None, expert: int) -> Tensor:
        matrix = format.decode(tuple(field[expert] for field in packed)).to(problem.dtype)
        return plain_linear(inputs, matrix, None if bias is None else bias[expert])

    up_format, down_format = problem.formats
    width = x.shape[1]
    x = padded_inputs(problem, x)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        intermediate = activation(
            problem.activation_problem, project(x[tokens], up_format, gate_up, gate_up_bias, expert)
        )
        results = project(intermediate, down_format, down, down_bias, expert)
        out[tokens] += results * topk_weights[tokens, choices, None]
    return out[:, :width].to(problem.dtype).contiguous()


def fp8_project_up(
    problem: ExpertsProblem, x: Tensor, topk_ids: Tensor, gate_up: Packed, bias: Tensor | None
) -> Tensor:
    """The FP8 routes' first stage. Returns [assignments, 2 x intermediate size]."""
    inputs = quantize(padded_inputs(problem, x), problem.schemes[0]).decode()
    return _fp8_project(inputs, topk_ids, problem.format, gate_up, bias).to(problem.dtype)


def fp8_project_down(
    problem: ExpertsProblem,
    intermediate: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    down: Packed,
    bias: Tensor | None,
) -> Tensor:
    """Their last stage, from the activation's [assignments, intermediate size] to the result of `experts`."""
    inputs = quantize(intermediate, problem.schemes[1]).decode()
    results = _fp8_project(inputs, topk_ids, problem.formats[1], down, bias).view(*topk_ids.shape, -1)
    out = results.mul_(topk_weights[..., None]).sum(1)
    return out[:, : problem.hidden_size - problem.hidden_padding].to(problem.dtype).contiguous()


def _fp8_project(
    inputs: Tensor, topk_ids: Tensor, format: Format, packed: Packed, bias: Tensor | None
) -> Tensor:
    """Returns [assignments, outputs] in float32. `inputs` has a row for each token or for each assignment."""
    fan_out = topk_ids.numel() // len(inputs)
    out = inputs.new_empty(topk_ids.numel(), packed[0].shape[1])
    for expert in topk_ids.unique().tolist():
        (assignments,) = torch.where(topk_ids.flatten() == expert)
        matrix = decode_through_fp8(format, tuple(field[expert] for field in packed))
        own_bias = None if bias is None else bias[expert].float()
        out[assignments] = plain_linear(inputs[assignments // fan_out], matrix, own_bias)
    return out
