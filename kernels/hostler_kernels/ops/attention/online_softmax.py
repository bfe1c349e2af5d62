# SPDX-License-Identifier: Apache-2.0
"""The online softmax of the Triton attention kernels.

Scores are in base 2: the softmax scale includes log2(e), and so a log-sum-exp (LSE) is a base-2 logarithm.
"""

import math

import triton.language as tl

from hostler_kernels.runtime.jit import kernel

# The running maximum starts here. It is finite, so that a row that sees no key yields no NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@kernel()
def start_from_sinks(sinks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns (row_max, row_sum) of a softmax that has seen only the sink that each row points at.

    A row outside `mask` has seen nothing.
    """
    return tl.where(mask, tl.load(sinks, mask, 0) * _LOG2_E, LOWEST_SCORE), mask.to(tl.float32)


@kernel()
def online_softmax_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Folds a tile of scores, [rows, keys], times SCALE into a running softmax.

    Returns (probs, rescale, row_max, row_sum). `rescale`, [rows, 1], applies to all that was summed before.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    probs = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return probs, rescale[:, None], new_max, row_sum * rescale + tl.sum(probs, 1)
