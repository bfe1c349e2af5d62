# SPDX-License-Identifier: Apache-2.0
"""Steps as CUDA graphs: the shapes that are captured, how a step is padded to one, and their replay."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.draft_depths import DraftDepths
from hostler_api.prefill_graphs import StepSize, prefill_graphs, smallest_graph
from hostler_api.sizing import draft_graph_sizes
from hostler_engine.protocol.step import Chunk
from hostler_engine.worker.model_runner import ForwardOutput, ModelRunner
from hostler_engine.worker.request_state import plan_table
from hostler_engine.worker.transfer import upload
from hostler_kernels.runtime.batch import StepShape


class GraphShape(StepSize):
    """A captured step's size, with what the worker needs to run a step in it."""

    @property
    def step_shape(self) -> StepShape:
        return StepShape(
            tokens=self.num_tokens,
            num_decodes=self.num_decodes,
            longest=self.num_tokens if self.num_prefills else 1 + self.draft_depth,
            drafts=self.num_decodes * self.draft_depth,
            draft_depth=self.draft_depth,
        )

    def next_depths(self, depths: DraftDepths) -> tuple[int, ...]:
        return depths.graphed_next_depths(self.draft_depth, has_prefills=self.num_prefills > 0)

    def pad(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Returns the decodes and then the prefills, each padded with chunks of slot -1.

        The first padding prefill takes all of the spare tokens, and any after it are empty.
        """
        decodes, prefills = _split(chunks)
        decodes += [_padding(1 + self.draft_depth)] * (self.num_decodes - len(decodes))
        num_spare_tokens = self.num_prefill_tokens - sum(chunk.num_tokens for chunk in prefills)
        prefills += [_padding(num_spare_tokens), *[_padding(0)] * self.num_prefills]
        return decodes + prefills[: self.num_prefills]


def shapes_to_capture(depths: DraftDepths, max_tokens: int) -> tuple[list[GraphShape], list[GraphShape]]:
    """Returns the shapes that only decode, and those with prefills, for each depth that a step can pick."""
    decodes = [
        GraphShape(size * (1 + depth), num_decodes=size, num_prefills=0, draft_depth=depth)
        for depth in depths.choices
        for size in draft_graph_sizes(depths, depth, max_tokens)
    ]
    return decodes, [GraphShape(*graph) for graph in prefill_graphs(depths, max_tokens)]


def smallest_shape(
    sorted_shapes: Sequence[GraphShape], chunks: Sequence[Chunk], prefill_depths: Iterable[int] = (0,)
) -> GraphShape | None:
    """Returns the first shape that holds the step, or None if it has to run eagerly.

    The shape has the depth of the step's decodes. If there are none, `prefill_depths` are tried in turn.
    """
    decodes, prefills = _split(chunks)
    if any(chunk.num_drafts != decodes[0].num_drafts for chunk in decodes):
        return None
    for depth in (decodes[0].num_drafts,) if decodes else prefill_depths:
        shape = smallest_graph(
            sorted_shapes,
            depth,
            num_decodes=len(decodes),
            num_prefills=len(prefills),
            num_prefill_tokens=sum(chunk.num_tokens for chunk in prefills),
        )
        if shape is not None:
            return shape
    return None


def _split(chunks: Sequence[Chunk]) -> tuple[list[Chunk], list[Chunk]]:
    return [chunk for chunk in chunks if chunk.is_decode], [chunk for chunk in chunks if not chunk.is_decode]


def _padding(num_tokens: int) -> Chunk:
    return Chunk(slot=-1, position=0, num_tokens=num_tokens, samples=False)


class SharedOutputs:
    """Buffers in which all graphs with prefills leave their [num_tokens, ...] outputs.

    A step has used its own before the next replay, so no graph needs to keep a copy.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._buffers: dict[int | str, Tensor] = {}

    def hold(self, output: ForwardOutput) -> ForwardOutput:
        """Returns the output with those tensors in the buffers. A capture must not be the first call."""
        for_next_stage = [self._copy(index, tensor) for index, tensor in enumerate(output.for_next_stage)]
        draft_input = output.draft_input
        if draft_input is not None:
            draft_input = draft_input._replace(hidden=self._copy("hidden", draft_input.hidden))
        return output._replace(for_next_stage=for_next_stage, draft_input=draft_input)

    def _copy(self, key: int | str, tensor: Tensor) -> Tensor:
        if key not in self._buffers:
            self._buffers[key] = tensor.new_empty(self._max_tokens, *tensor.shape[1:])
        return self._buffers[key][: len(tensor)].copy_(tensor)


class _Captured(NamedTuple):
    """A shape's graphs, and the tensors that their replays write."""

    forward: torch.cuda.CUDAGraph
    forward_output: ForwardOutput
    finishes: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]]  # by the depth that they make drafts for


class StepGraphs:
    """For each shape, a graph of the runner's `forward` and one of its `finish` for each next depth.

    The host can act between the two halves, and may run `finish` eagerly in place of its graph.
    """

    def __init__(self, runner: ModelRunner, shapes: Sequence[GraphShape]) -> None:
        self.shapes = sorted(shapes)
        self._runner = runner
        self._shared = SharedOutputs(
            max((each.num_tokens for each in shapes if each.num_prefills), default=0)
        )
        pool = torch.cuda.graph_pool_handle() if shapes else None
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        self._captured = {shape: self._capture(shape, pool) for shape in reversed(self.shapes)}

    def forward(self, shape: GraphShape) -> ForwardOutput:
        self._captured[shape].forward.replay()
        return self._captured[shape].forward_output

    def finish(self, shape: GraphShape, next_depth: int) -> Tensor:
        graph, sampled = self._captured[shape].finishes[next_depth]
        graph.replay()
        return sampled

    def _capture(self, shape: GraphShape, pool: "torch.cuda._POOL_HANDLE | None") -> _Captured:
        runner = self._runner
        chunks = shape.pad([])
        num_chunks = len(chunks)
        upload(runner.plan[:num_chunks], plan_table(chunks))
        step_shape = shape.step_shape

        def run_forward() -> ForwardOutput:
            output = runner.forward(num_chunks, step_shape)
            return self._shared.hold(output) if shape.num_prefills else output

        # Libraries set themselves up at first use, which a capture forbids.
        next_depths = shape.next_depths(runner.draft_depths)
        runner.finish(num_chunks, step_shape, run_forward(), next_depths[-1])

        forward = torch.cuda.CUDAGraph()
        with torch.cuda.graph(forward, pool, capture_error_mode="thread_local"):
            forward_output = run_forward()
        finishes = {}
        for depth in next_depths:
            finish = torch.cuda.CUDAGraph()
            with torch.cuda.graph(finish, pool, capture_error_mode="thread_local"):
                finishes[depth] = finish, runner.finish(num_chunks, step_shape, forward_output, depth)
        forward.replay()  # a graph's first launch uploads it
        for finish, _ in finishes.values():
            finish.replay()
        return _Captured(forward, forward_output, finishes)
