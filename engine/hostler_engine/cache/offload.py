# SPDX-License-Identifier: Apache-2.0
"""What the scheduler knows of the tiers: copies that run beside the steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from hostler_engine.protocol.messages import TierStats


@dataclass(eq=False)
class Copy:
    """Moves `blocks[first:]` to or from the tiers. They stay held, and out of any write, until it ends."""

    hashes: list[bytes]  # the chain from its start, so that a tier can keep heads longer than tails
    blocks: list[int]
    first: int
    state_blocks: int = 0  # the last of `blocks`, which hold a recurrent state and no tokens
    cancelled: bool = False  # asks a restore to end early
    restored: int = 0  # how many blocks from `first` on arrived intact


class Offload(Protocol):
    """Called from the step loop, so no method waits for memory or a disk."""

    @property
    def progress(self) -> int:
        """Moves while a restore does."""

    def holds(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks are held."""

    def restorable(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks are held and worth reading. It counts those passed over."""

    def restore(self, copy: Copy) -> None: ...

    def store(self, copy: Copy) -> None: ...

    def finished(self) -> list[Copy]:
        """The copies that ended since the last call. Each is returned once."""

    def observe_prefill(self, tokens: int, seconds: float) -> None:
        """Tells the speed that reading has to beat."""

    def stats(self) -> dict[str, TierStats]: ...
