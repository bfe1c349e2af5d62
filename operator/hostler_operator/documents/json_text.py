# SPDX-License-Identifier: Apache-2.0
"""JSON whose cost is known before it is parsed."""

import json
import re
from itertools import islice
from typing import Any

from hostler_operator.documents.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP

# It never backtracks, not even over a string that has no end.
_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s"\[\]{},:]++')


def load_json(text: str, most_values: int = MAX_VALUES) -> Any:
    """Raises ValueError, also past a limit."""
    check_values(text, most_values)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if _nests(item)]
        if not nests:
            return document
        level = [item for nest in nests for item in nest if item and _nests(item)]
    raise ValueError(TOO_DEEP)


def check_values(text: str, most: int = MAX_VALUES) -> None:
    if len(text) > most and any(islice(_VALUE.finditer(text), most, None)):
        raise ValueError(f"it holds more than {most:,} values")


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
