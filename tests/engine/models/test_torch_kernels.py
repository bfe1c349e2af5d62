# SPDX-License-Identifier: Apache-2.0
"""A model's layers launch none of torch's elementwise kernels or copies, which end dependent launch.

The steps run at full width on the meta device. cuBLAS's products are routes, and do not count.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cases import CASES
from benchmarks.glm_profile import GLM, GLM52
from benchmarks.traffic import CountedRank

pytestmark = pytest.mark.slow

LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view")
PRODUCTS = ("mm.", "addmm.", "bmm.", "_scaled_mm")
# The runner's bookkeeping is no layer, and these two functions only stand in for NCCL.
NOT_OF_LAYERS = ("worker/", "distributed/collectives.py:start_all_")


class TorchKernels(TorchDispatchMode):
    """Counts them by the innermost function of ours that launched each."""

    def __init__(self):
        super().__init__()
        self.callers = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        launches = not function.is_view and not function.__name__.startswith(LAUNCH_NOTHING + PRODUCTS)
        if launches and getattr(result, "is_meta", True):
            frame = sys._getframe()
            while "hostler_" not in frame.f_code.co_filename:
                frame = frame.f_back
            path = Path(frame.f_code.co_filename)
            caller = f"{path.parent.name}/{path.name}:{frame.f_code.co_name}"
            if not caller.startswith(NOT_OF_LAYERS):
                self.callers[caller] += 1
        return result


def callers(step, *arguments):
    step(*arguments)  # A route may clear its scratch memory at its first call.
    with TorchKernels() as mode:
        step(*arguments)
    return mode.callers


def rank_of(case, *, tensor=1, drafts=0):
    speculation = {"method": "MTP", "depth": drafts, "minDepth": drafts} if drafts else None
    engine = CASES[case].engine | {"speculation": speculation, "maxSequences": 8}
    settings = {"device": "GPU", "engine": engine, "parallelism": {"tensor": tensor}}
    model = CASES[case].config | {"num_hidden_layers": 4}
    if "layer_types" in model:
        model["layer_types"] = model["layer_types"][2:6]
    return CountedRank(replace(GLM52, model=model, settings=settings))


def test_a_rank_of_glm52():
    rank = CountedRank(replace(GLM52, model=GLM | {"num_hidden_layers": 4}))
    assert callers(rank.decode, 1) == callers(rank.decode, 8) == {}
    # A prefill that gathers the cache joins its slices, and each indexer's shares. The rest runs once a step.
    in_each_layer = {caller for caller in callers(rank.prefill, 4096) if "gathered_cache.py" not in caller}
    assert in_each_layer == {"layers/mla.py:_in_slices", "distributed/collectives.py:all_gather_columns"}


@pytest.mark.parametrize(("case", "tensor"), [("glm5.3-flash-fp8", 1), ("deepseek-half", 2)])
def test_the_other_latent_families(case, tensor):
    rank = rank_of(case, tensor=tensor, drafts=3)
    assert callers(rank.decode, 1) == callers(rank.decode, 8) == callers(rank.prefill, 0) == {}


@pytest.mark.parametrize("case", ["qwen38-12", "qwen3.6-35b-int4", "gpt-oss-20b", "gemma4-26b-bf16"])
def test_a_decode_step_of_the_other_families(case, monkeypatch):
    def on_meta(shape, dtype, device):
        return torch.empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr("hostler_engine.weights.parameters.allocate_table", on_meta)
    assert callers(rank_of(case).decode, 1) == {}
