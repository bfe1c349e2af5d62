# SPDX-License-Identifier: Apache-2.0
"""The route of suffix lookup."""

from typing import Any

from hostler_kernels.ops.ngram_draft import reference
from hostler_kernels.ops.ngram_draft.reference import SEPARATOR, History, NGramDraftProblem
from hostler_kernels.runtime.batch import PLAN_WIDTH, REQUEST, YIELDS
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def _example(problem: NGramDraftProblem, count: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Six tokens make many short matches. Some texts also end in a long one, their own or an answer's."""
    plan = rng.integers(1, 2, count, PLAN_WIDTH)
    plan[:, REQUEST] = rng.permutation(count)
    plan[2::5, REQUEST] = -1
    plan[4::7, YIELDS] = 0
    width = 9001
    tokens = rng.integers(0, 6, count, width)
    computed = rng.integers(0, 60, count)
    computed[1::4] = 0
    computed[0] = width - 2 - problem.num_given  # it takes three tiles, and leaves room for one draft
    tokens[0, -41:-1] = tokens[0, 4080:4120]
    computed[6::9] = width - 1

    pages = rng.integers(0, 6, problem.history_pages, problem.page_size)
    pages[:, -3:] = SEPARATOR
    history = History(
        pages.flatten(), rng.integers(0, 3, len(pages)).long(), rng.integers(0, 3, count).long()
    )
    for request in range(3, count, 4):  # these quote the end of the last page, whoever owns it
        tokens[request, :40] = pages[-1, -45:-5]
        computed[request] = 39 - problem.num_given
    return plan, tokens, computed, history, rng.integers(0, 6, count, 2 + problem.depth)


def _load_scan() -> Implementation:
    from hostler_kernels.ops.ngram_draft.scan import ngram_draft

    return ngram_draft


NGRAM_DRAFT = Operator(
    "lookup",
    reference.ngram_draft,
    routes=(Route[NGramDraftProblem]("draft.ngram", _load_scan, needs_gpu, batch_invariant=True),),
    example=_example,
    writes=(1, 4),
    reference_captures=False,
)
