# SPDX-License-Identifier: Apache-2.0
"""The push collectives among four ranks on one card.

Processes take turns on a card, at milliseconds for each wait. So the long runs have a stream for each rank,
whose kernels really run side by side, and an engine of four processes checks the rest.
"""

import gc
import random
from dataclasses import replace

import pytest
import torch

from hostler_kernels.ops.collectives import op
from hostler_kernels.ops.collectives.push import PushCollectives, inbox_bytes
from hostler_kernels.runtime.screen import TOLERANCES
from tests.support.driving import kernel_device
from tests.support.layouts import TP2, TP4_DCP4, check_family, divisible_model, start
from tests.support.link_patches import push_on_a_shared_card, push_wrongly
from tests.support.push_ranks import cases

pytestmark = pytest.mark.gpu

RANKS = 4
DTYPE = torch.bfloat16
CAPACITY = 2**20
ROUNDS = 100_000
_GRAPHS = 4  # for each rank, with other delays
_MAX_DELAY_CYCLES = 40_000


class StreamRanks:
    """A replay runs every case once on one rank, and counts the numbers that are wrong and that are NaN."""

    def __init__(self, device):
        self.cases = cases(device, DTYPE, RANKS, [(1, 512), (4, 6144), (37, 520)])
        self._inboxes = torch.empty(RANKS, inbox_bytes(RANKS, CAPACITY), dtype=torch.uint8, device="cuda")
        addresses = [inbox.data_ptr() for inbox in self._inboxes]
        self.ranks = [PushCollectives(device, DTYPE, rank, addresses, CAPACITY) for rank in range(RANKS)]
        self.counts = torch.zeros(RANKS, 2, dtype=torch.int64, device="cuda")
        self._streams = [torch.cuda.Stream() for _ in range(RANKS)]
        self._random = random.Random(0)
        # A first launch may wait for the device, so all get theirs while no rank waits for another.
        for rank, each in enumerate(self.ranks):
            each.prepare(deadline_seconds=0)
            self._run(rank)
        self._graphs = [[self._capture(rank) for _ in range(_GRAPHS)] for rank in range(RANKS)]
        for each in self.ranks:
            each.prepare(deadline_seconds=5)
        self.counts.zero_()
        torch.cuda.synchronize()

    def replay(self, ranks):
        for rank in self._random.sample(ranks, len(ranks)):
            with torch.cuda.stream(self._streams[rank]):
                self._random.choice(self._graphs[rank]).replay()

    def _capture(self, rank):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._run(rank)
        with torch.cuda.stream(self._streams[rank]):
            graph.replay()
        torch.cuda.synchronize()
        return graph

    def _run(self, rank):
        results = []
        for case in self.cases:
            if self._random.random() < 0.4:
                torch.cuda._sleep(self._random.randrange(_MAX_DELAY_CYCLES))
            results.append(case.run(self.ranks[rank], rank))
        for case, result in zip(self.cases, results, strict=True):
            expected = case.expected[rank].float()
            bound = 0 if case.is_exact else TOLERANCES[DTYPE] * (1 + 2 * expected.abs())
            self.counts[rank, 0].add_(((result.float() - expected).abs() > bound).sum())
            self.counts[rank, 1].add_(result.isnan().sum())


@pytest.mark.parametrize("allows_pdl", [True, False])
def test_four_ranks_match_one_process_in_graphs_with_random_delays(allows_pdl):
    group = StreamRanks(replace(kernel_device(), allows_pdl=allows_pdl))
    for replay in range(-(-ROUNDS // len(group.cases))):
        group.replay(range(RANKS))
        if replay % 2:  # a full queue of one rank would block the host, which the others are waiting for
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    assert [each.late_rank for each in group.ranks] == [None] * RANKS
    assert group.counts.tolist() == [[0, 0]] * RANKS


def test_a_rank_that_stalls_fails_the_others_and_then_itself_with_no_wrong_sum():
    group = StreamRanks(kernel_device())
    group.replay(range(RANKS))
    torch.cuda.synchronize()
    for each in group.ranks:
        each.set_deadline(0.2)
    torch.cuda.synchronize()
    group.replay([0, 1, 3])
    torch.cuda.synchronize()
    assert [each.late_rank for each in group.ranks] == [2, 2, None, 2]
    group.replay([2])
    torch.cuda.synchronize()
    assert group.ranks[2].late_rank is not None
    assert [(wrong, missing > 0) for wrong, missing in group.counts.tolist()] == [(0, True)] * RANKS


@pytest.fixture
def _leave_the_card_to_the_ranks():
    gc.collect()
    torch.accelerator.empty_cache()


@pytest.mark.usefixtures("_leave_the_card_to_the_ranks")
def test_an_engine_of_four_processes_matches_one_through_every_route(tmp_path):
    whole_tiles = {"moe_intermediate_size": 16 * RANKS}  # Else the experts' reference serves, and no graph.
    report = check_family(
        "glm_moe_dsa", TP4_DCP4, tmp_path, overrides=whole_tiles, device="GPU", prepare=push_on_a_shared_card
    )
    assert {each["route"] for each in report["routes"]} >= set(op.PUSH_ROUTES)
    assert report["graphSizes"] and report["fallbacks"] == {}
    assert len(report["links"]) == 6


@pytest.mark.usefixtures("_leave_the_card_to_the_ranks")
def test_a_route_that_is_wrong_on_purpose_is_refused(tmp_path):
    model = divisible_model("llama", tmp_path / "model")
    with start(model, tmp_path, TP2, device="GPU", prepare=push_wrongly) as core:
        report = core.ready().report
    assert "failed the screen" in report["fallbacks"][op.ALL_REDUCE]
    assert not {each["route"] for each in report["routes"]} & set(op.PUSH_ROUTES)
