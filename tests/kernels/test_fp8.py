# SPDX-License-Identifier: Apache-2.0
"""Products on the FP8 tensor cores: what the references mean, and the kernels at their edges."""

from dataclasses import replace

import pytest
import torch

from hostler_api.cards import CARDS
from hostler_kernels.formats.activation_scheme import PER_GROUP, PER_TENSOR, PER_TOKEN
from hostler_kernels.formats.fp8_activations import (
    dynamic_scales,
    quantize,
    quantize_with,
    rounding_comparisons,
    with_fp8,
)
from hostler_kernels.formats.fp8_weights import decode_through_fp8
from hostler_kernels.formats.groups import Groups
from hostler_kernels.formats.integer import Int4
from hostler_kernels.formats.scaled import FP8, MXFP4, MXFP8, NVFP4, RowFP8
from hostler_kernels.ops.activation.fp8 import round_rows
from hostler_kernels.ops.linear.fp8 import linear_fp8
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem, fp8_linear, quantized_linear
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.runtime.device import CPU
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.screen import TOLERANCES, example, screen
from tests.kernels.cases import ACT_ORDER, COMPACT_INT4, INT4, UE8M0
from tests.support.driving import INTERPRETED_H100, kernel_device, on_either_device

ROUTES = {route.name: route for route in (*LINEAR.routes, *EXPERTS.routes)}


def activations(rows, width):
    """As in a real model, a few inputs and tokens are far larger than the rest. The first token is zeros."""
    rng = RandomInputs(torch.device("cpu"), torch.float32, seed=width)
    x = rng.normal(rows, width) * rng.normal(width, scale=1.5).exp() * rng.normal(rows, 1).exp()
    x[0] = 0
    return x.half()


def linear(format, scheme, device=INTERPRETED_H100, shape=(256, 512), dtype=torch.float16, **others):
    return LinearProblem(device, dtype, *shape, False, dtype, format, activations=scheme, **others)


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "format", "scheme"),
    [("FP8_DYNAMIC", RowFP8(), PER_TOKEN), ("FP8_BLOCK", FP8(), PER_GROUP), ("FP8", RowFP8(), PER_TENSOR)],
)
def test_the_reference_rounds_as_compressed_tensors_does(preset, format, scheme):
    from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    x = activations(9, 512).float()
    module = torch.nn.Module()
    module.quantization_status = QuantizationStatus.FROZEN
    module.input_scale = x.abs().max() / 448 / 3  # Its calibration has missed the largest values.
    inputs = preset_name_to_scheme(preset, []).input_activations
    (theirs,) = forward_quantize(module, x[None], "input", inputs)
    ours = quantize_with(x, module.input_scale, scheme) if scheme == PER_TENSOR else quantize(x, scheme)
    assert torch.equal(ours.decode(), theirs)

    problem = linear(format, scheme, CPU, dtype=torch.float32)
    _, weight, _ = example(LINEAR, problem, 1)
    exact, expected = (each @ format.decode(weight).T for each in (x, theirs))
    served = fp8_linear(problem, x, weight, None)
    if scheme == PER_TENSOR:
        assert error(served, exact) < error(expected, exact)
    else:
        assert error(served, expected) < TOLERANCES[torch.float32] < 1e-2 < error(served, exact)


def test_a_scale_in_ue8m0_is_the_next_power_of_two():
    largest = torch.tensor([448.0, 448.25, 224.0, 3.0, 0.0])
    scales = dynamic_scales(largest[:, None].expand(-1, 128), UE8M0)
    assert scales.flatten().tolist() == [1, 2, 0.5, 2**-7, 2**-42]


