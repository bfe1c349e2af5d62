# SPDX-License-Identifier: Apache-2.0
"""What the fuzz tests share. `make fuzz` runs HOSTLER_FUZZ times their examples, from a new seed."""

import copy
import os
from types import SimpleNamespace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

TIMES = int(os.environ.get("HOSTLER_FUZZ", 1))

ODD_NUMBERS = [0, 1, -1, 2, 3, 7, 64, 4097, 2**24, 2**31, 2**32, 2**53, 2**63, 2**64, -(2**63) - 1, 10**400]
ODD_NUMBERS += [0.5, -0.0, 5e-324, 1e308]
ODD_TEXTS = [
    "",
    " ",
    "a",
    "1",
    "1Gi",
    "30s",
    "a\n",
    "\0",
    "é",
    "../a",
    "/a",
    "[/b]",
    "%s{0}{{ 1 }}",
    "a" * 300,
]
ODD_TEXTS += ["\ud800", "\udc00a", "\ufdd0", "\U0010ffff"]
_SYNTAX = [*(bytes([byte]) for byte in b"\"'\\{}[]:,#&*!|>%-? \t\r\n09e"), b"<<: ", b"\n---\n", b"&a ", b"*a"]
_LEAVES = st.sampled_from([None, True, False, float("nan"), float("inf"), *ODD_NUMBERS, *ODD_TEXTS])
odd_json = st.recursive(
    _LEAVES | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ODD_TEXTS), inner, max_size=2)
    ),
    max_leaves=3,
)


def examples(count):
    return settings(
        max_examples=count * TIMES,
        derandomize=TIMES == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def places(value):
    """Each container within a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def spoiled(data, document):
    """A copy in which one value, or the whole, is replaced, removed or given an odd neighbour."""
    holder = [copy.deepcopy(document)]
    found = list(places(holder))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    change = data.draw(st.sampled_from(["replace", "replace", "remove", "add"]))
    if change == "replace" or container is holder:
        container[key] = data.draw(odd_json)
    elif change == "remove":
        del container[key]
    elif isinstance(container, dict):
        container[data.draw(st.sampled_from(ODD_TEXTS))] = container[key]
    else:
        container.append(data.draw(odd_json))
    return holder[0]


def damaged(data, content, within=None):
    """The bytes with a piece overwritten, inserted or cut out, or with their end lost."""
    start = data.draw(st.integers(0, within or len(content)))
    new = data.draw(st.binary(max_size=4) | st.sampled_from(_SYNTAX))
    skipped = data.draw(st.sampled_from([len(new), len(new), 0, 1, len(content)]))
    return content[:start] + new + content[start + skipped :]


@st.composite
def changed(draw, change, *sound):
    """One of these after up to three changes, which gets further into a parser than noise does."""
    value, data = draw(st.sampled_from(sound)), SimpleNamespace(draw=draw)
    for _ in range(draw(st.integers(1, 3))):
        value = change(data, value)
    return value
