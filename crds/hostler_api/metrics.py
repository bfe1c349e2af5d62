# SPDX-License-Identifier: Apache-2.0
"""The metrics that engines and the operator export. Where vLLM has a name for one, it has that name."""

from enum import Enum, StrEnum
from typing import Literal

COMMON_LABELS = ("model_name", "engine")
# What Prometheus makes of an engine pod's namespace and of its label hostler.dev/deployment.
DEPLOYMENT_LABELS = ("namespace", "hostler_dev_deployment")
OPERATOR_INFO = "hostler_operator_info"  # It is 1 while an operator runs, and has its `version`.
# The gates and the canary send this header. It changes the series that a request is counted in.
QUALIFICATION_HEADER = "x-hostler-qualification"
# With this value, a request takes none of the default's drafts, so that its answer does not depend on timing.
PLAIN_MARK = "true"
# With this word and its signature as the value, the request's steps also verify as many drafts as they can.
ALL_DRAFTS = "all-drafts"


class RestartCause(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    OOM = "oom"
    HOST_OOM = "host_oom"
    NODE_LOST = "node_lost"


class MetricFamily(Enum):
    """A table of metrics. Each member has its exported name, its meaning, and any labels of its own."""

    def __init__(self, exported: str, meaning: str, *labels: str) -> None:
        self.exported = exported
        self.meaning = meaning
        self.labels = labels

    @property
    def kind(self) -> Literal["counter", "gauge", "histogram"]:
        if self.exported.endswith("_total"):
            return "counter"
        if self.exported in ("hostler_idle_duration_seconds", "hostler_link_latency_seconds"):
            return "gauge"
        return "histogram" if self.exported.endswith(("_seconds", "_tokens")) else "gauge"


class Metric(MetricFamily):
    """An engine's metrics, labelled with `COMMON_LABELS`."""

    RUNNING = "vllm:num_requests_running", "Sequences that are running."
    WAITING = "vllm:num_requests_waiting", "Sequences in the queue."
    WAITING_BY_REASON = (
        "vllm:num_requests_waiting_by_reason",
        "Sequences that wait for room (capacity), or for a restore or a grammar (deferred).",
        "reason",
    )
    KV_CACHE_USAGE = "vllm:kv_cache_usage_perc", "Share of the device's blocks in use, from 0 to 1."
    CACHE_CONFIG = "vllm:cache_config_info", "The size of the device's cache.", "block_size", "num_gpu_blocks"
    PREEMPTIONS = "vllm:num_preemptions_total", "Sequences that gave up their blocks."
    FINISHED = (
        "vllm:request_success_total",
        "Users' sequences that ended: stop, length, abort, error.",
        "finished_reason",
    )
    PREFIX_QUERIES = "vllm:prefix_cache_queries_total", "Tokens looked up on the device."
    PREFIX_HITS = "vllm:prefix_cache_hits_total", "Tokens found on the device."
    EXTERNAL_QUERIES = "vllm:external_prefix_cache_queries_total", "Tokens looked up in the tiers."
    EXTERNAL_HITS = "vllm:external_prefix_cache_hits_total", "Tokens restored from the tiers."
    PROMPT_TOKENS = "vllm:prompt_tokens_total", "Prompt tokens, cached ones included."
    GENERATION_TOKENS = "vllm:generation_tokens_total", "Tokens generated."
    DRAFTS = "vllm:spec_decode_num_drafts_total", "Drafts verified."
    DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens_total", "Tokens in those drafts."
    ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were right."
    ACCEPTED_BY_POSITION = (
        "vllm:spec_decode_num_accepted_tokens_per_pos_total",
        "The same, by their place in the draft, from 0.",
        "position",
    )
    PROMPT_LENGTH = "vllm:request_prompt_tokens", "Prompt tokens of a sequence."
    GENERATION_LENGTH = "vllm:request_generation_tokens", "Tokens that a sequence generated."
    TIME_TO_FIRST_TOKEN = "vllm:time_to_first_token_seconds", "From arrival to the first token."
    INTER_TOKEN_LATENCY = "vllm:inter_token_latency_seconds", "Between two outputs of a sequence."
    TIME_PER_TOKEN = "vllm:request_time_per_output_token_seconds", "A sequence's mean time for a later token."
    REQUEST_LATENCY = "vllm:e2e_request_latency_seconds", "From arrival to the last token."
    QUEUE_TIME = "vllm:request_queue_time_seconds", "In the queue, before the first step."
    PREFILL_TIME = "vllm:request_prefill_time_seconds", "From the first step to the first token."
    DECODE_TIME = "vllm:request_decode_time_seconds", "From the first token to the last."
    INFERENCE_TIME = "vllm:request_inference_time_seconds", "From the first step to the last token."

    READY = "hostler_engine_ready", "1 while the engine runs and has warmed up."
    WEIGHTS_LOADED = "hostler_weights_loaded_ratio", "While the engine starts, from 0 to 1."
    RESTARTS = (
        "hostler_engine_restarts_total",
        "Restarts in place: crash, hang, oom, host_oom, node_lost.",
        "cause",
    )
    IDLE = (
        "hostler_idle_duration_seconds",
        "Since the engine first got ready, or a user's last POST ended. 0 while one is in flight.",
    )
    STEPS = "hostler_steps_total", "Steps run."
    OOMS = "hostler_ooms_total", "Allocations that failed in a step."
    COMPILATIONS = "hostler_compilations_after_warmup_total", "Kernels compiled after warm-up."
    PEAK_MEMORY = (
        "hostler_device_memory_peak_bytes",
        "Most memory held on the device since the engine started.",
    )
    MEMORY_BUDGET = "hostler_device_memory_budget_bytes", "Device memory that the engine stays within."
    GPU_MEMORY_USED = "hostler_gpu_memory_used_bytes", "Memory in use now, by any process.", "gpu", "uuid"
    GPU_MEMORY_TOTAL = "hostler_gpu_memory_total_bytes", "Memory that the GPU has.", "gpu", "uuid"
    GPU_UTILIZATION = (
        "hostler_gpu_utilization_ratio",
        "Share of the last moment in which a kernel ran, from 0 to 1.",
        "gpu",
        "uuid",
    )
    ROUTE = (
        "hostler_route_info",
        "The route that serves an operator from a row count on.",
        "operator",
        "route",
        "min_rows",
    )
    FALLBACK = "hostler_route_fallback_info", "A route that was admitted but cannot serve.", "route", "reason"
    LOSSY = "hostler_lossy_route_info", "A lossy route that serves.", "route"
    LINK_BANDWIDTH = (
        "hostler_link_bytes_per_second",
        "Bandwidth each way between two ranks, at start.",
        "ranks",
    )
    LINK_LATENCY = "hostler_link_latency_seconds", "Time of a small exchange between them, at start.", "ranks"
    LINK_PEER_ACCESS = "hostler_link_peer_access", "1 if they can write to each other's memory.", "ranks"
    SLOW_LINK = "hostler_slow_link_info", "A slow link, with its likely cause and remedy.", "problem"
    PEER_LEVEL = "hostler_nccl_peer_level_info", "NCCL_P2P_LEVEL, if it is not NCCL's default.", "level"
    ARENA = "hostler_expert_arena_bytes", "Scratch memory of the EXL3 experts."
    FRONTEND_CPU = (
        "hostler_frontend_cpu_seconds_total",
        "CPU time of the process that serves HTTP and tokenizes.",
    )
    EVENT_LOOP_CPU = (
        "hostler_event_loop_cpu_seconds_total",
        "The part of it on the event loop, which is full at a rate of 1.",
    )
    EVENT_LOOP_LAG = "hostler_event_loop_lag_seconds", "How late the event loop runs a task that is due."
    RESPONSES = "hostler_http_responses_total", "Responses to users.", "path", "status"
    QUALIFICATION_RESPONSES = (
        "hostler_qualification_responses_total",
        "Responses to the gates and the canary.",
        "path",
        "status",
    )
    QUALIFICATION_FINISHED = (
        "hostler_qualification_sequences_total",
        "Sequences of the gates and the canary that ended.",
        "finished_reason",
    )

    TIER_ENABLED = (
        "hostler_cache_tier_enabled",
        "0 while the folder is locked, or after the disk failed.",
        "tier",
    )
    TIER_CAPACITY = "hostler_cache_tier_capacity_bytes", "The tier's bound.", "tier"
    TIER_USED = "hostler_cache_tier_used_bytes", "What the tier holds.", "tier"
    TIER_HITS = "hostler_cache_tier_hit_tokens_total", "Tokens restored from the tier.", "tier"
    TIER_RECOMPUTED = (
        "hostler_cache_tier_recomputed_tokens_total",
        "Tokens that it held but were faster to compute.",
        "tier",
    )
    TIER_STORED = "hostler_cache_tier_stored_total", "Entries written.", "tier"
    TIER_EVICTIONS = "hostler_cache_tier_evictions_total", "Entries evicted.", "tier"
    TIER_REJECTED = "hostler_cache_tier_rejected_total", "Entries found damaged, partial or gone.", "tier"
    TIER_DROPPED = "hostler_cache_tier_dropped_total", "Entries not written, as the tier fell behind.", "tier"
    TIER_FAILURES = "hostler_cache_tier_failures_total", "Faults that turned the tier off.", "tier"


class OperatorMetric(MetricFamily):
    """The operator's metrics, labelled with `DEPLOYMENT_LABELS`."""

    CONDITION = "hostler_deployment_condition", "1 if the condition is True, else 0.", "type", "reason"
    REPLICAS = "hostler_deployment_replicas", "Replicas that are desired, ready or updated.", "state"
    REVISION = (
        "hostler_deployment_revision_info",
        "The target, current and failed revisions.",
        "role",
        "revision",
        "reason",
    )
    EVENTS = "hostler_deployment_events_total", "Events posted since the operator started.", "reason"
    CONTAINER_RESTARTS = (
        "hostler_deployment_container_restarts_total",
        "Restarts of an engine's container, by how the last one ended.",
        "reason",
    )
    EVICTIONS = "hostler_deployment_evictions_total", "Pods that were evicted or preempted.", "reason"
    GATE_SCORE = "hostler_deployment_gate_score", "A kept revision's score in a gate.", "revision", "gate"
    DOWNLOAD = "hostler_deployment_download_bytes", "Of a download into model.cache: done or total.", "state"


class GatewayMetric(MetricFamily):
    """A gateway's metrics. `key` is the name of a key, never the key itself."""

    REQUESTS = "hostler_gateway_requests_total", "Requests that ended.", "key", "deployment", "status"
    PROMPT_TOKENS = (
        "hostler_gateway_prompt_tokens_total",
        "Prompt tokens, cached ones included.",
        "key",
        "deployment",
    )
    CACHED_TOKENS = "hostler_gateway_cached_tokens_total", "Those that hit a cache.", "key", "deployment"
    OUTPUT_TOKENS = "hostler_gateway_output_tokens_total", "Tokens generated.", "key", "deployment"
    ESTIMATED = (
        "hostler_gateway_estimated_requests_total",
        "Requests that were cut short, so that their tokens are estimates.",
        "key",
        "deployment",
    )
    IN_FLIGHT = "hostler_gateway_requests_in_flight", "Requests that are held or being answered.", "key"
    LIMITED = (
        "hostler_gateway_limited_total",
        "Requests that a key's limit refused: concurrentRequests, tokensPerMinute.",
        "key",
        "limit",
    )
    HELD = "hostler_gateway_held_requests", "Requests that wait for a model to wake.", "deployment"
    HOLDS = (
        "hostler_gateway_holds_total",
        "Waits for a model, by their end: woke, left, hold_full, hold_timeout, cannot_wake.",
        "deployment",
        "outcome",
    )
    HOLD_TIME = (
        "hostler_gateway_hold_seconds",
        "How long a request waited until its model woke.",
        "deployment",
    )
    CONFIG_VALID = "hostler_gateway_config_valid", "0 while the gateway keeps to an earlier config."
