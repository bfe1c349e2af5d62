# SPDX-License-Identifier: Apache-2.0
"""Translates a spec into the command lines of vLLM and LMCache."""

import json

from hostler_api.deployment import DeploymentSpec
from hostler_api.engine_config import EngineConfig
from hostler_api.spec.layout_rules import takes_every_gpu
from hostler_operator.vllm.flags import FIELD_FLAGS

LMCACHE_PORT = 5555
LMCACHE_HTTP_PORT = 8089
_MIDDLEWARE = "hostler_vllm.guard.Guard"
# Each tool syntax has a tool-call parser in vLLM, and perhaps a reasoning parser.
_PARSERS = {
    "Hermes": ("hermes", None),
    "Qwen": ("qwen3_coder", "qwen3"),
    "GLM": ("glm47", "glm45"),
    "DeepSeek": ("deepseek_v4", "deepseek_v4"),
    "DeepSeekV3": ("deepseek_v3", None),
    "Llama3": ("llama3_json", None),
    "Mistral": ("mistral", None),
    "Granite": ("granite", None),
    "Harmony": ("openai", "openai_gptoss"),
    "Gemma4": ("gemma4", "gemma4"),
    "Kimi": ("kimi_k2", "kimi_k2"),
}


def vllm_arguments(spec: DeploymentSpec, config: EngineConfig, port: int) -> list[str]:
    """Returns the arguments of `vllm serve`. What the spec leaves unset is left to vLLM."""
    tool_parser, reasoning_parser = _PARSERS.get(spec.server.tool_syntax, (None, None))
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": LMCACHE_PORT},
    }
    options = {
        "--port": port,
        "--middleware": _MIDDLEWARE,
        **_field_options(spec, config),
        "--tool-call-parser": tool_parser,
        "--reasoning-parser": reasoning_parser,
        "--kv-transfer-config": json.dumps(connector) if spec.kv_cache.dram_bytes else None,
    }
    return [
        config.model.source.partition("://")[2],
        *("--served-model-name", *config.model.names),
        *(f"{name}={value}" for name, value in options.items() if value),
        *(["--enable-auto-tool-choice"] if tool_parser else []),
        *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
        *spec.vllm.args,
    ]


def _field_options(spec: DeploymentSpec, config: EngineConfig) -> dict[str, str]:
    """Returns the flag of each field that is set, or that another field implies."""
    written = spec.model_dump(include={"engine", "kv_cache", "server"}, exclude_unset=True)
    values = {f"{group}.{name}": value for group, fields in written.items() for name, value in fields.items()}
    if spec.engine.asked_speculation is None:
        values.pop("engine.speculation", None)
    values["model.revision"] = config.model.revision
    sizes = spec.parallelism.model_dump() | (
        {"tensor": spec.resources.gpu_count} if takes_every_gpu(spec) else {}
    )
    values |= {f"parallelism.{name}": size for name, size in sizes.items() if size > 1}
    if spec.kv_cache.blocks:  # A number of blocks means nothing without their size.
        values["kvCache.blockSize"] = spec.kv_cache.block_size
    if effort := spec.server.reasoning_effort:
        thinking = (
            {"enable_thinking": False, "thinking": False}
            if effort == "none"
            else {"reasoning_effort": effort}
        )
        values["server.defaultChatTemplateKwargs"] = {**thinking, **spec.server.default_chat_template_kwargs}
    return {
        flag.name: flag.kind.write(values[flag.path])
        for flag in FIELD_FLAGS
        if flag.is_passed_on and values.get(flag.path)
    }


def lmcache_arguments(spec: DeploymentSpec) -> list[str] | None:
    """Returns the arguments of `lmcache server`, or None with no tier. The supervisor adds the disk tier."""
    dram_gib = spec.kv_cache.dram_bytes / 2**30
    if not dram_gib:
        return None
    return [
        *("--host=127.0.0.1", f"--port={LMCACHE_PORT}"),
        *("--http-host=127.0.0.1", f"--http-port={LMCACHE_HTTP_PORT}"),
        f"--l1-size-gb={dram_gib:g}",
        "--no-l1-use-lazy" if dram_gib < 1 else f"--l1-init-size-gb={min(20, int(dram_gib))}",
        f"--max-gpu-workers={max(1, spec.resources.gpu_count)}",
        *("--eviction-policy=LRU", "--l2-prefetch-policy=retain"),
        *spec.vllm.lmcache_args,
    ]
