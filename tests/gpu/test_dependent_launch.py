# SPDX-License-Identifier: Apache-2.0
"""Dependent launch changes no bit of a step, and its screen catches a kernel that reads too early."""

import pytest
import torch
import triton.language as tl

from benchmarks.cases import CASES
from hostler_engine.hardware import posed_gpu
from hostler_engine.worker import pdl_screen
from hostler_kernels.ops.add_norm import fused
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from tests.support.driving import generate, worker_for
from tests.support.shapes import write_config

pytestmark = pytest.mark.gpu


@pytest.fixture
def start(tmp_path):
    if not posed_gpu().uses_pdl:
        pytest.skip("this card has no dependent launch")
    write_config(CASES["moe-nvfp4"].config, tmp_path)
    sizes = {"max_model_len": 512, "max_sequences": 16, "max_batch_tokens": 512}
    return lambda **settings: worker_for(tmp_path, device="GPU", load_format="Dummy", **sizes, **settings)


def answer(worker):
    return [output.tokens for output in generate(worker, list(range(5, 40)), 20)]


def test_200_runs_give_the_bits_of_kernels_that_take_turns(start, monkeypatch):
    monkeypatch.setattr(pdl_screen, "REPEATS", 200)
    worker = start()
    assert (worker.report.fallbacks, bool(worker.report.graph_sizes)) == ({}, True)


@kernel()
def _copy_too_early(source, target, WIDTH: tl.constexpr, PDL: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(source + at, volatile=True).to(tl.float32)
    pdl_wait(PDL)
    tl.store(target + at, tl.where(tl.abs(values) < 100, values, 0.0))


def test_a_kernel_that_reads_before_it_waits_is_caught_and_the_answers_stay_right(start, monkeypatch):
    add_norm = fused.add_norm

    def racing(problem, update, *rest):
        copy = torch.empty_like(update)
        launch(_copy_too_early, (len(update),), problem.device, update, copy, WIDTH=problem.hidden_size)
        return add_norm(problem, copy, *rest)

    monkeypatch.setattr(fused, "add_norm", racing)
    off = ["stage.norm"]  # It would take the planted race out of a lone request's steps.
    expected = answer(start(kernels={"disable": [*off, "launch.pdl"]}))
    worker = start(kernels={"disable": off})
    print(worker.report.fallbacks)
    assert list(worker.report.fallbacks) == ["launch.pdl"]
    assert answer(worker) == expected
