# SPDX-License-Identifier: Apache-2.0
"""Strategies that damage a sound document a little, which gets further into a parser than noise does."""

import copy

from hypothesis import strategies as st

from tests.support.fuzzing import examples

fuzzing = examples(40)

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 4097, 2**24, 2**31, 2**53, 2**63, 10**400, 0.5, 5e-324, 1e308]
WORDS = ["", " ", "a", "1", "1Gi", "30s", "a\n", "\0", "é", "\ud800", "../a", "/a", "[/b]", "a" * 300]
_LEAVES = st.sampled_from([None, True, float("inf"), float("nan"), *NUMBERS, *WORDS])
values = st.one_of(
    st.sampled_from(NUMBERS),
    _LEAVES,
    st.lists(_LEAVES, max_size=3),
    st.dictionaries(st.sampled_from(WORDS), _LEAVES, max_size=2),
)
_PIECES = [
    b"",
    *(bytes([byte]) for byte in b"\"'\\{}[]:,#&*!|>%-? \t\r\n\0\xff09e"),
    b"<<: ",
    b"\n---\n",
    b"&a ",
    b"*a",
]


def places(document, path=()):
    members = document.items() if isinstance(document, dict) else enumerate(document)
    for key, value in members:
        yield (*path, key)
        if isinstance(value, dict | list):
            yield from places(value if isinstance(value, dict) else value[:2], (*path, key))


@st.composite
def damaged(draw, *documents):
    """One of these, with up to three of its values replaced or removed."""
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    for _ in range(draw(st.integers(1, 3))):
        if not document:
            break
        *parents, leaf = draw(st.sampled_from(list(places(document))))
        holder = document
        for key in parents:
            holder = holder[key]
        if draw(st.integers(0, 5)) == 5:
            del holder[leaf]
        else:
            holder[leaf] = copy.deepcopy(draw(values))
    return document


@st.composite
def garbled(draw, *contents):
    """One of these, with up to three runs of its bytes replaced."""
    content = draw(st.sampled_from(contents))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content = (
            content[:start] + draw(st.sampled_from(_PIECES)) + content[start + draw(st.integers(0, 4)) :]
        )
    return content
