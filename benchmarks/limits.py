# SPDX-License-Identifier: Apache-2.0
"""The most that an H100 could do: decode is bound by the bytes of a step, and prefill by its arithmetic."""

from benchmarks.cases import Case, Workload
from hostler_api.models.quantization import declared_quantization

MEMORY_BYTES_PER_SECOND = 3.2e12
SUSTAINED_FLOPS = 675e12
HOST_LINK_BYTES_PER_SECOND = 52e9


def kv_bytes_per_token(case: Case) -> int:
    config = case.config
    values: int = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return values * case.value_bytes


def experts_touched(case: Case, tokens: int) -> float:
    """The expected count in one layer, if routing is uniform."""
    experts, chosen = case.config["num_experts"], case.config["num_experts_per_tok"]
    return float(experts * (1 - (1 - chosen / experts) ** tokens))


def tokens_per_second(case: Case, workload: Workload) -> float:
    config = case.config
    if not workload.steps:
        # Scores and values, two operations each, over half of the prompt on average.
        width = config["num_attention_heads"] * config["head_dim"]
        attention = 2 * config["num_hidden_layers"] * width * workload.prompt
        return float(SUSTAINED_FLOPS / (2 * _weights_touched(case, 1) + attention))
    quantization = declared_quantization(config)
    layers = _weights_touched(case, workload.sequences) * (
        quantization.bits / 8 if quantization else case.value_bytes
    )
    head = config["vocab_size"] * config["hidden_size"] * case.value_bytes
    cached = workload.sequences * (workload.prompt + workload.steps / 2)
    step_bytes = layers + head + cached * kv_bytes_per_token(case)
    return float(workload.sequences * MEMORY_BYTES_PER_SECOND / step_bytes)


def _weights_touched(case: Case, tokens: int) -> float:
    config = case.config
    attention = 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * config["head_dim"]
    if "num_experts" in config:
        mlp = config["num_experts"] + 3 * config["moe_intermediate_size"] * experts_touched(case, tokens)
    else:
        mlp = 3 * config["intermediate_size"]
    return float(config["num_hidden_layers"] * config["hidden_size"] * (attention + mlp))
