# SPDX-License-Identifier: Apache-2.0
"""Quantizes plain matrices. No calibration data is used, so the result depends on the weights alone."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hostler_kernels.encoding import beam, viterbi
from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import CODEBOOK_RMS, EXL3, code_values, hadamard, pack_states, to_tiles
from hostler_kernels.formats.scaled import encode_e4m3
from hostler_kernels.formats.weight_layout import HADAMARD_SIZE
from hostler_kernels.runtime.device import Device


class EncoderError(Exception):
    """The search on this device gave a trellis that is far from its input."""


def encode_fp8_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns E4M3 codes of [outputs, inputs] in the published order, and scales of [outputs, 1]."""
    largest = weight.float().abs().amax(-1, keepdim=True)
    scales = torch.where(largest > 0, largest * (1 / 448), 1)
    return encode_e4m3(weight / scales).view(torch.float8_e4m3fn), scales


def search_name(device: Device) -> str:
    """The trellis search that this device runs: the exact one on a GPU, and a beam search on a CPU."""
    return "viterbi" if device.torch_device.type != "cpu" else "beam"


def target_rms_for(format: EXL3, *, exact: bool) -> float:
    """The RMS that tiles are scaled to. The finer the code, the more a clipped outlier costs."""
    bits = format.half_bits // 2
    fraction = 0.9 if exact else 1.0 if bits == 2 else 0.8
    return CODEBOOK_RMS[format.codebook] * (fraction - 0.05 * max(0, bits - 4))


def encode_exl3(weight: Tensor, format: EXL3, seed: int, device: Device) -> Packed:
    """Quantizes [outputs, inputs]. The format's bits must be a whole number, from 2 on."""
    bits = format.half_bits // 2
    exact = search_name(device) == "viterbi"
    if exact and not viterbi.fits(bits, device):
        raise EncoderError(f"the {device.name} has too little shared memory for {bits} bits")
    target_rms = target_rms_for(format, exact=exact)
    generator = torch.Generator().manual_seed(seed)
    # The two sides share the weights' size, which keeps both scales well within float16's normal range.
    input_rms = float(weight.float().square().mean() ** 0.25) or 1.0
    values, output_scales = _equalize(weight.float(), input_rms, generator)
    values, input_scales = _equalize(values, target_rms, generator)
    tiles = to_tiles(values.T)
    search = viterbi.search if exact else beam.search
    states = search(tiles.flatten(0, 1), bits, format.codebook, device).view(tiles.shape)
    error = (code_values(format.codebook, tiles.device)[states] - tiles).square().mean() / target_rms**2
    if not error <= 4 * 4.0**-bits + 0.01:  # the bound for any code is 4^-K
        raise EncoderError(f"its squared error is {error:.3f} of the variance at {bits} bits")
    return pack_states(states, bits), input_scales, output_scales


def _equalize(matrix: Tensor, target_rms: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Divides each row by a signed scale and transforms the columns, which leaves nearly Gaussian values.

    Returns the transpose, ready for the other side, and the scales.
    """
    count = len(matrix)
    sizes = matrix.square().mean(-1).sqrt()
    # The transform spreads 128 rows over their padding and their empty rows, which must not dilute them.
    filled = pad((sizes > 0).float(), (0, -count % HADAMARD_SIZE)).view(-1, HADAMARD_SIZE).mean(-1)
    sizes = sizes * filled.sqrt().repeat_interleave(HADAMARD_SIZE)[:count] / target_rms
    scales = (sizes * (2 * torch.randint(2, (count,), generator=generator) - 1).to(sizes)).half()
    divided = torch.where(scales[:, None] != 0, matrix / scales[:, None], 0)
    return hadamard(pad(divided.T, (0, -count % HADAMARD_SIZE))), scales
