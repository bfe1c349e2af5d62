# SPDX-License-Identifier: Apache-2.0
"""An exact top-k, a block to a token."""

from torch import Tensor

from hostler_kernels import cuda
from hostler_kernels.indexer import ChoiceProblem


def choose(
    problem: ChoiceProblem, scores: Tensor, page_table: Tensor, rows: Tensor, visible: Tensor
) -> Tensor:
    slots, threads = visible.new_empty(len(scores), problem.count), 64 if problem.count < 64 else 1024
    program = cuda.Program.of("indexer/choose_best.cu", threads, COUNT=problem.count, PAGE=problem.entries)
    tensors, strides = (
        (scores[0], page_table[0], rows, visible, slots),
        (scores.stride(0), page_table.stride(0)),
    )
    cuda.launch(program, (len(scores),), problem.device, *tensors, *strides)
    return slots
