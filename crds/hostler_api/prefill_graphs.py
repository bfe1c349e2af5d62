# SPDX-License-Identifier: Apache-2.0
"""The sizes of the graphs for steps with prefills. The engine and `hostler plan` share them.

Each costs time and memory at start, so they are close together only where steps can have any size. Steps of
over SMALL_TOKENS beside decodes cannot: the scheduler fills a graph with those.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from hostler_api.draft_depths import DraftDepths

GRAPHED_TOKENS = 4096  # A larger step runs for longer than it takes to launch.
SMALL_TOKENS = 1024  # Up to here a launch takes so much longer than the step that any padding pays.
FEW_PREFILLS = 4  # The last prefill chunk of a graph is always padding.
_MAX_PADDING = 1 / 6  # of a large step's prefill; more would cost about what an eager launch does
_MANY_PREFILLS = 8
_FEW_DECODES = 8
_SOME_DECODES = 64
_SHORT_ALONE = (64, 128)  # Padding decodes would push these past the rows of the quickest products.
_LARGE_ALONE = (1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096)
_LARGE_BESIDE_FEW = (1536, 2048, 3072, 4096)
_LARGE_BESIDE_SOME = (1536, 2048)


class StepSize(NamedTuple):
    """The size of a captured step. Sizes sort by their number of tokens."""

    num_tokens: int
    num_decodes: int  # each with all of its drafts
    num_prefills: int  # the chunks that share the other tokens
    draft_depth: int

    @property
    def num_prefill_tokens(self) -> int:
        return self.num_tokens - self.num_decodes * (1 + self.draft_depth)


Size = TypeVar("Size", bound=StepSize)


def smallest_graph(
    sorted_graphs: Iterable[Size], depth: int, *, num_decodes: int, num_prefills: int, num_prefill_tokens: int
) -> Size | None:
    """Returns the first graph of that depth which holds the step, or None if it has to run eagerly."""
    for graph in sorted_graphs:
        if graph.draft_depth != depth or graph.num_decodes < num_decodes:
            continue
        # A step with prefills must leave one chunk free for the spare tokens.
        holds_prefills = num_prefills < graph.num_prefills if num_prefills else not graph.num_prefills
        if holds_prefills and num_prefill_tokens <= graph.num_prefill_tokens:
            is_wasteful = graph.num_prefill_tokens > (1 + _MAX_PADDING) * num_prefill_tokens
            return None if graph.num_tokens > SMALL_TOKENS and is_wasteful else graph
    return None


def prefill_graphs(depths: DraftDepths, max_tokens: int) -> list[StepSize]:
    """Returns the graphs of every depth, in ascending order. Prefills alone run at the deepest."""
    graphs = set()
    for depth in depths.beside_prefills:
        runs_alone = depth == depths.beside_prefills[-1]
        max_sequences = depths.max_sequences(depth)
        for num_decodes, sizes in _sizes_by_decodes(max_sequences, max_tokens, runs_alone=runs_alone):
            num_prefills = _num_prefills(num_decodes, max_sequences)
            least = (num_decodes + num_prefills) * (1 + depth)
            fitting = (size for size in sizes if least < size <= max_tokens)
            graphs |= {StepSize(size, num_decodes, num_prefills, depth) for size in fitting}
    return sorted(graphs)


def spare_chunks(max_sequences: int) -> int:
    """Returns by how many a graph's chunks, with its padding, can outnumber the sequences."""
    return _num_prefills(max_sequences - 1, max_sequences) - 1


def _sizes_by_decodes(
    max_sequences: int, max_tokens: int, *, runs_alone: bool
) -> list[tuple[int, list[int]]]:
    """Decode attention's splits depend on the number of decodes, so steps with few get their own graphs."""
    most = max_sequences - 1
    few = min(most, _FEW_DECODES)
    some = most if most < 3 * _SOME_DECODES // 2 else _SOME_DECODES
    fine = list(range(128, SMALL_TOKENS + 1, 128))
    coarse = fine[1::2]
    whole_chunk = min(max_tokens, GRAPHED_TOKENS)
    return [
        (0, [*_SHORT_ALONE, *_LARGE_ALONE, whole_chunk] if runs_alone else []),
        (few, [*fine, *_LARGE_BESIDE_FEW, whole_chunk]),
        (some, [*coarse, *_LARGE_BESIDE_SOME]),
        (most, coarse),
    ]


def _num_prefills(num_decodes: int, max_sequences: int) -> int:
    return _MANY_PREFILLS if num_decodes > _FEW_DECODES else min(FEW_PREFILLS, max_sequences + 1)
