# SPDX-License-Identifier: Apache-2.0
"""With FP8 activations, what llm-compressor quantizes stays as close to float32 as its own reference does.

    make test-fp8

A GPU runs the kernels. A CPU runs their references, on a shorter text. It is not part of CI.
check_producers.py has the variables that name the tools' Python and cut the models.
"""

import functools

import pytest
import torch
from compressed_tensors.quantization.lifecycle import forward
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from hostler_api.qualification_settings import default_consistency_bound
from hostler_kernels.runtime.device import find_gpu
from tests.support import fp8
from tests.support.produced import cut_model, quantize

pytestmark = pytest.mark.timeout(7200)

DEVICE = find_gpu().torch_device if find_gpu() else "cpu"
TOKENS = 4096 if find_gpu() else 2048


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    """By model: its folder, the text, and its predictions in float32."""

    @functools.cache
    def of(model):
        source = cut_model(model, tmp_path_factory.mktemp(model) / "source")
        tokens = fp8.log_of(source, TOKENS)
        whole = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(DEVICE)
        return source, tokens, fp8.their_predictions(whole, tokens)

    return of


def recipes_own_predictions(folder, tokens, monkeypatch):
    """`transformers` with compressed-tensors, which rounds each layer's inputs as the recipe says."""
    theirs = forward.forward_quantize
    rounded = []

    def with_a_short_last_group(module, value, base_name, args):
        """It takes only whole groups, and SmolLM2 has four and a half. Zeros change no scale."""
        if base_name != "input":
            return theirs(module, value, base_name, args)
        rounded.append(module)
        width = value.shape[-1]
        return theirs(module, pad(value, (0, -width % 128)), base_name, args)[..., :width]

    with monkeypatch.context() as patch:
        patch.setattr(forward, "forward_quantize", with_a_short_last_group)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        predictions = fp8.their_predictions(model, tokens)
    assert len(rounded) == 7 * model.config.num_hidden_layers
    return predictions


@pytest.mark.parametrize("recipe", ["fp8", "fp8-dynamic", "fp8-block"])
@pytest.mark.parametrize("model", ["smollm2"])
def test_it_is_as_close_as_the_recipes_reference(model, recipe, unquantized, tmp_path, monkeypatch):
    source, tokens, exact = unquantized(model)
    folder = quantize(source, recipe, tmp_path / recipe)
    theirs = fp8.kl_by_range(exact, recipes_own_predictions(folder, tokens, monkeypatch))
    worker = fp8.fp8_worker(folder, TOKENS, monkeypatch)
    assert fp8.fp8_routes(worker)
    ours = fp8.kl_by_range(exact, fp8.our_predictions(worker, tokens, monkeypatch))
    changes = fp8.changes_between_row_counts(worker, tokens)
    print(f"\n{recipe}, mean KL at short and long range: theirs {_figures(theirs)}, ours {_figures(ours)}")
    print("median change:", ", ".join(f"{name} {change:.3f}" for name, change in changes.items()))
    assert all(own <= fp8.KL_NOISE * bound for own, bound in zip(ours, theirs, strict=True))
    assert max(changes.values()) <= default_consistency_bound("bfloat16")


@pytest.mark.parametrize(
    ("model", "recipe", "route"),
    [
        *(("smollm2", recipe, "linear.fp8-lossy") for recipe in ("nvfp4", "mxfp4", "w4a16")),
        ("granite", "nvfp4", "experts.fp8-lossy"),
    ],
)
def test_a_lossy_route_costs_little_beside_four_bits(
    model, recipe, route, unquantized, tmp_path, monkeypatch
):
    source, tokens, exact = unquantized(model)
    folder = quantize(source, recipe, tmp_path / recipe)

    def predictions(*enabled):
        worker = fp8.fp8_worker(folder, TOKENS, monkeypatch, enable=enabled)
        assert fp8.fp8_routes(worker) == set(enabled)
        return fp8.our_predictions(worker, tokens, monkeypatch)

    without, lossy = predictions(), predictions(route)
    off, on, apart = (
        fp8.kl_by_range(exact, without),
        fp8.kl_by_range(exact, lossy),
        fp8.kl_by_range(without, lossy),
    )
    print(f"\n{route} on {recipe}, mean KL: off {_figures(off)}, on {_figures(on)}, apart {_figures(apart)}")
    assert all(0 < own < bound / 2 for own, bound in zip(apart, off, strict=True))


def _figures(by_range):
    return " and ".join(f"{kl:.4f}" for kl in by_range)
