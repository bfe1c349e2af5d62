# SPDX-License-Identifier: Apache-2.0
"""How each weight format lies in memory, and what it decodes to."""

from hostler_kernels.formats.layout import Format, Packed, Plain
from hostler_kernels.formats.scaled import FP8, MXFP4, NVFP4

__all__ = ["FP8", "MXFP4", "NVFP4", "Format", "Packed", "Plain"]
