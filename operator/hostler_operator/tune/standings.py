# SPDX-License-Identifier: Apache-2.0
"""What the trials say of each candidate: its speed, its bounds, and whether a gain is more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from hostler_api.checkpoints.advice import Changes
from hostler_operator.tune.goal import Goal
from hostler_operator.tune.trials import Trial, key_of

MIN_GAIN = 0.02
_MIN_LEAD = 0.01
_MIN_LEAD_OF_A_TRADE = 0.03  # A lucky percent must not cost the user quality or capacity.
_Z_LEAD = 2.0
_Z_GAIN = 3.0  # It is about Student's t at 95%, for the two degrees of freedom that one pair of starts gives.
_MIN_EXCESS_STEP = 0.1  # A tail latency is noisy, so a smaller step towards its bound is no progress.


@dataclass(frozen=True)
class Candidate:
    """One set of changes, with all its trials."""

    changes: Changes
    trials: list[Trial]
    goal: Goal
    min_context: int

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_timed]

    @property
    def confirmations(self) -> list[Trial]:
        return [trial for trial in self.timed if trial.purpose == "confirm"]

    @property
    def failure(self) -> str | None:
        return next((trial.failure for trial in self.trials if trial.failure), None)

    @property
    def judged(self) -> Trial | None:
        """The trial in which the gates ran."""
        return next((trial for trial in self.trials if trial.passed is not None), None)

    @property
    def is_rejected(self) -> bool:
        return bool(self.changes) and self.judged is not None and not self.judged.passed

    @property
    def log_speed(self) -> float:
        return fmean(trial.log_speed(self.goal) for trial in self.timed)

    @property
    def speed(self) -> float:
        return math.exp(self.log_speed)

    @property
    def first_token(self) -> float:
        return median(each.first_token for trial in self.timed for each in trial.rounds)

    @property
    def token_gap(self) -> float:
        return median(each.token_gap for trial in self.timed for each in trial.rounds)

    @property
    def context(self) -> int:
        return min(trial.engine.capacity.max_model_len for trial in self.timed if trial.engine)

    @property
    def missed_bounds(self) -> dict[str, float]:
        """The bounds that the candidate misses, each with the factor by which it does."""
        ratios = {
            "first token": self.first_token / (self.goal.max_first_token or math.inf),
            "token gap": self.token_gap / (self.goal.max_token_gap or math.inf),
            "context": self.min_context / self.context,
        }
        return {name: ratio for name, ratio in ratios.items() if ratio > 1}

    def leads(self, other: "Candidate") -> bool:
        """Whether the search should go on from here. That takes less than to claim a gain."""
        excess = sum(map(math.log, self.missed_bounds.values()))
        others_excess = sum(map(math.log, other.missed_bounds.values()))
        if excess or others_excess:
            return not excess or excess < others_excess - _MIN_EXCESS_STEP
        least = _MIN_LEAD_OF_A_TRADE if self.trials[0].is_trade else _MIN_LEAD
        errors = (each.trials[0].standard_error(self.goal) for each in (self, other))
        return self.log_speed - other.log_speed > max(math.log1p(least), _Z_LEAD * math.hypot(*errors))


class Gain(NamedTuple):
    """A candidate's speed over the starting manifest's, less one."""

    fraction: float
    noise: float
    """The least that is told apart from none."""

    @property
    def is_real(self) -> bool:
        return self.fraction > self.noise


class Standings:
    """The first trial is the starting manifest's, and was timed."""

    def __init__(self, trials: Sequence[Trial], goal: Goal) -> None:
        assert trials[0].engine is not None
        self.goal = goal
        self.min_context = goal.min_context or trials[0].engine.capacity.max_model_len
        self.candidates: dict[str, Candidate] = {}
        for trial in trials:
            untried = Candidate(trial.changes, [], goal, self.min_context)
            self.candidates.setdefault(key_of(trial.changes), untried).trials.append(trial)
        self.start = self.candidates[key_of({})]

    @property
    def leader(self) -> Candidate:
        """The best so far. Of two that the noise does not tell apart, it is the earlier.

        Only a candidate's first trial counts, or a confirmation could hand the lead to one that has had none.
        """
        sound = (each for each in self.candidates.values() if not (each.failure or each.is_rejected))
        leader = replace(self.start, trials=self.start.trials[:1])
        for candidate in (replace(each, trials=each.trials[:1]) for each in sound):
            if candidate.leads(leader):
                leader = candidate
        return self.candidates[key_of(leader.changes)]

    def confirmed_gain(self, candidate: Candidate) -> Gain | None:
        """Returns the gain in the starts after the choice, since the best of many is a lucky one."""
        groups = (candidate.confirmations, self.start.confirmations)
        if not all(groups):
            return None
        ours, theirs = (fmean(trial.log_speed(self.goal) for trial in group) for group in groups)
        within = max(fmean(trial.standard_error(self.goal) for trial in group) for group in groups)
        error = max(within, self._deviation_of_a_start()) * math.sqrt(sum(1 / len(each) for each in groups))
        return Gain(math.expm1(ours - theirs), max(MIN_GAIN, math.expm1(_Z_GAIN * error)))

    def _deviation_of_a_start(self) -> float:
        """Returns how far the speeds of two starts with the same settings differ, pooled over all repeats."""
        squares = 0.0
        degrees = 0
        for candidate in self.candidates.values():
            squares += sum(
                (trial.log_speed(self.goal) - candidate.log_speed) ** 2 for trial in candidate.timed
            )
            degrees += max(0, len(candidate.timed) - 1)
        return math.sqrt(squares / degrees)
