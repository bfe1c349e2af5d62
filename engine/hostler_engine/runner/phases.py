# SPDX-License-Identifier: Apache-2.0
"""A step as functions of tensors that never move: forward, sample, commit."""

import torch
from torch import Tensor

from hostler_api.models import Decoder
from hostler_engine.models.decoder import DecoderModel
from hostler_engine.models.workshop import Workshop
from hostler_kernels.rows import PLAN_WIDTH, Rows
from hostler_kernels.sampling import SAMPLING
from hostler_kernels.step import COMMIT, GATHER
from hostler_kernels.step.problem import StepProblem, StepShape


class Phases:
    """Each phase works on the first `chunks` entries of `plan`. Only commit advances a row."""

    def __init__(self, shop: Workshop, description: Decoder, max_sequences: int) -> None:
        place, vocab_size = shop.device.place, description.vocab_size
        self.model = DecoderModel(shop, description, range(description.layers))
        self.rows = Rows.allocate(max_sequences, shop.max_length, shop.block_size, vocab_size, place)
        self.plan = torch.zeros(shop.max_chunks, PLAN_WIDTH, dtype=torch.int32, device=place)
        self.logits = torch.zeros(shop.max_chunks, vocab_size, device=place)
        self.caches: tuple[Tensor, ...] = ()  # one for each layer
        problem = StepProblem(shop.device, shop.dtype, shop.block_size, vocab_size)
        self._gather = shop.library.bind(GATHER, problem, shop.max_chunks)
        self._sample = shop.library.bind(SAMPLING, problem, shop.max_chunks)
        self._commit = shop.library.bind(COMMIT, problem, shop.max_chunks)

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.rows, self.plan, self.logits))

    def forward(self, chunks: int, shape: StepShape) -> Tensor:
        """Leaves each chunk's last logits in `logits`, and returns every token's features."""
        batch = self._gather(self.plan[:chunks], self.rows, shape)
        features = self.model.features(self.model(self.model.embed(batch.tokens), batch, self.caches))
        last = features if shape.longest == 1 else features.index_select(0, batch.last)
        self.model.logits(last, out=self.logits[:chunks])
        return features

    def sample(self, chunks: int) -> Tensor:
        sampled: Tensor = self._sample(self.logits[:chunks], self.plan[:chunks], self.rows)
        return sampled

    def commit(self, chunks: int, sampled: Tensor) -> None:
        self._commit(self.plan[:chunks], self.rows, sampled)
