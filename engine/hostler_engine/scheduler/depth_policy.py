# SPDX-License-Identifier: Apache-2.0
"""Chooses how many drafts a step verifies: the depth that promises the most tokens for its time.

The tokens follow from each sequence's recent acceptance, and the time from recent steps of the same size.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median_low

from hostler_api.draft_depths import DraftDepths
from hostler_api.sizing import decode_graph_sizes

_MIN_TIMINGS = 3  # so that their median outlasts one pause
_KEPT_TIMINGS = 5
_LEAST_COST_OF_DRAFT = 0.02  # of a step; a depth that has not been timed is assumed to add only this much
_SWITCHING_MARGIN = 1.03
# In prose, lookup is right for a few tokens by chance, and no longer once a step can act on that.
_LOOKUP_ALONE_DISCOUNT = 1.2
# The last steps of each period try a neighbouring depth, whose cost or acceptance may have changed.
_PROBE_PERIOD = 512
_PROBE_STEPS = 5
_LEAST_GAIN = 1.1  # in tokens, for which a deeper step is worth a probe
_SEQUENCES_PER_STEP = 8  # a larger batch is weighed only now and then, since its mean moves slowly
_IDLE_WEIGHING_STEPS = 32  # while no draft is right, only new timings could speak for drafts


class _HitRate:
    """The chance that a draft is right if those before it were. Old steps count for less and less."""

    __slots__ = ("_decay", "_hits", "_misses")

    def __init__(self, hits: float, misses: float, decay: float) -> None:
        self._hits = hits
        self._misses = misses
        self._decay = decay

    @property
    def chance(self) -> float:
        return self._hits / (self._hits + self._misses + 0.5)  # a few hits are not yet certainty

    def add(self, hits: int, misses: int) -> None:
        if hits or misses:
            self._hits = self._decay * self._hits + hits
            self._misses = self._decay * self._misses + misses


class Acceptance:
    """How often one sequence's drafts have been right, those of the draft layer and those of lookup."""

    __slots__ = ("_layer", "_lookup")

    def __init__(self) -> None:
        # A draft layer is steady, and only drafting shows how good it is. So it starts with credit.
        self._layer = _HitRate(hits=3, misses=1, decay=0.95)
        # Copying starts and stops abruptly, and lookup's drafts are scored even where no step verifies them.
        self._lookup = _HitRate(hits=0, misses=1, decay=0.8)

    def score(self, drafts: Sequence[int], tokens: Sequence[int], layer_depth: int) -> int:
        """Returns how many of the drafts before a step were its tokens. The first few are the layer's."""
        hits = 0
        missed = False
        for draft, token in zip(drafts, tokens, strict=False):
            if missed := draft != token:
                break
            hits += 1
        if hits < layer_depth:
            self._layer.add(hits, missed)
        else:
            if layer_depth:
                self._layer.add(layer_depth, 0)
            self._lookup.add(hits - layer_depth, missed)
        return hits

    @property
    def chances(self) -> tuple[float, float]:
        return self._layer.chance, self._lookup.chance


def _expected_tokens(chances: Sequence[tuple[float, float]], depth: int, layer_depth: int) -> float:
    """Returns what a step of that depth should yield, for sequences with these `Acceptance.chances`."""
    by_layer = min(depth, layer_depth)
    by_lookup = depth - by_layer
    tokens = 0.0
    for layer, lookup in chances:
        all_right = layer**by_layer
        tokens += (1 - all_right * layer) / (1 - layer)
        if by_lookup:
            tokens += all_right * lookup * (1 - lookup**by_lookup) / (1 - lookup)
    return tokens / _LOOKUP_ALONE_DISCOUNT if by_lookup and not by_layer else tokens


class DepthPolicy:
    def __init__(self, depths: DraftDepths) -> None:
        self._depths = depths
        sizes = decode_graph_sizes(depths.max_chunks)
        # By the number of sequences, that of the graph which runs them.
        self._size_of = [next(size for size in sizes if size >= count) for count in range(sizes[-1] + 1)]
        self._timings: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)  # by size and depth
        self._num_steps = 0
        self._best = depths.least
        self._weighed_size = 0
        self._weighed_at = 0
        self._has_news = False
        self._could_deepen = True

    def step_ended(self, *, had_right_drafts: bool) -> None:
        self._num_steps += 1
        self._has_news |= had_right_drafts

    def add_timing(self, num_sequences: int, depth: int, seconds: float) -> None:
        """Takes the time of a step that only decoded, and that had as many drafts to make as to verify."""
        by_depth = self._timings[self._size_of[num_sequences]]
        if depth not in by_depth:
            by_depth[depth] = deque(maxlen=_KEPT_TIMINGS)
        by_depth[depth].append(max(seconds, 1e-6))

    def choose(self, acceptances: Iterable[Acceptance], num_sequences: int, choices: Sequence[int]) -> int:
        """Returns one of the ascending `choices`, for steps that run `num_sequences` like these at a time."""
        size = self._size_of[num_sequences]
        may_change = self._best or self._has_news or self._depths.has_layer
        interval = size // _SEQUENCES_PER_STEP if may_change else _IDLE_WEIGHING_STEPS
        is_due = self._num_steps >= self._weighed_at + interval
        if is_due or size != self._weighed_size or self._best not in choices:
            self._weigh([each.chances for each in acceptances], size, choices)
        num_periods, phase = divmod(self._num_steps, _PROBE_PERIOD)
        if phase < _PROBE_PERIOD - _PROBE_STEPS:
            return self._best
        index = choices.index(self._best)
        deeper = choices[index + 1 : index + 2] if self._could_deepen else ()
        neighbours = [*deeper, *choices[max(0, index - 1) : index]]
        return neighbours[num_periods % len(neighbours)] if neighbours else self._best

    def _weigh(self, chances: Sequence[tuple[float, float]], size: int, choices: Sequence[int]) -> None:
        depths = self._depths
        timings = self._timings[size].items()
        costs = {depth: median_low(seconds) for depth, seconds in timings if len(seconds) >= _MIN_TIMINGS}
        tokens = {depth: _expected_tokens(chances, depth, depths.layer_depth) for depth in choices}

        def speed(depth: int) -> float:
            margin = _SWITCHING_MARGIN if depth == self._best else 1
            return margin * tokens[depth] / (costs.get(depth) or _least_cost(costs or {0: 1.0}, depth))

        self._best = max(choices, key=speed)
        # Lookup's drafts are scored without a probe, so one that could not win at any cost is spared.
        self._could_deepen = depths.has_layer or tokens[choices[-1]] > _LEAST_GAIN * tokens[self._best]
        self._has_news = False
        self._weighed_size = size
        self._weighed_at = self._num_steps


def _least_cost(costs: dict[int, float], depth: int) -> float:
    """Returns the least that a depth can cost, given what others do. So it is tried only if it could win."""
    return max(
        cost * (1 + _LEAST_COST_OF_DRAFT * (depth - other) if other <= depth else (1 + depth) / (1 + other))
        for other, cost in costs.items()
    )
