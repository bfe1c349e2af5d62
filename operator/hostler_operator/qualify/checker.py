# SPDX-License-Identifier: Apache-2.0
"""Runs users' checks in a process of their own, so that a runaway regex or schema stalls no operator."""

import asyncio
import json
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hostler_operator.qualify.cases import Case
from hostler_operator.qualify.server import InterruptionError

_CPU_SECONDS = 1.0  # for one case


async def check_apart(cases: Sequence[Case], answers: Sequence[str]) -> list[bool | str]:
    """Whether each answer is right, or why its check could not tell."""
    work = json.dumps([[case.model_dump(), answer] for case, answer in zip(cases, answers, strict=True)])
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
    )
    try:
        output, _ = await process.communicate(work.encode())
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise InterruptionError(f"the process that checks the cases ended with status {process.returncode}")
    return list(json.loads(output))


def _check(case: Case, answer: str) -> bool | str:
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
        try:
            return case.accepts(answer)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except Exception as error:
        return f"its check failed: {error}"


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError(f"it took over {_CPU_SECONDS:g} s")


if __name__ == "__main__":
    signal.signal(signal.SIGVTALRM, _give_up)
    pairs = [(Case.model_validate(fields), answer) for fields, answer in json.load(sys.stdin)]
    json.dump([_check(*pair) for pair in pairs], sys.stdout)
