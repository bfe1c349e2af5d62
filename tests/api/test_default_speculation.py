# SPDX-License-Identifier: Apache-2.0
"""What an unset `engine.speculation` means, and that it takes nothing else from an engine."""

import json
from dataclasses import replace

import pytest

from benchmarks.published import LLAMA_3_2_1B, QWEN3_8_27B
from hostler_api.default_speculation import DRAFT_ROUTES
from hostler_api.engine_settings import Speculation
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.models.registry import describe
from hostler_api.prefill_graphs import prefill_graphs
from hostler_api.sizing import Sizing, draft_graph_sizes
from hostler_kernels.library import OPERATORS
from hostler_operator.commands.local_engine import plan_launch
from tests.api.test_fit import GIB, H100, config
from tests.support.deployments import deployment

DENSE = LLAMA_3_2_1B | {"num_hidden_layers": 4}
HYBRID = QWEN3_8_27B | {"num_hidden_layers": 24}
OFF = {"speculation": {"method": "None"}}


def fit_of(model, hardware=H100, has_draft_weights=True, **settings):
    spec = describe(model)
    facts = replace(ModelFacts.of(spec, {}), has_draft_weights=has_draft_weights and spec.mtp is not None)
    return predict(config(**settings), facts, hardware)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (DENSE, {}, "NGram with a depth of 31, by default"),
        (HYBRID, {}, "MTP with a depth of 15, by default"),
        (HYBRID, {"has_draft_weights": False}, "NGram with a depth of 15, by default, since the checkpoint"),
        (HYBRID | {"num_hidden_layers": 8}, {}, "NGram with a depth of 15, by default, since MTP"),
        (HYBRID | {"num_hidden_layers": 8}, {"kvCache": {"blocks": 99}}, "MTP with a depth of 15"),
        (DENSE, {"hardware": Hardware(5 * GIB, True)}, "None, by default, since memory is tight"),
        (DENSE, {"hardware": replace(H100, taken=73 * GIB)}, "None, by default, since"),
        (DENSE, {"hardware": Hardware(80 * GIB, is_gpu=False)}, "None, by default"),
        (DENSE, {"engine": {"kernels": {"disable": ["draft.ngram"]}}}, "None, by default, since draft.ngram"),
    ],
    ids=["dense", "layer", "no-weights", "costly-layer", "set-cache", "tight", "shared", "cpu", "disabled"],
)
def test_the_choice(model, options, expected):
    fit = fit_of(model, **options)
    assert fit.default.describe(fit.sizing.config.engine).startswith(expected)
    assert fit.capacity.drafts_by_default == (fit.capacity.draft_depth > 0) == (expected[:4] != "None")
    assert fit.capacity.draft_layer == expected.startswith("MTP")


@pytest.mark.parametrize(
    ("speculation", "depth"), [({"method": "None"}, 0), (None, 0), ({"method": "NGram"}, 3)]
)
def test_what_is_set_holds(speculation, depth):
    capacity = fit_of(HYBRID, engine={"speculation": speculation}).capacity
    assert (capacity.draft_depth, capacity.draft_layer, capacity.drafts_by_default) == (depth, False, False)


@pytest.mark.parametrize("engine", [{}, {"maxModelLen": 2**18}], ids=["any-length", "full-length"])
def test_on_no_card_does_it_cost_a_size_a_graph_or_much_of_the_cache(engine):
    chosen = set()
    for gibibytes in (35, 44, 60):
        hardware = Hardware(gibibytes * GIB, is_gpu=True)
        plain = fit_of(HYBRID, hardware, engine=engine | OFF).capacity
        ours = fit_of(HYBRID, hardware, engine=engine).capacity
        if plain is None:
            continue
        chosen.add((ours.draft_layer, ours.draft_depth))
        assert (ours.max_sequences, ours.graphed_tokens) == (plain.max_sequences, plain.graphed_tokens)
        assert ours.blocks >= 0.8 * plain.blocks
        assert ours.max_model_len == plain.max_model_len or plain.max_model_len < 2**18
        before, now = (set(prefill_graphs(each.draft_depths, each.graphed_tokens)) for each in (plain, ours))
        deepest = ours.draft_depths.beside_prefills[-1]
        assert {each if each.num_decodes else each._replace(draft_depth=deepest) for each in before} <= now
    assert {has_layer for has_layer, _ in chosen} == {False, True}


@pytest.mark.parametrize("method", ["MTP", "NGram"])
@pytest.mark.parametrize(("sequences", "tokens"), [(1, 16), (3, 8192), (64, 100), (100, 8192), (1024, 8192)])
def test_no_graph_has_more_rows_than_the_sampler(method, sequences, tokens):
    settings = config(engine={"maxSequences": sequences, "maxBatchTokens": tokens})
    sizing = Sizing(settings, describe(HYBRID), on_gpu=True).with_default(
        Speculation(method=method, depth=31)
    )
    depths = sizing.draft_depths
    for graph in prefill_graphs(depths, sizing.graphed_tokens):
        assert (graph.num_decodes + graph.num_prefills) * (1 + graph.draft_depth) <= sizing.logit_rows
    for depth in depths.choices:
        assert 0 < draft_graph_sizes(depths, depth, sizing.tokens)[-1] * (1 + depth) <= depths.max_rows
    assert depths.max_rows <= max(sequences, 256)


def test_it_is_off_wherever_a_disabled_route_would_cost_the_graphs():
    prefixes = ("draft.", "step.verify")
    eager = (route.name for each in OPERATORS if not each.reference_captures for route in each.routes)
    assert {name for name in eager if name.startswith(prefixes)} == set(DRAFT_ROUTES)


@pytest.mark.parametrize(
    ("engine", "sent"),
    [({}, {}), ({"speculation": None}, {}), (OFF, {"speculation": None})],
    ids=["unset", "null", "off"],
)
def test_an_engine_that_knows_no_default_can_read_its_config(engine, sent):
    document = json.loads(plan_launch(deployment(engine=engine), {}).config.to_json())
    assert document["engine"] == sent
