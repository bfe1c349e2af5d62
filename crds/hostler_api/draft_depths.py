# SPDX-License-Identifier: Apache-2.0
"""The depths that a speculative step may take. The scheduler, the graphs and `hostler plan` share them."""

from dataclasses import dataclass
from functools import cached_property

MAX_DEPTH = 31
SHORT_DEPTH = 5  # up to here, a draft layer makes every draft, and a full batch can verify them
# The most tokens of earlier answers that suffix lookup keeps, and the unit in which they belong to an owner.
HISTORY_TOKENS = 2**18
HISTORY_PAGE = 64

_DOUBLINGS = (0, 1, 3, 7, 15, 31)  # each doubles a decode's tokens
_USUAL_DEPTH = 3
_LONG_DRAFT_ROWS = 256  # past this many tokens a step is bound by arithmetic, so longer drafts cannot pay


@dataclass(frozen=True)
class DraftDepths:
    """An engine that does not speculate has the one depth of zero."""

    least: int
    most: int
    has_layer: bool  # drafts come from a draft layer, and not only from lookup
    max_chunks: int  # in one step
    is_default: bool = False  # nobody asked for drafts, so they take little memory and little of the start

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The depths of steps that only decode, in ascending order."""
        usual = set(_DOUBLINGS)
        if self.has_layer and not self.is_default:
            usual.add(2)
        elif self.is_default and not self.has_layer:  # lookup is right for long or not at all
            usual.remove(1)
        between = (depth for depth in usual if self.least < depth < self.most)
        return tuple(sorted({self.least, *between, self.most}))

    @cached_property
    def beside_prefills(self) -> tuple[int, ...]:
        """The depths of steps with prefills. They are few, since each has graphs of many sizes.

        No such step is timed, so it takes only the drafts that are usually right: those of a draft layer.
        """
        if not self.has_layer:
            return (self.least,)
        return tuple(sorted({self.least, max(self.least, min(self.most, _USUAL_DEPTH))}))

    @cached_property
    def layer_depth(self) -> int:
        """The most drafts that the draft layer makes. Lookup makes the rest."""
        if not self.has_layer:
            return 0
        return self.most if self.most <= SHORT_DEPTH else _USUAL_DEPTH

    @property
    def looks_up(self) -> bool:
        return self.most > self.layer_depth

    @cached_property
    def max_rows(self) -> int:
        """The most positions that a step samples. A deep step therefore holds fewer sequences."""
        full_batch_depth = 0 if self.is_default else min(self.most, SHORT_DEPTH)
        of_full_batch = self.max_chunks * (1 + max(self.least, full_batch_depth))
        return max(of_full_batch, min(self.max_chunks * (1 + self.most), _LONG_DRAFT_ROWS))

    def max_sequences(self, depth: int) -> int:
        """Returns how many sequences a step of that depth can hold."""
        return min(self.max_chunks, self.max_rows // (1 + depth))

    def num_made(self, depth: int) -> int:
        """Returns how many drafts a step makes, so that the next can verify `depth`.

        Each of the layer's costs a pass, whereas one lookup makes all of the others.
        """
        return depth if depth < max(1, self.layer_depth) else self.most

    def graphed_next_depths(self, depth: int, *, has_prefills: bool) -> tuple[int, ...]:
        """Returns the depths, in ascending order, for which the graphs of a step of `depth` make drafts.

        Steps without drafts look some up only now and then, to see whether they would be right.
        """
        if depth or self.has_layer or not self.most:
            return (depth,)
        return (self.most,) if has_prefills else (0, self.most)
