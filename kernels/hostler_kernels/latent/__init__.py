# SPDX-License-Identifier: Apache-2.0
"""Attention of every head over one shared record for each token, on the tokens that were chosen for it.

A layer's cache is [pages, entries, record]. A slot is page x entries + place; a negative one stands for none.
Queries are [tokens, heads, body + tail]. A record is the key, and its body is the value.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.draw import Draw
from hostler_kernels.formats.records import Record
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu, needs_tensor_cores

_SCORES_AT_ONCE = 2**24  # bounds the reference's memory


@dataclass(frozen=True)
class RecordProblem(Problem):
    record: Record
    entries: int  # in a page


@dataclass(frozen=True)
class LatentProblem(RecordProblem):
    heads: int
    chosen: int
    scale: float


def write(problem: RecordProblem, values: Tensor, cache: Tensor, slots: Tensor) -> None:
    real = slots >= 0
    cache[slots[real] // problem.entries, slots[real] % problem.entries] = problem.record.encode(values[real])


def attend(problem: LatentProblem, queries: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    record, results = problem.record, []
    slots = slots[:, : max(1, int((slots >= 0).sum(1).max()))]
    at_once = max(1, _SCORES_AT_ONCE // (slots.shape[1] * record.size))
    for own, chosen in zip(queries.split(at_once), slots.split(at_once), strict=True):
        real, safe = chosen >= 0, chosen.clamp(min=0)
        keys = record.decode(cache[safe // problem.entries, safe % problem.entries]).to(problem.dtype).float()
        keys = keys.masked_fill(~real[..., None], 0)
        scores = (own.float() @ keys.mT * problem.scale).masked_fill(~real[:, None], -torch.inf)
        results.append(scores.softmax(-1).masked_fill(~real[:, None], 0) @ keys[..., : record.body])
    return torch.cat(results).to(problem.dtype)


def _for_writing(problem: RecordProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    pages, size = rows // problem.entries + 2, problem.record.size
    slots = draw.permutation(pages * problem.entries)[:rows]
    slots[2::5] = -1
    values = draw.normal(rows, size) * draw.normal(size).exp()
    values[3::7] = 0
    return values, problem.record.encode(draw.normal(pages, problem.entries, size)), slots


def _for_attending(problem: LatentProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    pages, size = 2 * problem.chosen // problem.entries + 2, problem.record.size
    values = draw.normal(pages, problem.entries, size)
    values[0] = torch.nan
    slots = draw.integers(problem.entries, pages * problem.entries, rows, problem.chosen)
    counts = draw.integers(0, problem.chosen, rows, 1)
    counts[0], counts[2::9] = problem.chosen, 0
    slots.masked_fill_(torch.arange(problem.chosen, device=slots.device) >= counts, -1)
    # Scores spread over a few units, so that a key read from the wrong place shows.
    queries = draw.normal(rows, problem.heads, size, scale=2 / (problem.scale * size**0.5))
    return queries, problem.record.encode(values), slots


def _contract(problem: LatentProblem) -> str | None:
    return "needs a latent size of at most 512" if problem.record.body > 512 else needs_tensor_cores(problem)


RECORD_WRITE = Operator[RecordProblem](
    "record_write",
    write,
    (Route("cache.record", f"{__name__}.write_records:write", needs_gpu, batch_invariant=True),),
    _for_writing,
    writes=(1,),
    reference_captures=False,
)
LATENT_ATTENTION = Operator[LatentProblem](
    "latent_attention",
    attend,
    (Route("attention.latent", f"{__name__}.sparse:attend", _contract),),
    _for_attending,
    reference_captures=False,
)
