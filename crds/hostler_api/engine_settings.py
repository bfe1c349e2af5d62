# SPDX-License-Identifier: Apache-2.0
"""`spec.engine`: how the engine runs the model."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hostler_api.draft_depths import MAX_DEPTH
from hostler_api.json_object import JsonObject
from hostler_api.schema import Rule, RuledSchema, Schema

DType = Literal["auto", "bfloat16", "float16", "float32"]
RouteName = Annotated[str, Field(max_length=63)]
# What `kernels.enable` takes, for those that cannot import the kernels. A test holds it to their table.
LOSSY_ROUTES = ("linear.qpn8", "linear.fp8-lossy", "experts.fp8-lossy", "online.qpn8", "online.exl3")


class KernelSettings(RuledSchema):
    """Which kernel routes may serve, and their sizes."""

    enable: list[RouteName] = Field(default=[], max_length=16)
    """Lossy routes that may serve, by name, such as online.exl3 or linear.fp8-lossy."""
    disable: list[str] = Field(default=[], max_length=128)
    """Routes that must not serve, by name, even if enabled. The next route of each operator takes over."""
    online_bits: int | None = Field(default=None, ge=2, le=8)
    """Bits for a weight under online.exl3. Default: 6."""
    decode_window: int | None = Field(default=None, ge=1, le=1024)
    """Most rows that EXL3 experts take in one grid. Default: a decode step's, of maxSequences or else 64."""
    prefill_arena_rows: int = Field(default=2048, ge=16, le=2**16)
    """Rows that EXL3 experts keep scratch memory for; a larger batch goes in slices. Default: 2048."""

    rules: ClassVar = (
        Rule(
            "onlineBits",
            "needs online.exl3 in enable",
            "!has(self.onlineBits) || (has(self.enable) && 'online.exl3' in self.enable)",
            lambda kernels: kernels.online_bits is None or "online.exl3" in kernels.enable,
        ),
    )


class Speculation(RuledSchema):
    """Drafts several tokens and verifies them in one step. The output is the same as without."""

    method: Literal["MTP", "NGram", "None"]
    """MTP runs the checkpoint's draft layer. NGram repeats what followed the same tokens. None is off."""
    depth: int = Field(default=3, ge=1, le=MAX_DEPTH)
    """Most tokens in a draft; each step picks how many. Above 5, lookup extends MTP's first 3. Default: 3."""
    min_depth: int = Field(default=0, ge=0, le=MAX_DEPTH)
    """Fewest tokens that a step picks. Default: 0, or depth if that is at most 5 and memory is tight."""
    draft_head: Literal["Shared", "FP8"] = "Shared"
    """The head that MTP drafts with: the model's own, which is the default, or a copy in FP8."""

    rules: ClassVar = (
        Rule(
            "draftHead",
            "needs the method MTP",
            "!has(self.draftHead) || self.draftHead == 'Shared' || self.method == 'MTP'",
            lambda speculation: speculation.draft_head == "Shared" or speculation.method == "MTP",
        ),
        Rule(
            "minDepth",
            "must not exceed depth",
            "!has(self.minDepth) || self.minDepth <= (has(self.depth) ? self.depth : 3)",
            lambda speculation: speculation.min_depth <= speculation.depth,
        ),
    )


class EngineSettings(Schema):
    """How the engine runs the model."""

    dtype: DType = "auto"
    """Type of weights and activations. The default, auto, is 16 bits on a GPU and float32 on a CPU."""
    load_format: Literal["Safetensors", "Dummy"] = "Safetensors"
    """Safetensors, the default, reads the checkpoint. Dummy makes seeded random weights, for sizing."""
    hf_overrides: JsonObject = Field(default={})
    """Keys that replace those of the model's config.json, such as `rope_scaling`. Default: none."""
    max_model_len: int | None = Field(default=None, ge=16, le=2**24)
    """Most tokens in one sequence, prompt and output together. Default: the model's limit, or what fits."""
    max_sequences: int | None = Field(default=None, ge=1, le=1024)
    """Most sequences that run at once. Default: 64 to 256 on a GPU, by its memory, and 8 on a CPU."""
    max_batch_tokens: int | None = Field(default=None, ge=16, le=2**16)
    """Most tokens in one step; longer prompts go in chunks. Default: 8192 on a GPU and 256 on a CPU."""
    pace_prefill: bool = True
    """Whether a GPU runs prompts in smaller chunks while others decode, to keep their pace. Default: true."""
    gpu_memory_utilization: float = Field(default=0.96, ge=0.01, le=1)
    """Share of each GPU's memory that the engine stays within, counting other processes. Default: 0.96."""
    speculation: Speculation | None = None
    """Drafts several tokens and verifies them in one step. Default: on a GPU, MTP or NGram if it fits."""
    kernels: KernelSettings = KernelSettings()
    """Which kernel routes may serve, and their sizes."""

    @property
    def asked_speculation(self) -> Speculation | None:
        """The drafts that these settings ask for by name."""
        return None if self.speculation is None or self.speculation.method == "None" else self.speculation

    @property
    def leaves_speculation_open(self) -> bool:
        """Whether the default applies. A null turns speculation off, since an older engine can read that."""
        return "speculation" not in self.model_fields_set
