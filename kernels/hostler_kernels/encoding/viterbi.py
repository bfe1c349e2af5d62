# SPDX-License-Identifier: Apache-2.0
"""The Viterbi search for each tile's states, which is exact and needs a GPU."""

import torch
from torch import Tensor

from hostler_kernels.formats.exl3 import CODEBOOK_TYPES
from hostler_kernels.formats.weight_layout import Codebook
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program
from hostler_kernels.runtime.device import Device


def fits(bits: int, device: Device) -> bool:
    """Whether the nodes' costs fit the shared memory, beside a tile. At 2 bits they do not on a T4."""
    return (4 << 16 - bits) + 2048 <= device.shared_memory


def search(tiles: Tensor, bits: int, codebook: Codebook, device: Device) -> Tensor:
    """Finds the states, [tiles, 256], whose weights come closest to `tiles`, which is in float32."""
    nodes = 2 ** (16 - bits)
    threads = min(512, nodes // 2)
    ctas = min(len(tiles), 1024 // threads * device.num_sms)
    backpointers = tiles.new_empty(ctas, 256, nodes, dtype=torch.uint8)
    states = torch.empty_like(tiles, dtype=torch.int32)
    program = Program.of(
        "encoding/viterbi.cu", threads, 4 * nodes, Codebook=CODEBOOK_TYPES[codebook], BITS=bits
    )
    launch_program(program, (ctas,), device, tiles.contiguous(), backpointers, states, len(tiles))
    return states
