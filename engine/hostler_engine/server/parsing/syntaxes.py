# SPDX-License-Identifier: Apache-2.0
"""The ways in which models write tool calls."""

from collections.abc import Callable
from dataclasses import dataclass

from hostler_engine.server.parsing import hermes, tagged
from hostler_engine.server.parsing.arguments import ToolSchemas
from hostler_engine.server.parsing.scanner import Parsing, Scanner

__all__ = ["HERMES", "SYNTAXES", "Syntax", "ToolSchemas"]


@dataclass(frozen=True)
class Syntax:
    name: str
    telltale: str
    """Found in the chat templates of the models that use it."""
    markers: tuple[str, ...]
    """Its markup, from the one that starts a call. Special tokens within these reach the parser."""
    parse: Callable[[Scanner, ToolSchemas, bool], Parsing[str | None]]
    """Reads what follows the start; the flag allows one call only. Returns that text if it is no call."""

    @property
    def start(self) -> str:
        return self.markers[0]


HERMES = Syntax("Hermes", hermes.START, (hermes.START, hermes.END), hermes.parse)

# GLM and Qwen share Hermes's start, so it is the last to be tried.
SYNTAXES = {
    syntax.name: syntax
    for syntax in (
        Syntax("DeepSeek", tagged.DSML, tagged.DEEPSEEK_MARKERS, tagged.parse_deepseek),
        Syntax("GLM", "<arg_key>", tagged.GLM_MARKERS, tagged.parse_glm),
        Syntax("Qwen", "<function=", tagged.QWEN_MARKERS, tagged.parse_qwen),
        HERMES,
    )
}
