# SPDX-License-Identifier: Apache-2.0
"""A rank's place among those that share a model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ParallelContext:
    """The default is a rank alone."""

    rank: int = 0
    ranks: int = 1
    sum: Callable[[Tensor], Tensor] = lambda share: share  # of every rank's share
