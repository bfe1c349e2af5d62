# SPDX-License-Identifier: Apache-2.0
"""Real checkpoints from the hub, and tiny random ones that `transformers` writes."""

import functools
import json
import os
import re
import shutil
from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

_TINY = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
# Each family turns on the options that it alone has.
TINY_FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
    "mistral": {"sliding_window": 24, "head_dim": 32},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0},
    },
    "qwen3": {
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10_000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 24,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 8.0,
    },
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 24,
        "final_logit_softcapping": 8.0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "mlp_only_layers": [0],
    },
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 24,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150_000.0,
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
    "kimi_linear": {
        "num_hidden_layers": 3,
        "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 4, "head_dim": 12},
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 48,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}


@functools.cache
def from_hub(repository):
    """A machine with no network names a folder of `owner/name` checkpoints in HOSTLER_TEST_MODELS."""
    from huggingface_hub import snapshot_download

    if (folder := os.environ.get("HOSTLER_TEST_MODELS")) and (Path(folder) / repository).is_dir():
        return Path(folder) / repository
    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{repository} is out of reach: {error}")


def smollm2():
    return from_hub(SMOLLM2)


def granite():
    return from_hub(GRANITE)


def first_layers(source, count, folder):
    """Writes a real checkpoint without its later layers into a new `folder`, and returns the folder."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((source / "config.json").read_text())
    count = min(count, config["num_hidden_layers"])
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    tensors = {
        name: tensor
        for file in source.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if not (layer := re.search(r"layers\.(\d+)", name)) or int(layer[1]) < count
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def settle_gemma4(model):
    """Gives Gemma 4 factors on its layers, and the scale of attention that it has to learn in `k_norm`.

    Without that scale its softmax is so sharp that `transformers` itself is up to 1.5e-4 from its float64.
    """
    if model.config.model_type.startswith("gemma4"):
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 0.9)
            elif name.endswith("k_norm.weight"):
                tensor *= len(tensor) ** -0.5


def tiny_model(family, folder, adjust=None, **overrides):
    """Writes a checkpoint with no tokenizer into `folder`, and returns the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(_TINY | TINY_FAMILIES[family] | overrides))
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Norms start at 1 and biases at 0, where ignoring them would go unseen.
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    settle_gemma4(model)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer += 0.1 * torch.randn_like(buffer)
    if adjust:
        adjust(model)
    model.save_pretrained(folder)
    return Path(folder)
