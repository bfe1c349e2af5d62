# SPDX-License-Identifier: Apache-2.0
"""When a DCP prefill gathers the cache, and what it gets. test_push_routes.py runs it in a model."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.glm_profile import GLM52
from hostler_api.cache_gather import GATHER_ROUTE, CacheGather
from hostler_api.reports import LinkReport
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.distributed.state import ParallelState
from hostler_engine.layers.gathered_cache import GatheredPrefills, PageGather
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.worker.build import make_build_context
from hostler_kernels.formats.cache_layout import kv_plane_bytes
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.library import Library
from hostler_kernels.runtime.device import CPU
from tests.support.meta_build import sizing_of

PAGE = 16


def glm_gather(**engine):
    settings = GLM52.settings | {"engine": GLM52.settings["engine"] | engine}
    return CacheGather.of(sizing_of(GLM52.model, **settings), 2)


@pytest.mark.parametrize(
    ("prefills", "fits_graph", "blocks"),
    [
        ([(30720, 2048)], True, (128,)),
        ([(0, 300), (1000, 100)], True, (2, 5)),
        ([(0, 100)], False, (1,)),
        ([(0, 100)], True, ()),  # its graph is worth more than the bytes
        ([(400_000, 300)], False, ()),  # the queries are fewer bytes
        ([(522_240, 2048)], False, ()),  # the gather would need more memory than the exchange
        ([], False, ()),
    ],
)
def test_the_profile_chooses_by_length(prefills, fits_graph, blocks):
    assert glm_gather().blocks(prefills, fits_graph=fits_graph) == blocks


def test_it_can_be_turned_off():
    assert glm_gather(kernels={"disable": [GATHER_ROUTE]}) is None


@pytest.mark.parametrize(
    ("gigabytes", "gathers"),
    [
        ({}, True),
        ({(0, 1): 45, (2, 3): 45}, True),
        ({(0, 1): 300, (2, 3): 300, (1, 2): 20}, False),  # no DCP group has the slow link
        ({(0, 1): 300, (2, 3): 20}, True),  # all groups choose alike
    ],
)
def test_no_step_gathers_over_fast_links(gigabytes, gathers):
    sizing = sizing_of(GLM52.model, parallelism={"tensor": 4, "decodeContext": 2})
    links = [
        LinkReport(ranks=ranks, bandwidth=1e9 * each, latency=1e-5, peer_access=True)
        for ranks, each in gigabytes.items()
    ]
    state = ParallelState(ProcessGroup(0, 4), ProcessGroup(0, 2), links=links)
    ctx = make_build_context(sizing, DummyWeights(sizing.model), CPU, state)
    assert (ctx.cache_gather is not None) == gathers


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("format", [None, *KV_FORMATS.values()], ids=["plain", *KV_FORMATS])
def test_the_gathered_cache_has_each_position_in_its_place(world_size, format):
    keys = torch.randn(4, PAGE, world_size, 32, generator=torch.Generator().manual_seed(0))
    by_rank = [keys[:, None, :, rank].contiguous() for rank in range(world_size)]
    caches = [format.paged(each) if format else each for each in by_rank]
    blocks = torch.tensor([3, 0, 2])

    class Group(ProcessGroup):
        def all_gather(self, tensor):
            return torch.stack([cache[blocks].flatten(1).view(tensor.dtype) for cache in caches])

    ctx = SimpleNamespace(
        device=CPU,
        dtype=keys.dtype,
        library=Library(),
        dcp_group=Group(1, world_size),
        block_size=PAGE,
        cache_gather=SimpleNamespace(max_blocks=5),
    )
    inputs = SimpleNamespace(
        gathered_blocks=(2, 1),
        block_table=torch.tensor([[2, 1], [3, 0]], dtype=torch.int32),
        plan=torch.tensor([[1], [0]]),
        num_decodes=0,
    )
    batch = SimpleNamespace(inputs=inputs, num_drafts=0, chunk_ids=blocks, context_lengths=blocks)
    prefills = GatheredPrefills(ctx, batch)
    gather = PageGather(ctx, kv_plane_bytes(format.name, 32) if format else [32 * keys.itemsize])
    ctx.library.compile_and_screen(1)
    pages = gather.start(caches[1], prefills.blocks)()

    in_order = keys[blocks].view(-1, 1, PAGE, 32)
    assert torch.equal(pages, format.paged(in_order) if format else in_order)
    assert prefills.block_table[1, :world_size].tolist() == list(range(2 * world_size, 3 * world_size))
    # Rank 1 holds position 1 of the third gathered block, and not position 0.
    first = 2 * world_size * PAGE
    assert prefills.to_local_slots(torch.tensor([[first, first + 1, -1]])).tolist() == [[2 * PAGE, -1, -1]]
