# SPDX-License-Identifier: Apache-2.0
"""gpt-oss: GQA with sinks and a window on every other layer, and biased experts under a clamped SwiGLU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from hostler_api.models.bounds import Dimension, HeadDim, Positions
from hostler_api.models.components.moe import MoENames
from hostler_api.models.families.llama import ExpertsConfig
from hostler_api.models.quantization_config import declared_quantization
from hostler_api.models.spec import CheckpointSpec, ModelSpec
from hostler_kernels.activation import Activation

_MOE_NAMES = MoENames(
    router="router", stacked=("experts.gate_up_proj.weight", "experts.down_proj.weight"), interleaves=True
)
_CHECKPOINT = CheckpointSpec(
    renames=(
        (r"(\.experts\.(?:gate_up|down)_proj)$", r"\1.weight"),
        (r"(\.experts\.(?:gate_up|down)_proj)_(blocks|scales|bias)$", r"\1.\2"),
    )
)
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class _Config(ExpertsConfig):
    default_rope_theta = 150_000

    head_dim: HeadDim | None = 64
    num_key_value_heads: Dimension | None = 8
    num_experts_per_tok: Dimension | None = 4
    attention_bias: bool = True
    sliding_window: Positions | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0


def gpt_oss(given: Mapping[str, Any]) -> ModelSpec:
    has_rope = given.get("rope_scaling") or given.get("rope_parameters")
    config = _Config.model_validate(given if has_rope else {**given, "rope_parameters": _DEFAULT_ROPE})
    if not config.layer_types:
        config.layer_types = ["sliding_attention", "full_attention"] * config.num_hidden_layers
    quantization = declared_quantization(given)
    format = quantization.format if quantization else None
    moe = replace(
        config.moe(config.intermediate_size, renormalize=True),
        activation=Activation(limit=config.swiglu_limit, alpha=config.swiglu_alpha, up_offset=1),
        bias=True,
        names=_MOE_NAMES,
        # Until there are tensors to ask, the experts are as the two published forms have them.
        is_stacked=format in (None, "mxfp4"),
        is_transposed=format is None,
        has_stacked_biases=True,
        is_padded=format != "exl3",  # EXL3 pads its matrices by itself.
        is_block_fp8=format == "fp8",
    )
    layers = config.windowed_layers(replace(config.attention(), has_sinks=True), config.sliding_window)
    return config.spec([replace(layer, ffn=moe) for layer in layers], checkpoint=_CHECKPOINT)


FAMILIES = {"gpt_oss": gpt_oss}