@pytest.mark.parametrize(
    ("format", "most"), [(MXFP4(), 0), (INT4, 0), (Int4(Groups()), 0), (NVFP4(), 0.03), (COMPACT_INT4, 0.03)]
)
def test_four_bits_widen_exactly_unless_their_scales_have_mantissas_of_their_own(format, most):
    _, weight, _ = example(LINEAR, linear(format, None, CPU, (8, 384)), 1)
    assert most / 3 <= error(decode_through_fp8(format, weight), format.decode(weight)) <= most


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize(
    ("scheme", "width"), [(PER_GROUP, 1184), (UE8M0, 96), (PER_TOKEN, 96), (PER_TOKEN, 4128)]
)
def test_the_kernel_rounds_bit_for_bit_as_the_reference(scheme, width, device):
    x = activations(4, width).to(device.torch_device)
    ours, expected = round_rows(device, x, scheme), quantize(x, scheme)
    assert torch.equal(ours.codes(), expected.codes())
    assert torch.equal(ours.scale_of_each(), expected.scale_of_each())


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize(
    ("format", "scheme", "shape", "groups"),
    [
        (FP8(), PER_TOKEN, (150, 576), 1),
        (FP8(), UE8M0, (256, 128), 2),
        (RowFP8(), PER_GROUP, (40, 160), 1),
        (NVFP4(), PER_TENSOR, (40, 256), 1),
        (MXFP4(), None, (40, 256), 1),
        (INT4, PER_TOKEN, (40, 320), 1),
        (Int4(Groups()), None, (40, 96), 1),
        (COMPACT_INT4, None, (40, 256), 1),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_triton_product_takes_each_format(format, scheme, shape, groups, device):
    problem = linear(format, scheme, device, shape, groups=groups)
    assert screen(LINEAR, linear_fp8, problem, 3, ROUTES["linear.fp8"].compare) is None


@pytest.mark.slow
@on_either_device
def test_tiles_cover_every_token_of_a_last_short_band(device):
    problem = linear(RowFP8(), PER_TOKEN, device, (130, 32))
    x, weight, _ = example(LINEAR, problem, 17 * 64 + 5)
    rounded = with_fp8(None, quantize(x, PER_TOKEN))
    assert error(linear_fp8(problem, rounded, weight, None), fp8_linear(problem, x, weight, None)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear.fp8", "linear.fp8-cublas"])
def test_a_long_sum_does_not_drift(name):
    """With terms of one sign, the tensor cores' own sum of this many would fall short by many percent."""
    problem = linear(RowFP8(), PER_TOKEN, kernel_device(), (256, 32768))
    if reason := ROUTES[name].contract(problem):
        pytest.skip(reason)
    x, (words, scales), _ = example(LINEAR, problem, 256)
    arguments = (problem, x.abs(), (words & 0x7F7F, scales), None)
    assert error(ROUTES[name].load()(*arguments), fp8_linear(*arguments)) < 0.01


def test_the_screen_tells_a_wrong_rounding_from_a_last_bit():
    x = RandomInputs(torch.device("cpu"), torch.float16, 0).normal(64, 256)
    nearly = x.float() * (1 + 3e-4 * RandomInputs(torch.device("cpu"), torch.float32, 1).normal(64, 256))

    def worst(fp8):
        return max(error(*pair) for pair in rounding_comparisons(fp8, x))

    right = quantize(nearly, PER_GROUP)
    assert worst(right) < TOLERANCES[torch.float16] < error(right.decode(), quantize(x, PER_GROUP).decode())
    coarser = right._replace(words=right.words & ~0x0101)
    wasteful = quantize_with(x, 4 * dynamic_scales(x, PER_GROUP), PER_GROUP)
    assert min(worst(coarser), worst(wasteful)) > TOLERANCES[torch.bfloat16]


def test_the_screen_refuses_a_product_that_does_not_round_as_it_says():
    assert screen(LINEAR, quantized_linear, linear(FP8(), PER_GROUP), 3, ROUTES["linear.fp8"].compare)


def test_what_is_computed_from_a_result_does_not_carry_its_codes():
    x = activations(3, 128)
    carrier = with_fp8(x, quantize(x, PER_TOKEN))
    assert quantize(carrier, PER_TOKEN) is carrier.fp8 and quantize(carrier, UE8M0).scheme == UE8M0
    assert {type(each) for each in (carrier[1:], carrier * 2, carrier.clone())} == {torch.Tensor}


def served(operator, problem, disabled=(), enabled=()):
    ranges = Kernel(operator, problem, 4096, disabled, enabled).route_ranges()
    return {each.min_rows: each.route for each in ranges}


@pytest.mark.parametrize(
    ("card", "format", "scheme", "changes", "route"),
    [
        ("sm_90", FP8(), PER_GROUP, {}, "linear.fp8-cublas"),
        ("sm_90", RowFP8(), PER_TENSOR, {}, "linear.fp8-cublas"),
        ("sm_90", FP8(), PER_GROUP, {"in_features": 4352}, "linear.fp8"),
        ("sm_90", RowFP8(), PER_GROUP, {}, "linear.fp8"),
        ("sm_90", INT4, PER_TOKEN, {}, "linear.expanded"),
        ("sm_120", INT4, PER_TOKEN, {}, "linear.fp8"),
        ("sm_89", RowFP8(), PER_TOKEN, {}, "linear.fp8"),
        ("sm_120", FP8(), PER_GROUP, {}, "linear.fp8"),
        ("sm_80", FP8(), PER_GROUP, {}, "linear.expanded"),
        ("sm_90", FP8(), None, {}, "linear.expanded"),
        ("sm_90", NVFP4(), None, {}, "linear.expanded"),
        ("sm_120", COMPACT_INT4, PER_TOKEN, {}, "linear.expanded"),
        ("sm_120", ACT_ORDER, PER_TOKEN, {}, "linear.expanded"),
        ("sm_120", MXFP8(), PER_GROUP, {}, "linear.expanded"),
        ("sm_90", FP8(), PER_GROUP, {"out_dtype": torch.float32}, "linear.expanded"),
    ],
)
def test_only_prefill_changes_and_only_as_the_recipe_asks(card, format, scheme, changes, route):
    problem = replace(
        linear(format, scheme, INTERPRETED_H100.posing_as(CARDS[card]), dtype=torch.bfloat16), **changes
    )
    second = "linear.warpgroup" if card == "sm_90" else "linear.split-k"
    first_row = 513 if card == "sm_90" and route == "linear.expanded" else 129
    assert served(LINEAR, problem) == {1: "linear.thin", 9: second, first_row: route}


def test_the_lossy_product_takes_over_from_the_pipeline():
    assert served(LINEAR, linear(NVFP4(), None), enabled=["linear.fp8-lossy"])[129] == "linear.fp8-lossy"


def test_float32_is_never_rounded_to_fp8():
    problem = linear(FP8(), PER_GROUP, dtype=torch.float32)
    assert served(LINEAR, problem, enabled=["linear.fp8-lossy"])[129] == "linear.expanded"


def test_experts_take_fp8_where_the_recipe_asks_or_when_told_to():
    asked = ExpertsProblem(INTERPRETED_H100, torch.bfloat16, 8, 2, 256, 128, FP8(), activations=PER_GROUP)
    unasked = replace(asked, format=NVFP4(), activations=None)
    in_16_bits = served(EXPERTS, unasked)
    assert list(served(EXPERTS, asked).items())[-2:] == [
        (17, "experts.warpgroup"),
        (129, "experts.fp8-warpgroup"),
    ]
    assert "experts.fp8-warpgroup" not in served(EXPERTS, replace(asked, activations=None)).values()
    assert served(EXPERTS, unasked, enabled=["experts.fp8-lossy"]) == in_16_bits | {129: "experts.fp8-lossy"}
    others = [name for name, route in ROUTES.items() if not route.max_rows and not route.rounds_to_fp8]
    assert served(EXPERTS, asked, disabled=others)[17] == "experts.fp8"
    assert "experts.fp8" not in served(EXPERTS, unasked, disabled=others).values()
