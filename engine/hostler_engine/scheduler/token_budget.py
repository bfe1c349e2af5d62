# SPDX-License-Identifier: Apache-2.0
"""How many tokens a step may run, given the allocations that have failed."""

STEPS_TO_DOUBLE = 64


class TokenBudget:
    """Halves when a step runs out of memory, and doubles again after a run of good steps."""

    def __init__(self, most: int) -> None:
        self.tokens = most
        self._most = most
        self._good_steps = 0

    def succeeded(self) -> None:
        self._good_steps += 1
        if self._good_steps % STEPS_TO_DOUBLE == 0:
            self.tokens = min(self._most, 2 * self.tokens)

    def failed(self, tokens: int) -> None:
        self._good_steps = 0
        self.tokens = max(1, tokens // 2)

    def reset(self) -> None:
        """For when the cause is known to be gone."""
        self.tokens = self._most
