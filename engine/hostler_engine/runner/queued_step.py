# SPDX-License-Identifier: Apache-2.0
"""A submitted step: its plan in the device's order, and what will come back."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from msgspec import structs
from torch import Tensor

from hostler_engine.protocol.step import Chunk, RowOutput, RowStart
from hostler_engine.runner.logprobs import Scored
from hostler_kernels.rows import NO_TOKEN
from hostler_kernels.step.problem import StepShape


class QueuedStep:
    sampled: Tensor  # on the host

    def __init__(self, chunks: Sequence[Chunk], starts: Mapping[int, RowStart]) -> None:
        self._planned = chunks
        self.chunks = sorted(chunks, key=lambda chunk: chunk.count > 1)
        counts = [chunk.count for chunk in self.chunks]
        self.shape = StepShape(sum(counts), counts.count(1), max(counts))
        self.firsts = list(itertools.accumulate(counts[:-1], initial=0))
        # Alternatives that each row asked for, beside its new token and beside this chunk's prompt tokens.
        self.logprobs: dict[int, int] = {}
        self.prompt_logprobs: dict[int, int] = {}
        for chunk in chunks:
            start = starts[chunk.row]
            if chunk.samples and start.sampling.logprobs is not None:
                self.logprobs[chunk.row] = start.sampling.logprobs
            if chunk.position + 1 < start.prompt_length and start.sampling.prompt_logprobs is not None:
                self.prompt_logprobs[chunk.row] = start.sampling.prompt_logprobs
        self.scored: Scored | None = None
        self.scored_prompts: dict[int, list[Scored]] = {}
        self.ended: torch.Event | None = None

    def table(self, masked_rows: Collection[int] = ()) -> list[list[int]]:
        return [
            [chunk.row, first, chunk.count, chunk.samples, chunk.row in masked_rows]
            for chunk, first in zip(self.chunks, self.firsts, strict=True)
        ]

    def outputs(self) -> list[RowOutput]:
        """Waits for the step to end."""
        if self.ended is not None:
            self.ended.synchronize()
        places = {chunk.row: place for place, chunk in enumerate(self.chunks)}
        tokens, scored = self.sampled.tolist(), self.scored.read() if self.scored else []
        outputs = []
        for chunk in self._planned:
            row, place, logprobs = chunk.row, places[chunk.row], []
            if row in self.logprobs:
                logprobs.append(structs.replace(scored[place], top=scored[place].top[: self.logprobs[row]]))
            prompt = [entry for part in self.scored_prompts.get(row, ()) for entry in part.read()]
            new = [max(0, tokens[place])] if chunk.samples else []
            outputs.append(RowOutput(row, new, logprobs, prompt, chunk.samples and tokens[place] == NO_TOKEN))
        return outputs
