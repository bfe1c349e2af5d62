# SPDX-License-Identifier: Apache-2.0
"""What layers are built from."""

from dataclasses import dataclass

import torch

from hostler_engine.parallel import ParallelContext
from hostler_engine.weights.parameters import Parameters
from hostler_kernels.device import Device
from hostler_kernels.library import Library


@dataclass(frozen=True, kw_only=True)
class Workshop:
    device: Device
    dtype: torch.dtype
    library: Library
    parameters: Parameters
    parallel: ParallelContext
    block_size: int
    max_length: int
    max_tokens: int  # in one step
    max_chunks: int
