# SPDX-License-Identifier: Apache-2.0
"""Keeps Python's garbage collector away from objects that stay, which it would walk again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """For code that makes very many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """For a process's large imports. No collection walks what exists by their end, then or later.

    Such an object is never freed if it is part of a cycle, so this must come before any large allocation.
    """
    with gc_paused():
        yield
        gc.freeze()
