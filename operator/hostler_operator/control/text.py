# SPDX-License-Identifier: Apache-2.0
"""Text for a terminal or for Markdown."""

import re
from collections.abc import Sequence


def printable(text: str) -> str:
    """Logs and messages must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool) -> str:
    if not rows:
        return ""
    cells = [[" ".join(cell.split()) for cell in row] for row in [header, *rows]]
    if markdown:
        cells = [[re.sub(r"([\\|<\[`*])", r"\\\1", cell) for cell in row] for row in cells]
        return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(header), *cells[1:]])
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
