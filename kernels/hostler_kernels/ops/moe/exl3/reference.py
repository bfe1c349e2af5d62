# SPDX-License-Identifier: Apache-2.0
"""Routed experts in EXL3. Gate, up and down are separate matrices, and each expert has its own bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.activation import SILU, Activation
from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import MixedEXL3
from hostler_kernels.formats.weight_layout import padded
from hostler_kernels.ops.activation.reference import activate
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.routes import Problem

# The assignments in one tile of the routes' GEMMs.
DECODE_TILE_M = 8
SERIAL_TILE_M = 64
PIPELINED_TILE_M = 96  # the most whose sums fit, where the producers keep their registers


@dataclass(frozen=True)
class EXL3ExpertsProblem(Problem):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int  # on this rank
    formats: tuple[MixedEXL3, ...]  # of gate, up and down
    decode_window: int  # the most tokens that the decode route serves
    arena_rows: int  # the tokens whose scratch memory the arena holds at once
    arena: Arena
    activation: Activation = SILU
    has_gate_up_bias: bool = False
    has_down_bias: bool = False  # of several ranks, only one adds it

    @property
    def slices(self) -> int:
        """The number of whole EXL3 matrices that an expert's intermediate axis is stored as."""
        return self.formats[0].slices((self.intermediate_size, self.hidden_size))

    @property
    def padded_sizes(self) -> tuple[int, int]:
        """The hidden size and the intermediate size of one slice, as the trellises have them."""
        return padded(self.hidden_size), padded(self.intermediate_size // self.slices)


def exl3_experts(
    problem: EXL3ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate: Packed,
    up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, hidden size], as `x` is. The routing and the biases are those of `experts`."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        slices = (
            format.unstack(packed, expert)
            for format, packed in zip(problem.formats, (gate, up, down), strict=True)
        )
        weights = topk_weights[tokens, choices, None]
        for index, ((gate_format, gate_slice), (up_format, up_slice), (down_format, down_slice)) in enumerate(
            zip(*slices, strict=True)
        ):
            gates = gate_format.multiply(x[tokens], gate_slice)
            ups = up_format.multiply(x[tokens], up_slice)
            if gate_up_bias is not None:
                gate_bias, up_bias = gate_up_bias[expert].view(2, problem.slices, -1)[:, index]
                gates += gate_bias
                ups += up_bias
            out[tokens] += (
                down_format.multiply(activate(gates, ups, problem.activation), down_slice) * weights
            )
        if down_bias is not None:
            out[tokens] += down_bias[expert] * weights
    return out.to(problem.dtype)
