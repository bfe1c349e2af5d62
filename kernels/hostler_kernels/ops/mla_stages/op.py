# SPDX-License-Identifier: Apache-2.0
"""The routes of MLA's stages. Where none serves, a layer calls the plain operators' kernels in turn."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.attention.mla.op import MLA_CACHE_WRITE
from hostler_kernels.ops.mla_stages import reference
from hostler_kernels.ops.mla_stages.reference import (
    AbsorbProblem,
    HeadsProblem,
    Latent,
    LatentsProblem,
)
from hostler_kernels.ops.norm_rope.reference import NormRopeProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu, needs_tensor_cores

_VALUES_MAX_ROWS = 16  # For more, cuBLAS is faster.


def _latents_contract(problem: LatentsProblem) -> str | None:
    if problem.key and not (problem.query and problem.entry.rope):
        return "needs a query's latent and RoPE beside an index key"
    # Triton may work a value out twice, and only its rounding to 16 bits makes the two agree in a scale.
    if problem.dtype.itemsize > 2 and problem.write.entry.format:
        return "needs 16-bit activations for a quantized cache"
    return needs_gpu(problem)


def _apart(tensor: Tensor) -> Tensor:
    """Returns a copy with gaps between its rows, as a part of a projection or a region of a cache has."""
    rows = tensor.flatten(1)
    return torch.cat([rows, rows.new_zeros(len(rows), 16)], 1)[:, :-16].view(tensor.shape)


def _latents_example(problem: LatentsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    def latent(part: NormRopeProblem, cache: Tensor | None = None) -> Latent:
        assert part.norm
        bias = rng.normal(part.norm.size) if part.norm.centered else None
        values = _apart(rng.normal(tokens, part.head_dim) + 0.5)
        return Latent(values, rng.normal(part.norm.size), bias, None if cache is None else _apart(cache))

    _, cache, slots = MLA_CACHE_WRITE.example(problem.write, tokens, rng)
    rope = problem.entry.rope
    cos_sin_cache = rng.normal(99, rope.size, dtype=torch.float32) if rope else None
    query = latent(problem.query) if problem.query else None
    key = None
    if problem.key and (write := problem.key_write):
        keys = rng.normal(len(cache), 1, write.block_size, write.head_dim)
        key = latent(problem.key, write.format.paged(keys) if write.format else keys)
    return slots, rng.integers(0, 99, tokens), cos_sin_cache, latent(problem.entry, cache), query, key


def _compare_latents(
    function: Implementation, problem: LatentsProblem, slots: Tensor, *rest: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """A value's last bit can move its code, so the caches must hold the codes of the route's own values."""
    entry, _, key = rest[-3:]
    caches = [entry.cache, key.cache if key else None]
    expected_caches = [None if cache is None else cache.clone() for cache in caches]
    normed = function(problem, slots, *rest)
    reference.write_latents(problem, slots, normed, *expected_caches)
    yield from _pairs(caches, expected_caches)
    yield from _pairs(normed, reference.norm_latents(problem, slots, *rest))


def _pairs(
    actual: Iterable[Tensor | None], expected: Iterable[Tensor | None]
) -> Iterator[tuple[Tensor, Tensor]]:
    for own, wanted in zip(actual, expected, strict=True):
        if wanted is not None:
            assert own is not None
            yield own, wanted


def _kv_up(problem: HeadsProblem, rng: RandomInputs, inputs: int) -> Tensor:
    rows = problem.nope_dim + problem.value_dim
    return rng.normal(problem.heads, rows, problem.latent_dim, scale=inputs**-0.5)


def _absorb_example(problem: AbsorbProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    queries = rng.normal(tokens, problem.heads, problem.nope_dim + problem.rope_dim)
    kv_up = _kv_up(problem, rng, problem.nope_dim)
    cos_sin_cache = rng.normal(99, problem.rope_dim, dtype=torch.float32) if problem.rope else None
    return queries, kv_up, rng.integers(0, 99, tokens), cos_sin_cache


def _values_example(problem: HeadsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    return rng.normal(tokens, problem.heads, problem.latent_dim), _kv_up(problem, rng, problem.latent_dim)


def _load_latents() -> Implementation:
    from hostler_kernels.ops.mla_stages.latents import norm_latents

    return norm_latents


def _load_absorb() -> Implementation:
    from hostler_kernels.ops.mla_stages.head_linear import absorb

    return absorb


def _load_values() -> Implementation:
    from hostler_kernels.ops.mla_stages.head_linear import head_values

    return head_values


LATENTS = Operator(
    "latents",
    reference.norm_latents,
    routes=(
        Route[LatentsProblem](
            "stage.latents",
            _load_latents,
            _latents_contract,
            batch_invariant=True,
            compare=_compare_latents,
            builds_on=("norm.rotate", "cache.record", "cache.write"),
        ),
    ),
    example=_latents_example,
    writes=(3, 5),
    is_stage=True,
)
ABSORB = Operator(
    "absorb",
    reference.absorb,
    routes=(
        Route[AbsorbProblem]("stage.absorb", _load_absorb, needs_tensor_cores, builds_on=("norm.rotate",)),
    ),
    example=_absorb_example,
    is_stage=True,
)
HEAD_VALUES = Operator(
    "head_values",
    reference.head_values,
    routes=(Route[HeadsProblem]("stage.values", _load_values, needs_tensor_cores, _VALUES_MAX_ROWS),),
    example=_values_example,
    is_stage=True,
)
