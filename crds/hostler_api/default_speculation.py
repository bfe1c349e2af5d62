# SPDX-License-Identifier: Apache-2.0
"""What an unset `engine.speculation` can mean on a GPU. `fit.default_speculation` chooses."""

from typing import NamedTuple

from hostler_api.engine_settings import EngineSettings, Speculation

# The best comes first.
DEFAULT_SPECULATIONS = (
    Speculation(method="MTP", depth=31),
    Speculation(method="MTP", depth=15),
    Speculation(method="MTP", depth=3),
    Speculation(method="NGram", depth=31),
    Speculation(method="NGram", depth=15),
    Speculation(method="NGram", depth=3),
)
# A recurrent state grows with the depth, and so does each copy that the prefix cache holds.
MAX_RECURRENT_DEPTH = 15
# No CUDA graph can hold these routes' references. A test holds the list to the kernels' table.
DRAFT_ROUTES = ("step.verify", "draft.chain", "draft.ngram")


class DefaultSpeculation(NamedTuple):
    speculation: Speculation | None
    passed_over: str = ""  # Why it is not the next better one.

    def describe(self, settings: EngineSettings) -> str:
        """Says how an engine with these settings speculates, for its report, its log and `hostler plan`."""
        speculation = settings.asked_speculation or self.speculation
        words = f"{speculation.method} with a depth of {speculation.depth}" if speculation else "None"
        if settings.leaves_speculation_open:
            words += ", by default"
        return f"{words}, since {self.passed_over}" if self.passed_over else words


NO_DEFAULT = DefaultSpeculation(None)
