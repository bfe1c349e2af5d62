# SPDX-License-Identifier: Apache-2.0
"""The routes of the drafts' bookkeeping."""

from functools import partial
from typing import Any

from torch import Tensor

from hostler_kernels.ops.drafts import reference
from hostler_kernels.ops.drafts.reference import Chain
from hostler_kernels.runtime.batch import COUNT, FIRST, NO_TOKEN, PLAN_WIDTH, REQUEST, YIELDS
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Problem, Route, needs_gpu


def _random_plan(chunks: int, rng: RandomInputs) -> tuple[Tensor, int]:
    """Returns a plan of decodes with any number of drafts, prefills and padding, and how many decode."""
    num_decodes = chunks - chunks // 3
    plan = rng.integers(0, 2, chunks, PLAN_WIDTH)
    plan[:, REQUEST] = rng.permutation(chunks)
    plan[:, COUNT] = rng.integers(1, 33, chunks)
    plan[0, COUNT] = 32
    plan[num_decodes:, COUNT] += 20
    plan[:num_decodes, YIELDS] = plan[:num_decodes, COUNT]
    plan[:, FIRST] = plan[:, COUNT].cumsum(0) - plan[:, COUNT]
    plan[2::5, REQUEST] = -1
    plan[2::5, YIELDS] = 0
    return plan, num_decodes


def _split_example(problem: Problem, chunks: int, rng: RandomInputs) -> tuple[Any, ...]:
    plan, num_decodes = _random_plan(chunks, rng)
    lengths = (plan[:, COUNT] + rng.integers(0, 300, chunks)) * (plan[:, REQUEST] >= 0)
    return plan, lengths, num_decodes, int(plan[:num_decodes, COUNT].sum()) - num_decodes


def _rounds_example(problem: Problem, chunks: int, rng: RandomInputs) -> tuple[Any, ...]:
    return _random_plan(chunks, rng)[0], 32 if chunks < 4 else 7


def _rows_example(problem: Problem, rows: int, rng: RandomInputs) -> tuple[Any, ...]:
    return rng.integers(0, 9, rows), rng.normal(9, 3, 1100)[:, 1:]


def _tokens_example(problem: Problem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    return rng.integers(-1, 5, tokens), rng.integers(0, 40, tokens), rng.integers(1, 999, 5, 41)


def _chain_example(problem: Problem, chunks: int, rng: RandomInputs) -> tuple[Any, ...]:
    """The requests are so short that many reach the end of their blocks, or of the table."""
    chain = Chain(
        tokens=rng.integers(0, 99, chunks, 9),
        computed=rng.integers(0, 9, chunks),
        allocated=rng.integers(4, 9, chunks),
        advanced=rng.integers(0, 9, chunks),
    )
    sampled = rng.integers(NO_TOKEN, 9, chunks)
    return _random_plan(chunks, rng)[0], sampled, chain, rng.integers(0, 99, chunks, 7), 4, chunks % 5


def _load(name: str) -> Implementation:
    from hostler_kernels.ops.drafts import fused

    function: Implementation = getattr(fused, name)
    return function


def _routes(route: str, function: str) -> tuple[Route[Problem]]:
    return (Route[Problem](route, partial(_load, function), needs_gpu, batch_invariant=True),)


SPLIT_DRAFTS = Operator(
    "split_drafts", reference.split_drafts, _routes("draft.split", "split_drafts"), _split_example
)
PLAN_ROUNDS = Operator(
    "plan_rounds", reference.plan_rounds, _routes("draft.rounds", "plan_rounds"), _rounds_example
)
TAKE_ROWS = Operator("take_rows", reference.take_rows, _routes("draft.rows", "take_rows"), _rows_example)
NEXT_TOKENS = Operator(
    "next_tokens", reference.next_tokens, _routes("draft.tokens", "next_tokens"), _tokens_example
)
EXTEND_CHAIN = Operator(
    "extend_chain",
    reference.extend_chain,
    _routes("draft.chain", "extend_chain"),
    _chain_example,
    writes=(2, 3),
    reference_captures=False,
)
