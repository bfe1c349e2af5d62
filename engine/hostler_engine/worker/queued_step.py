# SPDX-License-Identifier: Apache-2.0
"""A submitted step: its chunks in the device's order, and the tokens and logprobs that will come back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from msgspec import structs
from torch import Tensor

from hostler_api.draft_depths import DraftDepths
from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.protocol.step import ChunkOutput, RequestStart, StepPlan
from hostler_engine.worker.graphs import GraphShape, smallest_shape
from hostler_engine.worker.transfer import download, upload
from hostler_kernels.runtime.batch import NO_TOKEN, NOT_YIELDED, StepShape

_LOGPROB_OF_IMPOSSIBLE = -9999.0  # JSON has no infinity


class LogprobsTensors(NamedTuple):
    """The log-probabilities of given tokens. They are on the host, and readable once the step has ended."""

    tokens: Tensor  # [num_tokens]
    logprobs: Tensor  # [num_tokens]
    ranks: Tensor  # [num_tokens]; 1 is the likeliest
    top_logprobs: Tensor  # [num_tokens, num_top]
    top_tokens: Tensor  # [num_tokens, num_top]

    @classmethod
    def compute(cls, logits: Tensor, tokens: Tensor, num_top: int) -> Self:
        """Takes [num_tokens, vocab_size] logits, and the [num_tokens] tokens to look up in them."""
        logprobs = logits.log_softmax(-1).nan_to_num_(_LOGPROB_OF_IMPOSSIBLE, neginf=_LOGPROB_OF_IMPOSSIBLE)
        selected = logprobs.gather(-1, tokens[:, None].long().clamp(min=0))
        ranks = (logprobs > selected).sum(-1) + 1
        top = logprobs.topk(min(num_top, logits.shape[1]))
        return cls(
            tokens=download(tokens.clone()),
            logprobs=download(selected[:, 0]),
            ranks=download(ranks),
            top_logprobs=download(top.values),
            top_tokens=download(top.indices),
        )

    def to_list(self) -> list[TokenLogprobs]:
        columns = (tensor.tolist() for tensor in self)
        return [
            TokenLogprobs(token, logprob, rank, list(zip(top_tokens, top_logprobs, strict=True)))
            for token, logprob, rank, top_logprobs, top_tokens in zip(*columns, strict=True)
        ]


class Sampled(NamedTuple):
    """A step's tokens, on their way to the host."""

    tokens: Tensor  # as `ModelRunner.finish` returns them
    copied: torch.Event | None  # None on a CPU, where they have arrived already


