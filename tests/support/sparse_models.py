# SPDX-License-Identifier: Apache-2.0
"""Tiny random models of the sparse families, in which every mechanism bites, with their draft layers."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 128
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
_COMMON |= {"num_experts_per_tok": 2, "max_position_embeddings": 512}
# With fewer index heads, scores of exactly zero tie, and `transformers` breaks ties as it pleases.
_INDEXER = {"index_n_heads": 16, "index_head_dim": 16}
CONFIGS = {
    "glm_moe_dsa": _COMMON | _INDEXER | {
        "num_hidden_layers": 3, "intermediate_size": 96, "first_k_dense_replace": 1, "n_routed_experts": 8,
        "q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8,
        "v_head_dim": 16, "num_key_value_heads": 4, "index_topk": 8, "index_topk_pattern": "FFS",
        "index_share_for_mtp_iteration": True,
    },
}  # fmt: skip


def randomized(family, seed=0, **overrides):
    """The default start leaves biases and norms where ignoring them would go unseen."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **(CONFIGS[family] | overrides))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.15) if tensor.ndim > 1 else tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def norm(values, weight, epsilon):
    return torch.nn.functional.rms_norm(values, weight.shape, weight, epsilon)


class GlmDraft(torch.nn.Module):
    """The draft layer as the one layer of a second oracle, whose final norm is the draft's."""

    def __init__(self, target):
        super().__init__()
        sizes = {key: getattr(target.config, key) for key in CONFIGS["glm_moe_dsa"] if "pattern" not in key}
        self.body = randomized(
            "glm_moe_dsa", 1, **sizes | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        )
        size = target.config.hidden_size
        self.enorm, self.hnorm = (torch.nn.Parameter(1 + 0.1 * torch.randn(size)) for _ in "eh")
        self.eh_proj = torch.nn.Parameter(0.15 * torch.randn(size, 2 * size))

    def hidden_of(self, target, tokens):
        return target.model(tokens).last_hidden_state

    def forward(self, target, hidden, following):
        """The logits, and what the next draft starts from."""
        embedded = target.model.embed_tokens(following) * (torch.arange(following.shape[1]) > 0)[:, None]
        joined = (
            torch.cat([norm(embedded, self.enorm, 1e-5), norm(hidden, self.hnorm, 1e-5)], -1) @ self.eh_proj.T
        )
        carried = self.body.model(inputs_embeds=joined).last_hidden_state
        return target.lm_head(carried), carried

    def published(self, saved, layers):
        stem = f"model.layers.{layers}."
        tensors = {
            name.replace("model.layers.0.", stem): each for name, each in saved.items() if ".layers." in name
        }
        own = {
            "enorm": self.enorm,
            "hnorm": self.hnorm,
            "eh_proj": self.eh_proj,
            "shared_head.norm": saved["model.norm.weight"],
        }
        return tensors | {f"{stem}{name}.weight": each.data for name, each in own.items()}


DRAFTS = {"glm_moe_dsa": GlmDraft}


def save(target, draft, folder):
    draft.body.save_pretrained(folder / "draft")
    target.save_pretrained(folder)
    tensors = draft.published(load_file(folder / "draft/model.safetensors"), target.config.num_hidden_layers)
    tensors |= load_file(folder / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1})
    )
    return folder


def sparse_model(family, folder, **overrides):
    """Writes it, and returns the oracles of the model and of its draft layer."""
    target = randomized(family, **overrides)
    draft = DRAFTS[family](target)
    save(target, draft, folder)
    return target, draft
