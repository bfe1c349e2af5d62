# SPDX-License-Identifier: Apache-2.0
"""Tries a grammar in a process of its own.

llguidance recurses as deep as a grammar leads it, and a stack overflow cannot be caught. Here it takes down
neither the server nor, later, the core.
"""

import asyncio
import contextlib
import functools
import json
import re
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hostler_engine.server import limits
from hostler_engine.server.errors import invalid

_STACK_BYTES = 4 * 2**20  # half of what the core's threads have
_MAX_CAUSE = 500

_threads = ThreadPoolExecutor(limits.GRAMMARS_AT_ONCE, "grammar")


async def check_grammar(source: str, params: Sequence[str]) -> None:
    """Raises 400 for one that cannot be used. Only a grammar that was not seen lately waits for others."""
    try:
        cause = await asyncio.shield(asyncio.wrap_future(_trial(source)))
    except subprocess.TimeoutExpired:
        _trial.cache_clear()  # a busy machine may be the cause
        cause = f"it did not compile within {limits.GRAMMAR_SECONDS} s. Simplify it."
    except OSError:
        _trial.cache_clear()
        raise
    if cause:
        raise invalid(params[0], f"{' or '.join(params)} cannot be enforced: {cause}")


@functools.lru_cache(64)
def _trial(source: str) -> Future[str | None]:
    return _threads.submit(_try_in_a_process, source)


def _try_in_a_process(source: str) -> str | None:
    # The supervisor reaps every child, so the exit status may be lost; the verdict is in the output.
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=limits.GRAMMAR_SECONDS)
    verdict: str | None = json.loads(done.stdout or '"it is too deep or too large. Simplify it."')
    return verdict


def _print_verdict(source: str) -> None:
    """Over a vocabulary of bytes, which loads at once. One of its special tokens stands for all of ours."""
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", source)
    terse = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=terse)
    started = time.thread_time()
    matcher.compute_bitmask()
    verdict = None
    if matcher.is_error():
        verdict = _cause(matcher.get_error())
    elif time.thread_time() - started > limits.GRAMMAR_MASK_SECONDS:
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
        resource.setrlimit(resource.RLIMIT_AS, (limits.GRAMMAR_MEMORY_BYTES,) * 2)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_print_verdict, args=[sys.stdin.buffer.read().decode()]).start()
