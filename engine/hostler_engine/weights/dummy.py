# SPDX-License-Identifier: Apache-2.0
"""Seeded random weights, scaled so that tokens stay distinct and spread over the experts as real ones do."""

import zlib

import torch

from hostler_api.models import Decoder
from hostler_api.models.weight import Weight
from hostler_engine.weights.usual_format import usual_format
from hostler_kernels.draw import Draw
from hostler_kernels.formats import Packed, Plain, Published

_DEVIATION = 0.02


class DummyWeights:
    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._deviations = {"embedding": 1.0, "output": _DEVIATION * (2 * model.layers) ** -0.5}

    def format_of(self, weight: Weight) -> Published:
        quantization = self.model.usual_quantization(weight)
        return usual_format(quantization, weight) if quantization else Plain(torch.float32)

    def read(self, weight: Weight, place: torch.device, dtype: torch.dtype) -> Packed:
        if weight.role == "norm":
            return (torch.ones(weight.shape, device=place),)
        if weight.equals:
            return (torch.tensor(weight.equals, device=place),)
        if weight.distinct_below:
            scores = Draw(place, dtype, zlib.crc32(weight.name.encode())).normal(
                weight.shape[0], weight.distinct_below
            )
            return (scores.topk(weight.shape[1]).indices,)
        format = self.format_of(weight) if self.model.usual_quantization(weight) else Plain(dtype)
        draw = Draw(place, dtype, seed=zlib.crc32(weight.name.encode()))
        return format.random(draw, weight.shape, self._deviations.get(weight.role, _DEVIATION))

    def identity(self) -> str:
        return f"dummy, drawn by torch {torch.__version__}"
