# SPDX-License-Identifier: Apache-2.0
"""Decode steps as CUDA graphs, one for each batch size."""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

from hostler_engine.runner.phases import Phases
from hostler_engine.runner.transfer import upload
from hostler_kernels.step.problem import StepShape


def graph_sizes(max_chunks: int) -> list[int]:
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, max_chunks, 128))
    return [*(size for size in sizes if size < max_chunks), max_chunks]


def padding(first: int, last: int, depth: int = 0) -> list[list[int]]:
    """Plan entries that fill a batch up to a graph's size."""
    return [[-1, place * (1 + depth), 1 + depth, False, False] for place in range(first, last)]


def _decoding(chunks: int, depth: int) -> StepShape:
    return StepShape(chunks * (1 + depth), chunks, 1 + depth, chunks * depth)


class DecodeGraphs:
    """Each size also has its forward pass alone, for steps that need the host before they commit."""

    def __init__(self, phases: Phases, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self._whole: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._forward: dict[int, tuple[torch.cuda.CUDAGraph, object]] = {}
        self._phases = phases
        pool = torch.cuda.graph_pool_handle() if sizes else None
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(sizes):
            shape = _decoding(size, phases.depth)
            upload(phases.plan[:size], padding(0, size, phases.depth))
            phases.forward(size, shape)  # cuBLAS loads its kernels at first use, which a capture forbids
            phases.finish(size, phases.sample)
            whole, forward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(whole, pool, capture_error_mode="thread_local"):
                phases.forward(size, shape)
                sampled = phases.finish(size, phases.sample)
            with torch.cuda.graph(forward, pool, capture_error_mode="thread_local"):
                phases.forward(size, shape)
            self._whole[size], self._forward[size] = (whole, sampled), (forward, phases.pending)
            whole.replay()  # a graph's first launch uploads it
            forward.replay()

    def serves(self, chunks: int, shape: StepShape) -> bool:
        return bool(self.sizes) and shape == _decoding(chunks, self._phases.depth)

    def size_for(self, chunks: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, chunks)]

    def step(self, size: int) -> Tensor:
        graph, sampled = self._whole[size]
        graph.replay()
        return sampled

    def forward(self, size: int) -> None:
        graph, self._phases.pending = self._forward[size]
        graph.replay()
