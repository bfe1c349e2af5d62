# SPDX-License-Identifier: Apache-2.0
"""EXL3's known answers, on the references and on every route, and what the expert executor promises."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import silu

from hostler_kernels.formats.exl3 import (
    EXL3,
    MixedEXL3,
    code_values,
    inner_matrix,
    pack_states,
    ring_states,
    to_tiles,
)
from hostler_kernels.gemm.align import expert_lists
from hostler_kernels.gemm.exl3 import passes
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.ops.moe.exl3.op import EXL3_EXPERTS
from hostler_kernels.ops.moe.exl3.reference import EXL3ExpertsProblem
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.pdl import one_kernel_at_a_time
from hostler_kernels.runtime.screen import TOLERANCES, difference, example, screen
from hostler_kernels.runtime.timing import seconds_per_call
from tests.kernels import exl3_answers as answers
from tests.kernels.cases import mixed, problem_of
from tests.kernels.vectors import activations, digest, entry, signed_scales, trellis
from tests.support.driving import kernel_device, on_either_device

PREFILL_ROUTES = ["experts.exl3-warpgroup", "experts.exl3-serial"]


def known_matrix(bits, place="cpu"):
    scales = (signed_scales(2, 256) / 65536).half(), (signed_scales(3, 384) / 1024).half()
    return tuple(each.to(place) for each in (trellis(bits), *scales))


def check_product(product, key, tolerance):
    norm, *rows = answers.PRODUCTS[key]
    product = product.cpu().float()
    torch.testing.assert_close(
        product[:, answers.SAMPLED_COLUMNS], torch.tensor(rows), rtol=0, atol=tolerance
    )
    assert float(product.norm()) == pytest.approx(norm, abs=tolerance)


def test_codebooks():
    assert {
        name: digest(code_values(name, torch.device("cpu"))) for name in answers.CODEBOOKS
    } == answers.CODEBOOKS


def test_the_order_within_a_tile():
    assert digest(to_tiles(torch.arange(256).view(16, 16)).byte()) == answers.PERMUTATION


def test_states():
    assert {bits: digest(ring_states(trellis(bits)).short()) for bits in answers.STATES} == answers.STATES
    assert all(
        torch.equal(pack_states(ring_states(trellis(bits)), bits), trellis(bits)) for bits in range(2, 9)
    )


def test_inner_matrices():
    assert {
        key: digest(inner_matrix(trellis(key[0]), key[1])) for key in answers.MATRICES
    } == answers.MATRICES


@pytest.mark.parametrize("key", answers.PRODUCTS, ids=str)
def test_the_references_products(key):
    format = EXL3(key[1], 2 * key[0])
    matrix = known_matrix(key[0])
    rows = activations(5, 2, 256)
    problem = LinearProblem(kernel_device(), torch.float32, 384, 256, True, torch.float32, format)
    check_product(LINEAR.reference(problem, rows, matrix, activations(4, 384) / 8), key, 1e-5)
    check_product(format.multiply(rows, matrix) + activations(4, 384) / 8, key, 1e-5)


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize("key", answers.MATRICES, ids=str)
def test_the_kernels_decode_every_rate_and_codebook_bit_for_bit(key, device):
    words = trellis(key[0]).to(device.torch_device)
    assert digest(passes.exl3_dequantize(device, words, key[1]).T) == answers.MATRICES[key]


@on_either_device
@pytest.mark.parametrize("key", answers.PRODUCTS, ids=str)
@pytest.mark.parametrize("name", ["linear.exl3", "linear.exl3-expanded"])
def test_the_linear_routes_products(name, key, device):
    problem = LinearProblem(device, torch.float16, 384, 256, True, torch.float16, EXL3(key[1], 2 * key[0]))
    rows, bias = (
        each.to(device.torch_device).half() for each in (activations(5, 2, 256), activations(4, 384) / 8)
    )
    check_product(entry(name)(problem, rows, known_matrix(key[0], device.torch_device), bias), key, 4e-3)


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize("name", ["experts.exl3-grid", *PREFILL_ROUTES])
def test_the_expert_routes_on_the_known_matrices(name, device):
    """Expert 0 is K3 and expert 1 is K4. Down is the same trellis, turned on its side."""
    upward = [known_matrix(bits, device.torch_device) for bits in (3, 4)]
    downward = [(words.view(24, 16, -1), outputs / 64, inputs * 64) for words, inputs, outputs in upward]
    rows = activations(5, 2, 256).to(device.torch_device)
    topk_ids = rows.new_tensor([[0, 1], [1, 0]], dtype=torch.int32)
    topk_weights = rows.new_tensor([[0.75, 0.25]] * 2)
    expected = torch.zeros_like(rows)
    for expert, format in enumerate((EXL3("mcg", 6), EXL3("mcg", 8))):
        inner = rows @ format.decode(upward[expert]).T
        expected += (
            (silu(inner) * inner) @ format.decode(downward[expert]).T * topk_weights[topk_ids == expert, None]
        )
    problem = problem_of(
        EXL3ExpertsProblem, mixed(2, 2, 256, 384, "mcg", [6, 8], 8, 16), device, torch.float16
    )
    gate, down = (MixedEXL3.stack([[each] for each in matrices]) for matrices in (upward, downward))
    result = entry(name)(problem, rows.half(), topk_ids, topk_weights, gate, gate, down)
    assert (result - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize("name", PREFILL_ROUTES)
def test_a_batch_sliced_through_the_arena_has_the_same_bits(name, device):
    """With three experts for a token, the order of their sum shows."""
    sizes = mixed(5, 3, 200, 96, "mcg", [6, 8, 6, 6, 8], 32, 70)
    whole = problem_of(EXL3ExpertsProblem, sizes, device, torch.float16)
    sliced = replace(whole, arena_rows=16, arena=Arena())
    arguments = example(EXL3_EXPERTS, whole, 70)
    prefill = entry(name)
    assert torch.equal(prefill(whole, *arguments), prefill(sliced, *arguments))
    assert 0 < sliced.arena.bytes < whole.arena.bytes / 4


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize("name", PREFILL_ROUTES)
def test_a_few_rows_have_the_same_bits_alone_as_in_a_crowd(name, device):
    sizes = mixed(4, 3, 128, 96, "mcg", [6, 8, 6, 6], 4, 64)
    problem = problem_of(EXL3ExpertsProblem, sizes, device, torch.float16)
    arguments = example(EXL3_EXPERTS, problem, 50)  # which take a wider instruction than seven do
    prefill = entry(name)
    last_rows = (each[-7:].clone() for each in arguments[:3])
    assert torch.equal(prefill(problem, *last_rows, *arguments[3:]), prefill(problem, *arguments)[-7:])


@pytest.mark.parametrize("name", PREFILL_ROUTES)
def test_a_short_last_slice_needs_no_kernel_of_its_own(name, monkeypatch):
    launched = []
    monkeypatch.setattr("hostler_kernels.runtime.cuda.launcher.hooks.instead_of_launch", launched.append)

    def note_constants(*_, **keywords):
        launched.append(
            tuple((name, value) for name, value in keywords.items() if name.isupper() or name == "num_warps")
        )

    monkeypatch.setattr(expert_lists, "launch", note_constants)
    sizes = mixed(4, 2, 128, 128, "mcg", [6, 6, 6, 8], 8, 256)
    problem = problem_of(EXL3ExpertsProblem, sizes, kernel_device(), torch.float16)

    def needed(rows):
        launched.clear()
        entry(name)(problem, *example(EXL3_EXPERTS, problem, rows))
        return set(launched)

    assert needed(257) == needed(512) != set()


@pytest.mark.slow
@on_either_device
@pytest.mark.parametrize(
    ("name", "sizes", "row_counts"),
    [
        # K is split, and a row ends inside a vector. Then every expert has more assignments than a tile.
        ("experts.exl3-grid", mixed(2, 2, 518, 96, "mul1", [5, 5], 32, 16), (2, 9)),
        # There are too many assignments for each thread block to find its own.
        ("experts.exl3-grid", mixed(5, 5, 128, 96, "mcg", [6] * 5, 64, 16), (33,)),
        # A token's sum takes two warps, and the down projection takes runs of tiles.
        ("experts.exl3-warpgroup", mixed(2, 2, 1414, 96, "mul1", [5, 5], 32, 16), (5,)),
    ],
    ids=["split", "sorted", "wide"],
)
def test_the_edges_of_the_fused_products(name, sizes, row_counts, device):
    problem = problem_of(EXL3ExpertsProblem, sizes, device, torch.float16)
    assert [screen(EXL3_EXPERTS, entry(name), problem, rows) for rows in row_counts] == [None] * len(
        row_counts
    )
    assert not problem.arena.counters(0, device.torch_device).any()


@pytest.mark.slow
@on_either_device
def test_the_down_projection_may_exceed_the_range_of_float16(device):
    """As in the layers whose activations are massive. Its transformed inputs still fit."""
    sizes = mixed(5, 2, 200, 96, "mcg", [6, 8, 6, 6, 8], 32, 64)
    problem = problem_of(EXL3ExpertsProblem, sizes, device, torch.float16)
    *arguments, (words, input_scales, output_scales, table), _, _ = example(EXL3_EXPERTS, problem, 13)
    down = words, input_scales * 2**9 * 2**8, output_scales / 2**8, table
    result = entry("experts.exl3-warpgroup")(problem, *arguments, down)
    assert (
        difference(result, EXL3_EXPERTS.reference(problem, *arguments, down), TOLERANCES[torch.float16])
        is None
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 32, 300])
def test_kernels_that_overlap_give_the_same_bits_in_every_replay(rows):
    """Two routings take turns in the same memory, so a read that comes too early finds the other's values."""
    sizes = mixed(32, 8, 6144, 512, "mcg", [6] * 24 + [8] * 8, 32, 1024)
    problem = problem_of(EXL3ExpertsProblem, sizes, kernel_device(), torch.bfloat16)
    admitted = (each for each in EXL3_EXPERTS.routes if not each.contract(problem))
    route = partial(
        next(each for each in admitted if rows <= (each.row_limit(problem) or rows)).load(), problem
    )
    x, topk_ids, *rest = example(EXL3_EXPERTS, problem, rows)
    turns = [(x, topk_ids, *rest), (-x, 31 - topk_ids, *rest)]
    with one_kernel_at_a_time(problem.device):
        expected = torch.stack([route(*turn) for turn in 2 * turns])
    assert difference(expected[0], EXL3_EXPERTS.reference(problem, *turns[0]), TOLERANCES[x.dtype]) is None
    faults = x.new_zeros((), dtype=torch.int64)

    def count_faults():
        faults.add_((torch.stack([route(*turn) for turn in 2 * turns]) != expected).sum())

    seconds_per_call([count_faults], problem.device, runs=250)  # for its graph
    assert faults == 0


