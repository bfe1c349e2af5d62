# SPDX-License-Identifier: Apache-2.0
"""The models that are measured, their workloads, and their targets beside vLLM."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from benchmarks import published
from benchmarks.published import DEEPSEEK, QWEN

LEAD_TOKENS = 8  # decoded before the clock starts
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


@dataclass(frozen=True)
class Traffic:
    """Each client sends several requests in turn, with lengths between these and the workload's own."""

    requests: int
    min_prompt: int
    min_steps: int


@dataclass(frozen=True)
class Workload:
    prompt: int
    sequences: int = 1
    steps: int = 0  # decode steps to time; with none, the prefill is timed
    repeats: int = 3
    draft_depth: int = 0  # of MTP; such a row has an engine of its own, and counts steps
    sampling: dict[str, float] = field(default_factory=dict)  # greedy, if empty
    traffic: Traffic | None = None

    @property
    def length(self) -> int:
        """The most tokens that one sequence comes to."""
        return self.prompt + LEAD_TOKENS + self.steps


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]  # the model's config.json
    rows: dict[str, Workload]
    engine: dict[str, Any]
    prefix: int  # tokens that the tier rows restore
    value_bytes: int = 2
    needs_gpu: bool = True
    vllm: dict[str, float] = field(default_factory=dict)  # tokens a second: version 0.26.0 on an H100
    min_share: float | None = None  # of the card's limit, that decode must reach; such a case has no peer
    targets: dict[str, float] = field(default_factory=dict)  # each row's least ratio to its baseline
    kv_cache: dict[str, Any] = field(default_factory=dict)
    pose: str | None = None  # the card that the GPU poses as

    def sized_for(self, workloads: Iterable[Workload]) -> Self:
        """Raises the engine's limits where these need it, and so leaves them alone for the standard rows."""
        sequences, length = self.engine["maxSequences"], self.engine["maxModelLen"]
        for workload in workloads:
            sequences = max(sequences, workload.sequences)
            length = max(length, workload.length)
        positions = max(length, self.config["max_position_embeddings"])
        return replace(
            self,
            config=self.config | {"max_position_embeddings": positions},
            engine=self.engine | {"maxSequences": sequences, "maxModelLen": length},
        )


class Suite(NamedTuple):
    """The cases and the rows that run where the filters name none."""

    cases: tuple[str, ...]
    rows: tuple[str, ...]


