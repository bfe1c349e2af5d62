# SPDX-License-Identifier: Apache-2.0
"""Surprise at a fixed text. It needs no skill of the model, and moves with any harm to weights or kernels."""

import math

from hostler_operator.qualify.evidence import Item, mean
from hostler_operator.qualify.gates.gate import Gate, Outcome
from hostler_operator.qualify.gates.text import PASSAGES
from hostler_operator.qualify.server import FaultError, UnsupportedError
from hostler_operator.qualify.session import Session, each

_FLOOR = -9999.0  # what servers write for a log-probability that JSON cannot hold


def finite(logprob: float | None) -> float:
    if logprob is None or not _FLOOR < logprob <= 1e-3:
        raise FaultError(f"a log-probability is {logprob}, so the model's output is not finite")
    return logprob


async def _run(session: Session) -> Outcome:
    async def score(number: int) -> Item:
        reply = await session.complete(PASSAGES[number], 1, echo=True, logprobs=1)
        given = reply.positions[1 : reply.prompt_tokens]  # nothing predicts the first token
        if not given or len(given) < reply.prompt_tokens - 1:
            raise UnsupportedError("the server does not score a prompt (echo with logprobs)")
        size = len(PASSAGES[number].encode())
        bits = -math.fsum(finite(position.logprob) for position in given) / math.log(2)
        return Item(id=str(number + 1), value=bits / size, weight=size)

    items = await each(score, range(len(PASSAGES)), 1)
    return Outcome("scored", f"{mean(items):.3f} bits", items, lower_is_better=True)


BITS_PER_BYTE = Gate("bitsPerByte", _run, PASSAGES)
