# SPDX-License-Identifier: Apache-2.0
"""Drafts by suffix lookup: the tokens that followed the longest match of a sequence's last tokens.

A match lies in the sequence itself or in an earlier answer of the same owner. Of equally long ones, the
sequence's own wins, and then the one at the higher position. One that runs into the sequence's end repeats,
and one that runs into an answer's end goes on with zeros. With no match, the last token repeats.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.runtime.routes import Problem

LONGEST_MATCH = 32
SEPARATOR = -1


@dataclass(frozen=True)
class NGramDraftProblem(Problem):
    depth: int  # drafts for each request, up to 32
    num_given: int  # drafts that already follow the last token; they count as text, so these extend them
    history_pages: int
    page_size: int


class History(NamedTuple):
    """Earlier answers. Each starts a page, and separators fill its last one, which has at least one."""

    tokens: Tensor  # int32 [pages x page size]
    page_owners: Tensor  # int64 [pages]
    request_owners: Tensor  # int64 [requests]


def ngram_draft(
    problem: NGramDraftProblem, plan: Tensor, tokens: Tensor, computed: Tensor, history: History, out: Tensor
) -> None:
    """Writes `depth` drafts into the last columns of `out`, and after each text as far as there is room.

    `tokens` and `computed` are the request table's. A chunk that yields nothing gets zeros.
    """
    drafts = out[:, -problem.depth :].zero_()
    ahead = torch.arange(problem.depth, device=plan.device)
    for chunk, (request, _, _, yields, _) in enumerate(plan.tolist()):
        length = int(computed[request]) + 1 + problem.num_given
        if request < 0 or not yields or length > tokens.shape[1]:
            continue
        text = tokens[request, :length]
        own_length, own_end = _longest_match(text, (text[:-1] == text[-1]).nonzero()[:, 0], text)
        (ends,) = ((history.tokens[:-1] == text[-1]) & (history.tokens[1:] != SEPARATOR)).nonzero().T
        ends = ends[history.page_owners[ends // problem.page_size] == history.request_owners[request]]
        past_length, past_end = _longest_match(history.tokens, ends, text)
        if past_length > own_length:
            following = history.tokens[past_end + 1 :][: problem.depth]
            count = int((following != SEPARATOR).cumprod(0).sum())
            drafts[chunk, :count] = following[:count]
        else:
            period = length - 1 - own_end if own_length else 1
            drafts[chunk] = text[length - period + ahead % period]
        room = tokens[request, length:][: problem.depth]
        room.copy_(drafts[chunk, : len(room)])


def _longest_match(source: Tensor, ends: Tensor, text: Tensor) -> tuple[int, int]:
    """Returns the length and the end of the best match of `text`'s suffix, among the ascending `ends`."""
    if not len(ends):
        return 0, 0
    back = torch.arange(min(LONGEST_MATCH, len(text)), device=text.device)
    positions = ends[:, None] - back
    matches = (positions >= 0) & (source[positions.clamp(min=0)] == text[len(text) - 1 - back])
    lengths = matches.cumprod(1).sum(1)
    return int(lengths.max()), int(ends[lengths == lengths.max()][-1])
