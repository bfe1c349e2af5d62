# SPDX-License-Identifier: Apache-2.0
"""What `config.json` says about quantized weights. Each weight's tensors have the last word."""

from collections.abc import Mapping
from typing import Any, Literal

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

FormatName = Literal["fp8", "nvfp4", "mxfp4"]
BITS_WITH_SCALES: dict[FormatName, float] = {"fp8": 8 + 32 / 128**2, "nvfp4": 4 + 8 / 16, "mxfp4": 4 + 8 / 32}

# For each method, the key that tells its variants apart, and the variants that we read.
_METHODS: dict[str, tuple[str, dict[str, FormatName]]] = {
    "fp8": ("weight_block_size", {"[128, 128]": "fp8"}),
    "modelopt": ("quant_algo", {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4"}),
    "compressed-tensors": ("format", {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}),
}


def declared_format(config: Mapping[str, Any]) -> FormatName | None:
    settings = config.get("quantization_config")
    if not settings:
        return None
    method = (
        str(settings.get("quant_method", "modelopt")) if isinstance(settings, dict) else "a malformed config"
    )
    if method in _METHODS:
        key, variants = _METHODS[method]
        if settings.get("transform_config"):
            key = "transform_config"  # rotations that the activations would need too
        if found := variants.get(str(settings.get(key))):
            return found
        method += f" and this {key}"
    raise HostlerError(
        Reason.UNSUPPORTED_MODEL,
        f"The checkpoint is quantized with {method}, which is not supported. "
        "Use one in block-FP8, NVFP4, MXFP4 or 16 bits.",
    )
