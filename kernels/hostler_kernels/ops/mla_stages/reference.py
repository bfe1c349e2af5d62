# SPDX-License-Identifier: Apache-2.0
"""Each of MLA's stages as the plain operators that it stands for, with their roundings.

`kv_up` is [heads, nope_dim + value_dim, latent_dim]: each head's W_UK, and then its W_UV.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.ops.attention.mla.reference import MLAWriteProblem, mla_cache_write
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem, cache_write
from hostler_kernels.ops.norm_rope.reference import NormRopeProblem, Rope, norm_rope
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class LatentsProblem(Problem):
    """Each of its norms has one head, and a weight with no offset."""

    entry: NormRopeProblem  # an RMSNorm of the latent or of the whole entry, and any RoPE of its RoPE part
    write: MLAWriteProblem
    query: NormRopeProblem | None = None  # an RMSNorm
    key: NormRopeProblem | None = None  # an indexer's norm, and RoPE of its first values by the same angles
    key_write: CacheWriteProblem | None = None


class Latent(NamedTuple):
    """A part of the down projection, with its norm's tensors and the cache that it goes to."""

    values: Tensor  # [tokens, size], whose rows may lie apart
    weight: Tensor
    bias: Tensor | None = None
    cache: Tensor | None = None


class NormedLatents(NamedTuple):
    """Each is [tokens, size]."""

    entry: Tensor
    query: Tensor | None
    key: Tensor | None


@dataclass(frozen=True)
class HeadsProblem(Problem):
    heads: int
    nope_dim: int
    latent_dim: int
    value_dim: int


@dataclass(frozen=True)
class AbsorbProblem(HeadsProblem):
    rope_dim: int
    rope: Rope | None  # of a query's last rope_dim values, which a model with no positions leaves as they are
    by_head: bool = False  # the result lies as [heads, tokens, size]


def norm_latents(
    problem: LatentsProblem,
    slots: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    entry: Latent,
    query: Latent | None,
    key: Latent | None,
) -> NormedLatents:
    """Norms and rotates a layer's latents, and writes the entry and the key to their caches at `slots`."""

    def normed(part: NormRopeProblem, latent: Latent) -> Tensor:
        heads = latent.values[:, None]
        return norm_rope(part, heads, latent.weight, latent.bias, positions, cos_sin_cache, None)[:, 0]

    results = NormedLatents(
        entry=normed(problem.entry, entry),
        query=normed(problem.query, query) if problem.query and query else None,
        key=normed(problem.key, key) if problem.key and key else None,
    )
    write_latents(problem, slots, results, entry.cache, key.cache if key else None)
    return results


def write_latents(
    problem: LatentsProblem,
    slots: Tensor,
    normed: NormedLatents,
    cache: Tensor | None,
    key_cache: Tensor | None,
) -> None:
    assert cache is not None
    mla_cache_write(problem.write, normed.entry, cache, slots)
    if problem.key_write:
        assert normed.key is not None and key_cache is not None
        cache_write(problem.key_write, normed.key[:, None], key_cache, slots)


def new_queries(problem: AbsorbProblem, like: Tensor) -> Tensor:
    """Returns an unwritten [tokens, heads, latent_dim + rope_dim], in the problem's layout."""
    size = problem.latent_dim + problem.rope_dim
    if problem.by_head:
        return like.new_empty(problem.heads, len(like), size).transpose(0, 1)
    return like.new_empty(len(like), problem.heads, size)


def absorb_rotated(problem: AbsorbProblem, queries: Tensor, kv_up: Tensor) -> Tensor:
    """Is `absorb` of queries that RoPE has rotated already."""
    out = new_queries(problem, queries)
    nope, rope = queries.split([problem.nope_dim, problem.rope_dim], -1)
    _matmul_by_head(nope, kv_up[:, : problem.nope_dim], out=out[..., : problem.latent_dim])
    out[..., problem.latent_dim :] = rope
    return out


def absorb(
    problem: AbsorbProblem,
    queries: Tensor,
    kv_up: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
) -> Tensor:
    """[tokens, heads, nope_dim + rope_dim] -> [tokens, heads, latent_dim + rope_dim]: RoPE, and W_UK."""
    rotation = NormRopeProblem(
        problem.device, problem.dtype, problem.heads, queries.shape[2], norm=None, rope=problem.rope
    )
    rotated = norm_rope(rotation, queries, None, None, positions, cos_sin_cache, None)
    return absorb_rotated(problem, rotated, kv_up)


def head_values(problem: HeadsProblem, latents: Tensor, kv_up: Tensor) -> Tensor:
    """[tokens, heads, latent_dim] -> [tokens, heads, value_dim], by W_UV."""
    out = latents.new_empty(len(latents), problem.heads, problem.value_dim)
    _matmul_by_head(latents, kv_up[:, problem.nope_dim :].mT, out=out)
    return out


def _matmul_by_head(x: Tensor, matrices: Tensor, *, out: Tensor) -> None:
    """[tokens, heads, m] @ [heads, m, n], straight into `out`, since a copy would take longer than this."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
