# SPDX-License-Identifier: Apache-2.0
"""The indexer's exact top-k by radix select. The kernel is `radix_topk.cu`."""

from torch import Tensor

from hostler_kernels.ops.attention.indexer.reference import TopKProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program


def radix_threads(top_k: int) -> int:
    return 64 if top_k < 64 else 1024


def index_topk(
    problem: TopKProblem,
    scores: Tensor,
    block_table: Tensor,
    requests: Tensor,
    visible: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    slots = visible.new_empty(len(scores), problem.top_k) if out is None else out
    program = Program.of(
        "ops/attention/indexer/radix_topk.cu",
        threads=radix_threads(problem.top_k),
        TOP_K=problem.top_k,
        PAGE_SIZE=problem.page_size,
    )
    launch_program(
        program,
        (len(scores),),
        problem.device,
        scores[0],
        block_table[0],
        requests,
        visible,
        slots,
        scores.stride(0),
        block_table.stride(0),
    )
    return slots
