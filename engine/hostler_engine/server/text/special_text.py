# SPDX-License-Identifier: Apache-2.0
"""Keeps the spelling of a special token in a user's text from becoming that token."""

import io
import itertools
import re
from collections.abc import Collection, Container
from os.path import commonprefix
from typing import Any

BREAK = "\ufdd0"  # a noncharacter: it keeps a special token from matching, and then the normalizer drops it


class SpecialText:
    def __init__(self, spellings: Collection[str]) -> None:
        self._pattern = re.compile(_any_of(sorted(filter(None, spellings))) or "(?!)")

    def marked(self, value: Any, but: Container[str] = ()) -> Any:
        """A JSON value whose strings have a break in each special token."""
        if isinstance(value, str):
            return self._marked_text(value, but) if self._pattern.search(value) else value
        if isinstance(value, dict):
            return {self.marked(key, but): self.marked(item, but) for key, item in value.items()}
        return [self.marked(item, but) for item in value] if isinstance(value, list) else value

    def _marked_text(self, text: str, but: Container[str]) -> str:
        result, done, start = io.StringIO(), 0, 0
        while match := self._pattern.search(text, start):
            if match[0] in but:
                start = match.end()
            else:
                start = match.start() + 1  # another token may be spelled inside this one
                result.write(text[done:start] + BREAK)
                done = start
        result.write(text[done:])
        return result.getvalue()


def _any_of(words: list[str]) -> str:
    """Shaped as a tree, since `re` would try each of a thousand sorted words at each place."""
    branches = []
    for _, group in itertools.groupby(filter(None, words), lambda word: word[0]):
        stem = commonprefix(alike := list(group))  # noqa: RUF071 (not paths)
        rests = [word[len(stem) :] for word in alike]
        tail = f"(?:{_any_of(rests)}){'' if all(rests) else '?'}" if any(rests) else ""
        branches.append(re.escape(stem) + tail)
    return "|".join(branches)
