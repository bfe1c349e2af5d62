# SPDX-License-Identifier: Apache-2.0
"""What a GPU's memory decides: an unset `engine.maxSequences`, and whether there are large graphs."""

import pytest

from benchmarks.cases import DENSE
from benchmarks.published import QWEN3_8_27B
from hostler_api.fit import Hardware, ModelFacts, predict, sized_for
from hostler_api.models.registry import describe
from hostler_api.sizing import Sizing
from tests.api.test_fit import GIB, H100, config

GIB_48 = Hardware(48 * GIB, is_gpu=True)


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "expected"),
    [
        pytest.param(DENSE, H100, {}, 256, id="a roomy card"),
        pytest.param(DENSE, GIB_48, {}, 128, id="its cache holds 1,024 tokens for only 128"),
        pytest.param(DENSE, Hardware(24 * GIB, is_gpu=True), {}, 64, id="a small card"),
        pytest.param(DENSE, H100, {"kvCache": {"blocks": 8192, "blockSize": 16}}, 128, id="the asked cache"),
        pytest.param(DENSE, H100, {"engine": {"speculation": {"method": "NGram"}}}, 64, id="drafts"),
        pytest.param(QWEN3_8_27B, Hardware(140 * GIB, is_gpu=True), {}, 64, id="large recurrent states"),
        pytest.param(DENSE, Hardware(512 * GIB, is_gpu=False), {}, 8, id="a CPU"),
        pytest.param(DENSE, H100, {"engine": {"maxSequences": 3}}, 3, id="a set value"),
    ],
)
def test_the_plan_runs_as_many_sequences_as_the_card_can_fill(model, hardware, settings, expected):
    fit = predict(config(**settings), ModelFacts.of(describe(model), {}), hardware)
    assert fit.capacity.max_sequences == expected


def test_more_sequences_never_shorten_the_context():
    def on_h100(max_positions):
        model = describe(DENSE | {"max_position_embeddings": max_positions})
        return sized_for(Sizing(config(), model, on_gpu=True), H100).sequences

    assert (on_h100(2**17), on_h100(2**20)) == (256, 64)


@pytest.mark.parametrize(("memory", "graphed_tokens"), [(48 * GIB, 4096), (22 * GIB, 1024)])
def test_large_graphs_take_little_of_the_cache(memory, graphed_tokens):
    fit = predict(config(), ModelFacts.of(describe(DENSE), {}), Hardware(memory, is_gpu=True))
    assert fit.capacity.graphed_tokens == graphed_tokens


def test_a_cache_that_only_just_fits_gets_neither_more_sequences_nor_large_graphs():
    facts = ModelFacts.of(describe(DENSE), {})
    blocks = predict(config(engine={"maxSequences": 64}), facts, H100).capacity.blocks + 1
    settings = config(engine={"maxSequences": 64}, kvCache={"blocks": blocks})
    blocks = predict(settings, facts, H100).room_in_blocks  # all that there is without large graphs
    capacity = predict(config(kvCache={"blocks": blocks}), facts, H100).capacity
    assert (capacity.blocks, capacity.max_sequences, capacity.graphed_tokens) == (blocks, 64, 1024)


@pytest.mark.parametrize(
    ("dtype", "memory", "mib"), [("fp8", 80 * GIB, 512), ("auto", 80 * GIB, 0), ("fp8", 22 * GIB, 0)]
)
def test_a_quantized_cache_is_expanded_where_that_takes_little_of_it(dtype, memory, mib):
    settings = config(engine={"maxModelLen": 40960}, kvCache={"dtype": dtype})
    sizing = sized_for(Sizing(settings, describe(DENSE), on_gpu=True), Hardware(memory, is_gpu=True))
    assert sizing.expanded_bytes == mib * 2**20


def test_the_plan_counts_an_expanded_cache():
    def workspace(dtype):
        settings = config(engine={"maxModelLen": 4096, "maxSequences": 64}, kvCache={"dtype": dtype})
        return predict(settings, ModelFacts.of(describe(DENSE), {}), H100).budget.workspace

    four_sequences = 4 * 4096 * 2 * DENSE["num_key_value_heads"] * DENSE["head_dim"] * 2
    assert workspace("fp8") - workspace("auto") == four_sequences


def test_a_larger_default_moves_no_rows_to_another_route():
    sizing = Sizing(config(), describe(DENSE), on_gpu=True, default_sequences=256)
    assert (sizing.sequences, sizing.decode_window) == (256, 64)