def test_the_launches_of_a_glm_rank(monkeypatch):
    """A decode step takes two, and the profile's arena of 1,024 rows holds a whole step of 2,048."""
    launched = []
    monkeypatch.setattr("hostler_kernels.runtime.cuda.launcher.hooks.instead_of_launch", launched.append)
    monkeypatch.setattr(expert_lists, "launch", lambda *_, **__: None)
    sizes = mixed(256, 8, 6144, 512, "mcg", [6] * 192 + [8] * 64, 32, 1024)
    problem = problem_of(EXL3ExpertsProblem, sizes, kernel_device(), torch.bfloat16)

    def launches(name, rows):
        launched.clear()
        empty = partial(torch.empty, device="meta")
        weights = (
            [empty(shape, dtype=dtype) for shape, dtype in problem.formats[0].tensors((256, *matrix))]
            for matrix in ((512, 6144), (512, 6144), (6144, 512))
        )
        x = empty(rows, 6144, dtype=torch.bfloat16)
        entry(name)(problem, x, empty(rows, 8, dtype=torch.int32), empty(rows, 8), *weights)
        return [program.name for program in launched]

    assert launches("experts.exl3-grid", 32) == ["exl3_thin_up", "exl3_thin_down"]
    assert launches("experts.exl3-mma", 2048).count("hadamard_accumulate") == 1


def test_the_decode_window_divides_the_plans():
    sizes = mixed(4, 2, 128, 128, "mcg", [6, 6, 6, 8], 48, 1024)
    kernel = Kernel(
        EXL3_EXPERTS, problem_of(EXL3ExpertsProblem, sizes, kernel_device(), torch.float16), 2048, ()
    )
    assert [(served.min_rows, served.max_rows, served.plan) for served in kernel.route_ranges()] == [
        (1, 48, "one grid over K3, K4, in blocks of 8 rows"),
        (49, 2048, "K3 then K4, in blocks of 96 rows, through an arena of 1024 rows"),
    ]
