# SPDX-License-Identifier: Apache-2.0
"""Tries a grammar in a process of its own.

llguidance recurses as deep as a grammar leads it, and a stack overflow cannot be caught. Here it takes down
neither the server nor, later, the core.
"""

import contextlib
import functools
import json
import re
import resource
import subprocess
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_SECONDS = 10
_MASK_SECONDS = 0.5
_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 4 * 2**20  # half of what the core's threads have
_MAX_CAUSE = 500


def grammar_fault(source: str) -> str | None:
    """Why the grammar cannot be used, if it cannot. Blocks, unless the grammar was seen lately."""
    try:
        return _try_in_a_process(source)
    except subprocess.TimeoutExpired:
        return f"it did not compile within {_SECONDS} s. Simplify it."


@functools.lru_cache(64)
def _try_in_a_process(source: str) -> str | None:
    # The supervisor reaps every child, so the exit status may be lost; the verdict is in the output.
    command = [sys.executable, "-m", __name__]
    output = subprocess.run(command, input=source.encode(), capture_output=True, timeout=_SECONDS).stdout
    verdict: str | None = json.loads(output) if output else "it is too deep or too large. Simplify it."
    return verdict


def _print_verdict(source: str) -> None:
    """Over a vocabulary of bytes, which loads at once. One of its special tokens stands for all of ours."""
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", source)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=limits)
    started = time.thread_time()
    matcher.compute_bitmask()
    verdict = None
    if matcher.is_error():
        verdict = _cause(matcher.get_error())
    elif time.thread_time() - started > _MASK_SECONDS:
        verdict = "each token would take so long that other requests stall. Simplify it."
    print(json.dumps(verdict))


def _cause(message: str) -> str:
    """Without the positions and excerpts, which are of a grammar that the client never saw."""
    if message.startswith("NoExtension"):
        return "no text can satisfy it."
    cause = re.split(r"\n\s+\d+ \| |\n<", re.sub(r"^at \d+\(\d+\): ", "", message))[0]
    half = _MAX_CAUSE // 2
    return cause if len(cause) <= _MAX_CAUSE else f"{cause[:half]} ... {cause[-half:]}"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_print_verdict, args=[sys.stdin.buffer.read().decode()]).start()
