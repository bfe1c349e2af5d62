# SPDX-License-Identifier: Apache-2.0
"""Sampling, stream-K and the quantized cache's kernels, at more edges than `make test` has time for."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.ops.attention.gqa.op import PREFILL_ATTENTION, WRITE_AND_DECODE
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.linear import stream_k
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime.batch import MIN_P, TOP_K, TOP_P
from hostler_kernels.runtime.screen import example, screen
from tests.kernels.cases import ACT_ORDER, IS_POSED
from tests.kernels.test_mma_routes import FORMATS
from tests.support.driving import generate, on_either_device, worker_for
from tests.support.models import tiny_model

needs_wgmma = pytest.mark.skipif(IS_POSED, reason="It needs wgmma.")
each_cache_format = pytest.mark.parametrize("format", ["fp8", "nvfp4"])

VOCAB = 10_007  # Even with half of them masked, its tokens fill more groups than the registers hold.
TRUNCATIONS = list(itertools.product((0, 1, 140, VOCAB), (0, 0.05, 0.9, 1), (0, 0.02, 1)))
LOGITS = {
    "normal": lambda logits: logits,
    "ties": lambda logits: logits.round(),
    "all-equal": torch.zeros_like,
    "mostly-ruled-out": lambda logits: logits.where(logits > 9, -math.inf),
    "all-ruled-out": lambda logits: torch.full_like(logits, -math.inf),
    "huge": lambda logits: logits * 1e30,
    "broken": lambda logits: logits.where(logits < 3, math.nan),
}


@on_either_device
@pytest.mark.parametrize(("kind", "draft_depth"), [*((kind, 0) for kind in LOGITS), ("ties", 3)])
def test_sampling_draws_the_tokens_of_the_reference(kind, draft_depth, device):
    """The operator's example brings temperatures, penalties, masks and padding."""
    problem = StepProblem(device, torch.float32, 16, VOCAB, draft_depth)
    logits, plan, table = example(SAMPLING, problem, len(TRUNCATIONS))
    top_k, top_p, min_p = torch.tensor(TRUNCATIONS, device=logits.device).T
    table.int_params[:, TOP_K] = top_k
    table.float_params[:, TOP_P] = top_p
    table.float_params[:, MIN_P] = min_p
    table.masks[::5] = 0
    arguments = (problem, LOGITS[kind](logits), plan, table)
    assert SAMPLING.routes[0].load()(*arguments).tolist() == SAMPLING.reference(*arguments).tolist()


@needs_wgmma
@on_either_device
@pytest.mark.parametrize("rows", [17, 64, 128, 129, 300])
@pytest.mark.parametrize("format", [*FORMATS, ACT_ORDER.of_shard(1536, 768)], ids=repr)
def test_stream_k_takes_every_format(format, rows, device, monkeypatch):
    monkeypatch.setattr(stream_k, "_SPLIT_COST", 0)
    problem = LinearProblem(replace(device, num_sms=2), torch.float16, 768, 768, True, torch.float16, format)
    assert screen(LINEAR, stream_k.linear_warpgroup, problem, rows) is None


@on_either_device
@each_cache_format
@pytest.mark.parametrize(
    ("group", "head_dim", "window"), [(1, 64, 1), (16, 128, 17), (9, 64, 700), (8, 256, 16)]
)
def test_a_quantized_decode_takes_every_group_and_window(group, head_dim, window, format, device):
    sizes = (group, 1, head_dim, 48, 0.1, window, 8)
    problem = AttentionProblem(device, torch.bfloat16, *sizes, KV_FORMATS[format], has_sinks=group > 8)
    if device.interpreted:  # Triton's interpreter lacks bfloat16.
        problem = replace(problem, dtype=torch.float16)
    assert screen(WRITE_AND_DECODE, WRITE_AND_DECODE.routes[0].load(), problem, 4) is None


@needs_wgmma
@on_either_device
@each_cache_format
@pytest.mark.parametrize("block_size", [8, 32, 256])
def test_a_quantized_prefill_takes_every_block_size(block_size, format, device):
    problem = AttentionProblem(
        device, torch.bfloat16, 3, 1, 128, block_size, 0.1, None, 4, KV_FORMATS[format]
    )
    assert screen(PREFILL_ATTENTION, PREFILL_ATTENTION.routes[0].load(), problem, 100) is None


@on_either_device
@each_cache_format
def test_an_engine_gives_the_same_bits_whichever_kernel_writes_its_cache(format, device, tmp_path):
    folder = tiny_model("llama", tmp_path, num_hidden_layers=1, head_dim=64)
    settings = {"dtype": "float16", "max_model_len": 64, "max_batch_tokens": 16, "max_sequences": 1}
    cache = {"block_size": 16, "blocks": 8, "dtype": format}

    def answer(*disabled):
        kernels = {"disable": ["linear.cublas", "sampling.gumbel", *disabled]}
        worker = worker_for(folder, on=device, kernels=kernels, kv_cache=cache, **settings)
        assert ("stage.cache-write" in {each.route for each in worker.report.routes}) != bool(disabled)
        tokens = [output.tokens for output in generate(worker, list(range(5, 19)), 5)]
        return tokens, worker.model_runner.logits[0].tolist()

    assert answer() == answer("stage.cache-write")