def _rows(context: int, steps: int, shrink: int = 1) -> dict[str, Workload]:
    """`shrink` divides the other lengths."""

    def tokens(count: int) -> int:
        return max(16, count // shrink)

    def traffic(clients: int, requests: int, prompts: tuple[int, int], answers: tuple[int, int]) -> Workload:
        least = Traffic(requests, min_prompt=tokens(prompts[0]), min_steps=tokens(answers[0]))
        return Workload(tokens(prompts[1]), clients, tokens(answers[1]), repeats=1, traffic=least)

    return {
        "prefill-3k": Workload(tokens(3072), repeats=15),
        "prefill-32k": Workload(tokens(32768)),
        "ttft-128": Workload(tokens(128), repeats=15),
        "ttft-3k": Workload(tokens(3072), repeats=15),
        "ttft-12k": Workload(tokens(12288)),
        **{f"decode-c{count}": Workload(context, count, steps) for count in (1, 3, 8, 20, 64)},
        "decode-12k": Workload(tokens(12288), 1, steps),
        "decode-32k": Workload(tokens(32768), 1, steps),
        "sampled-c8": Workload(context, 8, steps, sampling=_SAMPLING),
        "chat-c48": traffic(48, 3, prompts=(200, 1200), answers=(50, 250)),
        "burst-c256": traffic(256, 2, prompts=(64, 160), answers=(64, 128)),
    }


def _qwen3(layers: int, hidden: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": 32,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": 151936,
        "eos_token_id": 151645,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **rest,
    }


DENSE = _qwen3(36, 4096, 8, intermediate_size=12288)  # the shape of Qwen3-8B
MOE = _qwen3(48, 2048, 4, intermediate_size=6144) | {  # the shape of Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_14B = _qwen3(40, 5120, 8, intermediate_size=17408, num_attention_heads=40)
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_TINY = _qwen3(2, 64, 2, intermediate_size=128, num_attention_heads=4, vocab_size=512, eos_token_id=2)

STANDARD_ROWS = ("prefill-3k", "prefill-32k", "decode-c1", "decode-c8", "decode-c64", "decode-32k")
_FULL_ROWS = _rows(1024, 256)
# A recurrent model's states for 256 sequences would crowd the card.
_HYBRID_ROWS = {row: workload for row, workload in _FULL_ROWS.items() if workload.sequences <= 64}
_FULL_ENGINE = {"dtype": "bfloat16", "maxModelLen": 33280, "maxSequences": 64, "maxBatchTokens": 8192}

# Multiples of the speed of vLLM 0.36 on the same H100.
_TARGET_CASES = ("moe-nvfp4", "qwen38-12", "14b-fp8", "llama-1b")
_TARGETS = {
    "ttft-128": (1.8, 1.8, 1.2, 2.3),
    "ttft-3k": (2.0, 1.4, 1.05, 1.5),
    "ttft-12k": (1.3, 1.3, 1.05, 1.25),
    "decode-c1": (3.3, 2.3, 1.35, 1.85),
    "decode-c3": (2.4, 1.9, 1.3, 1.8),
    "decode-c8": (1.9, 1.6, 1.25, 1.75),
    "decode-c20": (1.5, 1.25, 1.2, 1.5),
    "sampled-c8": (1.9, 1.7, 1.25, 1.9),
    "chat-c48": (2.0, 2.0, 1.2, 1.7),
    "burst-c256": (1.6, None, 1.1, 2.4),
}
_LEVEL = dict.fromkeys(_TARGETS, 1.0)


def _full(config: dict[str, Any], *vllm: float) -> Case:
    recorded = dict(zip(STANDARD_ROWS, vllm, strict=True)) if vllm else {}
    return Case(config, _FULL_ROWS, _FULL_ENGINE, 32768, vllm=recorded)


def _sparse(config: dict[str, Any]) -> Case:
    return Case(config, _HYBRID_ROWS | {"mtp-c1": Workload(1024, 1, 256, draft_depth=3)}, _FULL_ENGINE, 32768)


def _family(config: dict[str, Any], architecture: str, **changes: Any) -> Case:
    """vLLM picks its model by the architecture."""
    config = config | {"architectures": [architecture], "dtype": "bfloat16"} | changes
    is_hybrid = any(key.startswith("linear_") for key in config)
    return Case(config, _HYBRID_ROWS if is_hybrid else _FULL_ROWS, _FULL_ENGINE, 32768, targets=_LEVEL)


# The delta net's two small gates, the routers and the head stay in 16 bits, as in published checkpoints.
_KEPT = ["lm_head", r"re:.*\.in_proj_[ab]$", r"re:.*\.mlp\.gate$", r"re:.*\.shared_expert_gate$"]
_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
    "ignore": _KEPT,
}
_QWEN_FP8 = _FP8 | {
    "activation_scheme": "dynamic",
    "modules_to_not_convert": [
        f"model.layers.{layer}.linear_attn.in_proj_{gate}" for layer in range(64) for gate in "ab"
    ],
}
_GLM_LAYERS = 11  # The most that fit an H100.
_GLM_FP8 = _FP8 | {
    "modules_to_not_convert": [
        f"model.layers.{layer}.self_attn" for layer in range(_GLM_LAYERS) if layer % 4 != 3
    ]
}
# All but the routed experts, as in the published checkpoint.
_QWEN_NVFP4 = _NVFP4 | {
    "ignore": [
        *("lm_head", "*.embed_tokens", "*.self_attn.*", "*.linear_attn.*", "*.mlp.gate"),
        *("*.mlp.shared_expert*", "*hyper_connection*", "*.ple.*"),
    ]
}
FAMILY_CASES = {
    "qwen3.8-27b-fp8": _family(published.QWEN3_8_27B, "Qwen3_5ForCausalLM", quantization_config=_QWEN_FP8),
    "qwen3.8-27b-int4": _family(published.QWEN3_8_27B, "Qwen3_5ForCausalLM", quantization_config=_INT4),
    "qwen3.6-35b-int4": _family(
        published.QWEN3_6_35B_A3B, "Qwen3_5MoeForCausalLM", quantization_config=_INT4
    ),
    "gpt-oss-20b": _family(published.GPT_OSS_20B, "GptOssForCausalLM"),
    "gemma4-e2b-bf16": _family(published.GEMMA4_E2B, "Gemma4ForCausalLM"),
    "gemma4-26b-bf16": _family(
        published.GEMMA4_26B_A4B,
        "Gemma4ForCausalLM",
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
    ),
    "glm5.3-flash-fp8": replace(
        _family(
            published.GLM_5_3_FLASH,
            "Glm5NextForConditionalGeneration",
            num_hidden_layers=_GLM_LAYERS,
            quantization_config=_GLM_FP8,
        ),
        min_share=0.6,
    ),
}
CASES = {
    "dense-bf16": _full(DENSE, 39364, 25777, 146, 1086, 5853, 118),
    "moe-bf16": _full(MOE, 51058, 28049, 213, 676, 2499, 170),
    "moe-fp8": _full(MOE | {"quantization_config": _FP8}, 46774, 28468, 233, 970, 3825, 181),
    "moe-nvfp4": _full(MOE | {"quantization_config": _NVFP4}, 32393, 21696, 229, 1134, 4510, 179),
    "qwen38-12": _family(
        QWEN,
        "Qwen4ExpForConditionalGeneration",
        model_type="qwen4_exp_text",
        num_hidden_layers=12,
        ngram_vocab_size_base=100_000,
        ple_embedding_dtype="float8_e4m3fn",
        mamba_ssm_dtype="float32",
        rope_parameters=published.QWEN3_8_27B["rope_parameters"],
        quantization_config=_QWEN_NVFP4,
    ),
    "14b-fp8": _full(_QWEN3_14B | {"quantization_config": _FP8 | {"activation_scheme": "dynamic"}}),
    "llama-1b": _family(published.LLAMA_3_2_1B, "LlamaForCausalLM"),
    # These need an H200, and run only when they are named.
    "qwen38-nvfp4": _sparse(QWEN | {"quantization_config": _NVFP4, "ple_embedding_dtype": "float8_e4m3fn"}),
    "deepseek-half": _sparse(DEEPSEEK | {"num_hidden_layers": 22}),
    **FAMILY_CASES,
    # Proves the benchmark itself on a CPU. It runs only when it is named.
    "tiny": Case(
        _TINY,
        _rows(8, 96, shrink=32),
        {"dtype": "float32", "maxModelLen": 1152, "maxSequences": 64, "maxBatchTokens": 256},
        prefix=1024,
        value_bytes=4,
        needs_gpu=False,
        targets=_LEVEL,
    ),
}
CASES |= {
    name: replace(
        CASES[name], targets={row: ratio for row, own in _TARGETS.items() if (ratio := own[column])}
    )
    for column, name in enumerate(_TARGET_CASES)
}
DEFAULT_CASES = ("dense-bf16", "moe-bf16", "moe-fp8", "moe-nvfp4")
DEFAULT_TIER_CASE = "dense-bf16"
DEFAULT_SUITE = Suite(DEFAULT_CASES, (*STANDARD_ROWS, "mtp-c1"))
SUITES = {
    "targets": Suite(_TARGET_CASES, tuple(_TARGETS)),
    "families": Suite(tuple(FAMILY_CASES), ("ttft-128", "ttft-3k", "ttft-12k", "decode-c1", "decode-c8")),
}
