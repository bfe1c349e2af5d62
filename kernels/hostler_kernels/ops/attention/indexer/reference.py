# SPDX-License-Identifier: Apache-2.0
"""The indexer of DeepSeek's sparse attention (DSA): it scores every visible cache entry, and keeps the top-k.

`requests` and `visible` are [tokens]: each token's row of the block table, and how many entries it may see.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.formats.kv import KVFormat
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem

_SCORES_AT_ONCE = 2**24  # bounds the reference's memory


@dataclass(frozen=True)
class ScoringProblem(Problem):
    heads: int
    head_dim: int
    page_size: int  # entries in a cache block
    format: KVFormat | None


@dataclass(frozen=True)
class TopKProblem(Problem):
    top_k: int
    page_size: int


def index_scores(
    problem: ScoringProblem,
    queries: Tensor,
    weights: Tensor,
    out: Tensor,
    cache: Tensor,
    block_table: Tensor,
    requests: Tensor,
    visible: Tensor,
) -> None:
    """Scores an entry as the sum over the heads of weight x relu(query . key).

    queries  [tokens, heads, head_dim]
    weights  [tokens, heads], whose rows may lie apart
    out      [tokens, most entries] in float32; what a token cannot see is left as it was
    cache    [blocks, 1, page_size, entry]: one key for each entry, plain or as in formats/kv.py
    """
    for request in requests[visible > 0].unique().tolist():
        (tokens,) = torch.where(requests == request)
        length = int(visible[tokens].max())
        pages = cache[block_table[request, : ceil_div(length, problem.page_size)], 0]
        pages = problem.format.read(pages, problem.head_dim).to(problem.dtype) if problem.format else pages
        keys = pages.flatten(0, 1)[:length].float()
        for part in tokens.split(max(1, _SCORES_AT_ONCE // (problem.heads * length))):
            scores = (weights[part, None].float() @ (queries[part].float() @ keys.T).relu())[:, 0]
            is_visible = torch.arange(length, device=out.device) < visible[part, None]
            out[part, :length] = scores.where(is_visible, out[part, :length])


def index_topk(
    problem: TopKProblem,
    scores: Tensor,
    block_table: Tensor,
    requests: Tensor,
    visible: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, top_k]: the cache slots of the best entries in the order of their positions, then -1.

    Of equal scores the earlier entry wins. The result goes into `out`, if there is one.
    """
    length = int(visible.max())
    hidden = torch.arange(length, device=scores.device) >= visible[:, None]
    by_score = scores[:, :length].masked_fill(hidden, -torch.inf).argsort(dim=1, descending=True, stable=True)
    best = by_score[:, : problem.top_k].sort().values
    blocks = block_table[requests[:, None], best // problem.page_size]
    slots = blocks * problem.page_size + best % problem.page_size
    out = visible.new_full((len(scores), problem.top_k), -1) if out is None else out.fill_(-1)
    out[:, : best.shape[1]] = slots.where(best < visible[:, None], -1)
    return out
