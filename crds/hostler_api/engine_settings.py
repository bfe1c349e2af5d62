# SPDX-License-Identifier: Apache-2.0
"""`spec.engine`: how the engine runs the model."""

from typing import Literal

from pydantic import Field

from hostler_api.schema import Schema

DType = Literal["auto", "bfloat16", "float16", "float32"]


class KernelSettings(Schema):
    """Which kernel routes may serve."""

    disable: list[str] = Field(default=[], max_length=64)
    """Routes that must not serve, by name. The next route of each operator takes over."""


class EngineSettings(Schema):
    """How the engine runs the model."""

    dtype: DType = "auto"
    """Type of weights and activations. The default, auto, is 16 bits on a GPU and float32 on a CPU."""
    load_format: Literal["Safetensors", "Dummy"] = "Safetensors"
    """Safetensors, the default, reads the checkpoint. Dummy makes seeded random weights, for sizing."""
    max_model_len: int | None = Field(default=None, ge=16, le=2**24)
    """Most tokens in one sequence, prompt and output together. Default: the model's limit, or what fits."""
    max_sequences: int | None = Field(default=None, ge=1, le=1024)
    """Most sequences that run at once. Default: 64 on a GPU and 8 on a CPU."""
    max_batch_tokens: int | None = Field(default=None, ge=16, le=2**16)
    """Most tokens in one step; longer prompts go in chunks. Default: 8192 on a GPU and 256 on a CPU."""
    kernels: KernelSettings = KernelSettings()
    """Which kernel routes may serve."""
