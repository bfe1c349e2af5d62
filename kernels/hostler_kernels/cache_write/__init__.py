# SPDX-License-Identifier: Apache-2.0
"""Quantizes a step's keys and values into the cache.

They come as [tokens, 2, kv_heads, 1, head_dim], and a layer's cache is [pages, 2, kv_heads] slabs.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hostler_kernels.draw import Draw
from hostler_kernels.formats.kv import KVFormat
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu


@dataclass(frozen=True)
class CacheWriteProblem(Problem):
    kv_heads: int
    head_dim: int
    block_size: int
    format: KVFormat


def reference(problem: CacheWriteProblem, entries: Tensor, cache: Tensor, slots: Tensor) -> None:
    real = slots >= 0
    pages, places = slots[real] // problem.block_size, slots[real] % problem.block_size
    planes = problem.format.planes(cache, problem.head_dim)
    for plane, written in zip(planes, problem.format.encode(entries[real, :, :, 0]), strict=True):
        plane[pages, :, :, places] = written


def _example(problem: CacheWriteProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    pages, size = rows // problem.block_size + 2, problem.head_dim
    slots = draw.permutation(pages * problem.block_size)[:rows]
    slots[2::5] = -1
    # Sizes over many octaves reach the subnormal codes, and the groups whose scale is zero.
    entries = draw.normal(rows, 2, problem.kv_heads, 1, size) * draw.normal(size, scale=2).exp()
    entries[1::7, 0, 0] = 0
    entries[::3, 1, 0, 0, :16] *= 2**-20
    width = problem.format.entry_bytes(size)
    return entries, draw.bytes(0, 256, pages, 2, problem.kv_heads, problem.block_size, width), slots


CACHE_WRITE = Operator[CacheWriteProblem](
    "cache_write",
    reference,
    (Route("cache.quantize", f"{__name__}.quantize:write", needs_gpu, batch_invariant=True),),
    _example,
    writes=(1,),
    reference_captures=False,
)
