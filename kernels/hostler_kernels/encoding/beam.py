# SPDX-License-Identifier: Apache-2.0
"""A beam search for each tile's states, in torch. Its error is about twice that of the exact search.

The ring's last 16 - K bits are fixed at zero, so that the state before the first position is known.
"""

import torch
from torch import Tensor

from hostler_kernels.formats.exl3 import code_values
from hostler_kernels.formats.weight_layout import Codebook
from hostler_kernels.runtime.device import Device

_BEAM_WIDTH = 16
_CANDIDATES_AT_ONCE = 2**19  # stays in the processor's cache


def search(tiles: Tensor, bits: int, codebook: Codebook, device: Device) -> Tensor:
    """Finds the states, [tiles, 256], whose weights come closest to `tiles`."""
    next_values = code_values(codebook, tiles.device).float().view(-1, 2**bits)
    return torch.cat(
        [_search(part, bits, next_values) for part in tiles.split(_CANDIDATES_AT_ONCE // _BEAM_WIDTH >> bits)]
    )


def _search(tiles: Tensor, bits: int, next_values: Tensor) -> Tensor:
    """Searches a few tiles. `next_values` has the weights that can follow a state's low bits."""
    free_bits = 256 * bits - (16 - bits)
    costs = tiles.new_zeros(len(tiles), 1)
    states = torch.zeros_like(costs, dtype=torch.long)
    backpointers = []
    for position in range(256):
        fixed = min(bits, max(0, (position + 1) * bits - free_bits))
        nodes = states % len(next_values)
        options = 2 ** (bits - fixed)
        errors = next_values[:, :: 2**fixed].index_select(0, nodes.flatten()).view(*nodes.shape, options)
        errors -= tiles[:, position, None, None]
        costs = costs[..., None].addcmul(errors, errors).flatten(1)
        # After the last choice every path is kept, so that it also pays for the positions that it fixes.
        kept = min(_BEAM_WIDTH, costs.shape[1]) if (position + 1) * bits < free_bits else costs.shape[1]
        costs, picks = costs.topk(kept, largest=False, sorted=False)
        parents = picks // options
        states = nodes.gather(1, parents) << bits | picks % options << fixed
        backpointers.append((states, parents))
    best = costs.argmin(1, keepdim=True)
    path = []
    for states, parents in reversed(backpointers):
        path.append(states.gather(1, best))
        best = parents.gather(1, best)
    return torch.cat(path[::-1], 1).int()
