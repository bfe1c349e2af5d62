# SPDX-License-Identifier: Apache-2.0
"""Whether reading a prefix from the tiers beats computing it again."""

import time
from collections.abc import Callable, Sequence

# A speed that says "do not read" is never measured again, so it has to expire.
TRUSTED_SECONDS = 300.0
_DECAY = 0.8


class Speed:
    """Recent tokens over recent seconds, so that large samples outweigh small ones."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._sums = (0.0, 0.0)
        self._observed_at = -TRUSTED_SECONDS

    def observe(self, tokens: int, seconds: float) -> None:
        kept = _DECAY if self.seconds_per_token is not None else 0.0
        self._sums = (kept * self._sums[0] + tokens, kept * self._sums[1] + seconds)
        self._observed_at = self._clock()

    @property
    def seconds_per_token(self) -> float | None:
        tokens, seconds = self._sums
        return seconds / tokens if tokens and self._clock() - self._observed_at < TRUSTED_SECONDS else None


def worth_reading(blocks: Sequence[Speed], prefill: Speed) -> int:
    """How many leading blocks to read, given the speed of each one's tier. What is unmeasured is tried."""
    if (computing := prefill.seconds_per_token) is None:
        return len(blocks)
    reading = {speed: speed.seconds_per_token or 0.0 for speed in set(blocks)}
    best, best_saving, saving = 0, 0.0, 0.0
    for count, speed in enumerate(blocks, start=1):
        saving += computing - reading[speed]
        if saving > best_saving:
            best, best_saving = count, saving
    return best