class QueuedStep:
    def __init__(
        self,
        plan: StepPlan,
        starts: Mapping[int, RequestStart],
        graph_shapes: Sequence[GraphShape],
        depths: DraftDepths,
    ) -> None:
        """Pads the step to the smallest of the sorted `graph_shapes` that holds it. `starts` are by slot."""
        chunks = plan.chunks
        self.next_depth = depths.most if plan.next_draft_depth is None else plan.next_draft_depth
        # By slot, the alternatives to report beside its new tokens, and beside this chunk's prompt tokens.
        self.num_logprobs: dict[int, int] = {}
        self.num_prompt_logprobs: dict[int, int] = {}
        for chunk in chunks:
            start = starts[chunk.slot]
            if chunk.samples and start.sampling.logprobs is not None:
                self.num_logprobs[chunk.slot] = start.sampling.logprobs
            if start.sampling.prompt_logprobs is not None and chunk.position + 1 < start.prompt_length:
                self.num_prompt_logprobs[chunk.slot] = start.sampling.prompt_logprobs

        self._planned_chunks = chunks
        # Up to the last real token. These pass between pipeline stages.
        self.num_tokens = sum(chunk.num_tokens for chunk in chunks)
        # A graph does not keep every token's features, which prompt logprobs need.
        shapes = () if self.num_prompt_logprobs else graph_shapes
        prefill_depths = depths.beside_prefills
        if self.next_depth > depths.least:  # only the deepest's graph makes enough drafts
            prefill_depths = prefill_depths[::-1]
        self.graph = smallest_shape(shapes, chunks, prefill_depths)
        if self.graph is not None:
            self.chunks = self.graph.pad(chunks)
            self.shape = self.graph.step_shape
            if self.graph.num_prefills:  # The padding of its decodes lies before them.
                self.num_tokens += sum(
                    chunk.num_tokens for chunk in self.chunks[: self.graph.num_decodes] if chunk.slot < 0
                )
        else:
            self.chunks = sorted(chunks, key=lambda chunk: not chunk.is_decode)
            self.shape = StepShape(
                tokens=self.num_tokens,
                num_decodes=sum(chunk.is_decode for chunk in chunks),
                longest=max(chunk.num_tokens for chunk in chunks),
                drafts=sum(chunk.num_drafts for chunk in chunks),
                draft_depth=max(chunk.num_drafts for chunk in chunks),
            )
        # The depth that its graph makes drafts for. None has enough if the draft layer is to go deeper.
        self.graphed_next_depth: int | None = None
        if self.graph is not None:
            for depth in self.graph.next_depths(depths):
                if depths.num_made(depth) >= depths.num_made(self.next_depth):
                    self.graphed_next_depth = depth
                    break

        # The results, which are added as their work is queued on the device.
        self._logprobs: LogprobsTensors | None = None
        self._first_logprob: dict[int, int] = {}  # by slot, its first round's index in those
        self.prompt_logprobs: dict[int, list[LogprobsTensors]] = {}  # by slot
        self.sampled: Sampled | None = None

    def compute_logprobs(self, logits: Tensor, sampled: Tensor) -> None:
        """Queues the logprobs of the chunks that ask for them, from what the step's two halves have left.

        `logits` starts with [num_chunks x rounds, vocab_size], and `sampled` is as `finish` returns it.
        """
        logit_rows: list[int] = []
        token_indices: list[int] = []
        for index, chunk in enumerate(self.chunks):
            if chunk.slot in self.num_logprobs:
                self._first_logprob[chunk.slot] = len(logit_rows)
                for round_number in range(1 + chunk.num_drafts):
                    logit_rows.append(index * (1 + self.shape.draft_depth) + round_number)
                    token_indices.append(index * sampled.shape[1] + round_number)
        indices = sampled.new_empty(2, len(logit_rows))
        upload(indices, [logit_rows, token_indices])
        self._logprobs = LogprobsTensors.compute(
            logits.index_select(0, indices[0]),
            sampled.flatten().index_select(0, indices[1]),
            num_top=max(self.num_logprobs.values()),
        )

    def outputs(self) -> list[ChunkOutput]:
        """Waits for the step to end, and returns each chunk's output in the plan's order."""
        assert self.sampled is not None, "a masked step must be sampled before it is collected"
        if self.sampled.copied is not None:
            self.sampled.copied.synchronize()
        rows = self.sampled.tokens.tolist()
        num_rounds = 1 + self.shape.draft_depth  # each row has a token for each round, and then the drafts
        all_logprobs = self._logprobs.to_list() if self._logprobs is not None else []
        index_of_slot = {chunk.slot: index for index, chunk in enumerate(self.chunks)}

        outputs = []
        for chunk in self._planned_chunks:
            index = index_of_slot[chunk.slot]
            tokens = [token for token in rows[index][:num_rounds] if chunk.samples and token != NOT_YIELDED]
            logprobs = []
            if (first := self._first_logprob.get(chunk.slot)) is not None:
                num_top = self.num_logprobs[chunk.slot]
                entries = all_logprobs[first : first + len(tokens)]
                logprobs = [structs.replace(entry, top=entry.top[:num_top]) for entry in entries]
            prompt_parts = self.prompt_logprobs.get(chunk.slot, ())
            output = ChunkOutput(
                slot=chunk.slot,
                tokens=[max(0, token) for token in tokens],
                logprobs=logprobs,
                prompt_logprobs=[entry for part in prompt_parts for entry in part.to_list()],
                broken=NO_TOKEN in tokens,
                drafts=rows[index][num_rounds:],
            )
            outputs.append(output)
        return outputs
