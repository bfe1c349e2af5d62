# SPDX-License-Identifier: Apache-2.0
"""What follows MLA's down projection: the latents' norms, RoPE, and the cache writes, as one stage."""

from typing import NamedTuple

from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.indexer import Indexer
from hostler_engine.layers.norm import NormRope
from hostler_kernels.ops.attention.mla.op import MLA_CACHE_WRITE
from hostler_kernels.ops.attention.mla.reference import MLAWriteProblem
from hostler_kernels.ops.mla_stages.op import LATENTS
from hostler_kernels.ops.mla_stages.reference import Latent, LatentsProblem
from hostler_kernels.ops.norm_rope.reference import Norm


class IndexKeys(NamedTuple):
    """An indexer with a key for each token, which lies at the slot of the token's entry."""

    norm_rope: NormRope
    indexer: Indexer


def query_norm(ctx: BuildContext, prefix: str, *, size: int, eps: float) -> NormRope:
    return NormRope(ctx, num_heads=1, head_dim=size, norm=Norm(size, eps), weight=f"{prefix}q_norm")


class Latents:
    def __init__(
        self,
        ctx: BuildContext,
        *,
        query: NormRope | None,
        entry: NormRope,
        write: MLAWriteProblem,
        keys: IndexKeys | None = None,
    ) -> None:
        self._query = query
        self._entry = entry
        self._keys = keys
        self._cache_write = ctx.library.bind(MLA_CACHE_WRITE, write, ctx.max_tokens)
        problem = LatentsProblem(
            ctx.device,
            ctx.dtype,
            entry=entry.problem,
            write=write,
            query=query.problem if query else None,
            key=keys.norm_rope.problem if keys else None,
            key_write=keys.indexer.write_problem if keys else None,
        )
        self._fused = ctx.library.bind(LATENTS, problem, ctx.max_tokens)

    def __call__(
        self, down: Tensor, cache: Tensor, slots: Tensor, batch: ForwardBatch, k: Tensor | None = None
    ) -> Tensor | None:
        """Caches the entries, and the index keys `k`. Returns c_q, if the queries have a latent.

        `down` is [tokens, q_lora_rank + entry size], and `k` [tokens, the indexer's head_dim].
        """
        size = self._entry.problem.head_dim
        q, kv = down[:, :-size], down[:, -size:]
        keys = self._keys
        if self._fused.has_route(len(down)):
            entry = Latent(kv, self._entry.weight, cache=cache)
            query = Latent(q, self._query.weight) if self._query else None
            key = None
            if keys and k is not None:
                key = Latent(k, keys.norm_rope.weight, keys.norm_rope.bias, keys.indexer.cache(batch))
            return self._fused(slots, batch.positions, self._entry.cos_sin_cache, entry, query, key).query
        self._cache_write(self._entry(kv, batch.positions)[:, 0], cache, slots)
        if keys and k is not None:
            keys.indexer.write_keys(keys.norm_rope(k, batch.positions), slots, batch)
        return self._query(q)[:, 0] if self._query else None
