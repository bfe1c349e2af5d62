# SPDX-License-Identifier: Apache-2.0
"""Seeded random weights, scaled so that tokens stay distinct and spread over the experts as real ones do."""

import zlib

import torch
from torch import Tensor

from hostler_api.models.weight import Weight
from hostler_engine.parallel import ParallelContext
from hostler_engine.weights.parameters import own_slice

_DEVIATION = 0.02


class DummyWeights:
    def __init__(self, layers: int) -> None:
        self._deviations = {"embedding": 1.0, "output": _DEVIATION * (2 * layers) ** -0.5}

    def read_into(self, target: Tensor, weight: Weight, parallel: ParallelContext) -> None:
        if weight.role == "norm":
            target.fill_(1)
            return
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(weight.name.encode()))
        deviation = self._deviations.get(weight.role, _DEVIATION)
        whole = target.new_empty(weight.shape).normal_(0, deviation, generator=generator)
        target.copy_(own_slice(whole, weight, parallel))

    def identity(self) -> str:
        return f"dummy, drawn by torch {torch.__version__}"
