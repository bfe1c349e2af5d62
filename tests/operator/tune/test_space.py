# SPDX-License-Identifier: Apache-2.0
"""Which moves a manifest and its model allow."""

import pytest

from benchmarks.cases import DENSE
from benchmarks.published import DEEPSEEK_V3
from hostler_api.engine_settings import LOSSY_ROUTES
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.models.online import ONLINE_NAMES
from hostler_api.models.registry import describe
from hostler_operator.commands.local_engine import plan_launch
from hostler_operator.tune import space as paths
from hostler_operator.tune.goal import Goal
from hostler_operator.tune.space import Move, Space
from hostler_operator.tune.trials import EngineFacts
from hostler_operator.tune.workload import PRESETS
from tests.support.deployments import deployment

LATENT = DEEPSEEK_V3 | {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
MTP = {"method": "MTP", "depth": 3}


def space_of(model, spec, lossy_routes=(), clients=4, **reported):
    config = plan_launch(deployment(**spec), {}).config
    facts = ModelFacts.of(describe(model), {})
    fit = predict(config, facts, Hardware(96 * 2**30, is_gpu=True))
    engine = EngineFacts(device="Simulated", capacity=fit.capacity, budget=fit.budget, **reported)
    return Space(
        config,
        facts,
        engine,
        Goal(
            workload=PRESETS["agent"].model_copy(update={"clients": clients}),
            objective="speed",
            lossy_routes=lossy_routes,
        ),
    )


def values(space, *fields, changes=None):
    moves = (move.values for move in space.moves(changes or {}))
    return [tuple(map(move.get, fields)) for move in moves if fields[0] in move]


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (DENSE, [(4, 1, 1), (2, 2, 1), (1, 4, 1)]),
        (LATENT, [(4, 1, 4), (4, 1, 2), (4, 1, 1), (2, 2, 2), (2, 2, 1), (1, 4, 1)]),
    ],
    ids=["gqa", "mla"],
)
def test_layouts_keep_the_number_of_devices(model, layouts):
    space = space_of(model, {"parallelism": {"tensor": 4}})
    assert values(space, paths.TENSOR, paths.PIPELINE, paths.DECODE_CONTEXT) == layouts


def test_the_first_guess_mends_several_settings_at_once():
    engine = {"maxSequences": 1, "maxBatchTokens": 64, "kernels": {"prefillArenaRows": 16}}
    guess = space_of(LATENT, {"engine": engine}, has_arena=True).first_guess()
    assert guess == {paths.SEQUENCES: 4, paths.CHUNK: 8192, paths.ARENA: 8192, paths.SPECULATION: MTP}


def test_only_exl3_experts_have_an_arena():
    assert values(space_of(DENSE, {}), paths.ARENA) == []
    assert values(space_of(DENSE, {}, has_arena=True), paths.ARENA) == [(8192,), (4096,), (1024,)]


def test_drafts_are_not_tuned_on_random_weights():
    assert values(space_of(DENSE, {"engine": {"loadFormat": "Dummy"}}), paths.SPECULATION) == []


@pytest.mark.parametrize(("window", "after"), [(32, {paths.DECODE_WINDOW: 48}), (20, {})])
def test_a_decode_window_follows_the_drafts_if_it_did_before(window, after):
    engine = {"maxSequences": 8, "speculation": MTP, "kernels": {"decodeWindow": window}}
    deeper = {paths.SPECULATION: MTP | {"depth": 5}}
    assert space_of(LATENT, {"engine": engine}).after({}, Move(deeper)) == deeper | after


@pytest.mark.parametrize(("clients", "pinned"), [(4, {}), (100, {paths.SEQUENCES: 256})])
def test_drafts_do_not_lower_a_default_of_sequences_that_the_clients_fill(clients, pinned):
    drafts = {paths.SPECULATION: {"method": "NGram", "depth": 7}}
    assert space_of(DENSE, {}, clients=clients).after({}, Move(drafts)) == pinned | drafts


@pytest.mark.parametrize("engine", [{}, {"speculation": MTP}], ids=["default", "asked"])
def test_no_speculation_is_tried_by_name(engine):
    off = {"method": "None"}
    space = space_of(LATENT, {"engine": engine})
    assert (off,) in values(space, paths.SPECULATION)
    assert space.after({}, Move({paths.SPECULATION: off})) == {paths.SPECULATION: off}
    assert (off,) not in values(space, paths.SPECULATION, changes={paths.SPECULATION: off})


def test_a_draft_layer_has_more_to_tune():
    space = space_of(LATENT, {"engine": {"speculation": MTP | {"minDepth": 3}}})
    tried = [move.values[paths.SPECULATION] for move in space.moves({}) if paths.SPECULATION in move.values]
    assert MTP | {"minDepth": 0} in tried and MTP | {"minDepth": 3, "draftHead": "FP8"} in tried
    assert not space.is_valid({paths.SPECULATION: MTP | {"minDepth": 3, "depth": 1}})


def test_routes_are_added_to_the_users_own():
    spec = {"engine": {"kernels": {"disable": ["linear.thin"], "enable": ["online.exl3"]}}}
    space = space_of(DENSE, spec, ["online.qpn8"], collectives=["some.route"])
    assert values(space, paths.DISABLED) == [(["linear.thin", "some.route"],)]
    assert values(space, paths.ENABLED) == [(["online.exl3", "online.qpn8"],)]
    assert space.losses({paths.ENABLED: ["online.exl3", "online.qpn8"]}) == {"online.qpn8"}


def test_every_lossy_route_can_be_asked_for():
    from hostler_kernels.library import LOSSY_ROUTE_NAMES

    assert set(LOSSY_ROUTES) == {*LOSSY_ROUTE_NAMES, *ONLINE_NAMES}
