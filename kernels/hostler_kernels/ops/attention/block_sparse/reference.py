# SPDX-License-Identifier: Apache-2.0
"""Block-sparse GQA: a token attends to the groups of tokens that an indexer chose, and to its own open group.

A group is `ratio` neighbouring tokens, and group g has the cache slots from g x ratio on.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.formats.kv import KVFormat
from hostler_kernels.runtime.routes import Problem

MIN_SHARING_TOKENS = 256  # of prompts in a step; tiles of fewer would leave most of the device idle
_VALUES_AT_ONCE = 2**23  # bounds the reference's memory


@dataclass(frozen=True)
class BlockSparseProblem(Problem):
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    ratio: int  # tokens in a group
    top_k: int  # the most groups that are chosen
    format: KVFormat | None

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads


def block_sparse_attention(
    problem: BlockSparseProblem,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    num_decoding: int,
) -> Tensor:
    """Returns [tokens, heads, head_dim], as `queries` are. The cache is that of gqa/reference.py.

    groups   [tokens, top_k]: the chosen groups, each once, and then -1
    slots    [tokens]: each token's own cache slot
    lengths  [tokens]: the length of its sequence up to and with itself
    prompts  [prefill chunks, PLAN_WIDTH]: the plan of the tokens that follow the first `num_decoding`
    """
    ratio = problem.ratio
    format = problem.format
    groups = groups[:, : int((groups >= 0).sum(1).max())]
    members = torch.arange(ratio, device=slots.device)
    all_groups = torch.cat([slots[:, None] // ratio, groups], 1)
    key_slots = (all_groups[..., None] * ratio + members).flatten(1)
    key_slots[:, :ratio].masked_fill_(members >= lengths[:, None] % ratio, -1)

    results = []
    at_once = max(1, _VALUES_AT_ONCE // (key_slots.shape[1] * problem.kv_heads * problem.head_dim))
    for some_queries, their_slots in zip(queries.split(at_once), key_slots.split(at_once), strict=True):
        is_unused = their_slots < 0
        safe_slots = their_slots.clamp(min=0)
        planes = tuple(
            plane[safe_slots // problem.block_size, :, :, safe_slots % problem.block_size]
            for plane in (format.planes(cache, problem.head_dim) if format else (cache,))
        )
        entries = (format.decode(planes).to(problem.dtype) if format else planes[0]).float()
        keys, values = entries.masked_fill(is_unused[..., None, None, None], 0).permute(2, 0, 3, 1, 4)
        scores = some_queries.float().unflatten(1, (problem.kv_heads, -1)) @ keys.mT * problem.head_dim**-0.5
        hidden = is_unused[:, None, None]
        probs = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
        results.append((probs @ values).flatten(1, 2))
    return torch.cat(results).to(problem.dtype)
