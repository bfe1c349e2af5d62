# SPDX-License-Identifier: Apache-2.0
"""A group that cannot be right does not start, and one that loses a rank ends, with the cause."""

import shutil
import signal
import socket
import time

import pytest
from safetensors.torch import load_file, save_file

from hostler_api.errors import HostlerError
from hostler_api.parallelism import GROUP_PORT
from hostler_engine.distributed.pipeline import check_schemas
from hostler_engine.distributed.rendezvous import _fingerprint, check_fingerprint
from tests.api.test_fit import config
from tests.support import rank_faults
from tests.support.engine_process import eventually
from tests.support.layouts import PP2, TP2, divisible_model, own_loopback, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return divisible_model("llama", tmp_path_factory.mktemp("model"))


def node(number, address, model, folder, layout=TP2, **options):
    flags = ["--node", number, "--leader", address, "--host", address]
    return start(model, folder, layout | {"nodes": 2}, flags=flags, **options)


@pytest.mark.parametrize(
    ("number", "reason", "words"),
    [
        (signal.SIGKILL, "EngineCrashed", "Rank 3 was lost"),
        (signal.SIGSTOP, "EngineHung", "Rank 3 was silent"),
    ],
    ids=["killed", "frozen"],
)
def test_a_rank_that_fails_in_a_step_ends_the_group(number, reason, words, model, tmp_path):
    with start(model, tmp_path, PP2 | TP2, prepare=rank_faults.impatient) as core:
        running = core.ready().submit([1, 2, 3], 120)
        core.wait(lambda: core.answers[running].tokens)
        core.ranks()[3].send_signal(number)
        failed_at, failure = time.monotonic(), core.failed()
        assert time.monotonic() - failed_at < 10
        assert (failure.reason, failure.message[: len(words)]) == (reason, words)
        eventually(lambda: not core.ranks(), 10)


@pytest.mark.parametrize(
    ("prepare", "reason", "words"),
    [
        (rank_faults.all_reduce_hangs, "InterconnectFailed", "did not end within 2 s"),
        (rank_faults.all_reduce_is_wrong, "InterconnectFailed", "got wrong numbers from the sum"),
        (rank_faults.dies_before_joining, "EngineCrashed", "Rank 1 ended with status 7"),
        (rank_faults.one_loses_a_route, "RanksDisagree", "whether norm.fused passed the screen"),
        (rank_faults.one_gpu, "GPUNotFound", "needs 2 GPUs on each node, but node 0 has 1"),
    ],
)
def test_it_fails_before_any_weight_is_read(prepare, reason, words, model, tmp_path):
    with start(
        model, tmp_path, TP2, prepare=prepare, device="Auto" if reason == "GPUNotFound" else "CPU"
    ) as core:
        assert core.failed().reason == reason
        assert words in core.failure.message
        assert "Loaded" not in core.log and "Traceback" not in core.log


@pytest.mark.parametrize(
    ("prepare", "reason", "words"),
    [
        (rank_faults.runs_out_of_memory, "InsufficientMemory", "Lower engine.maxBatchTokens"),
        (rank_faults.sticks_in_a_step, "EngineHung", "ended no decode step for 1 s"),
        (rank_faults.samples_otherwise, "EngineCrashed", "sampled different tokens"),
    ],
)
def test_a_step_that_goes_wrong_on_one_rank_gives_no_answer(prepare, reason, words, model, tmp_path):
    with start(model, tmp_path, TP2, prepare=prepare) as core:
        number = core.ready().submit([1], 5)
        assert (core.failed().reason, core.answers[number].tokens) == (reason, [])
        assert words in core.failure.message


def test_a_bad_layout_is_refused_at_load(model, tmp_path):
    with start(model, tmp_path, {"tensor": 3}) as core:
        assert core.failed().reason == "InvalidConfig"
        assert "use tensor 1 x pipeline 3" in core.failure.message


@pytest.mark.parametrize("difference", ["the engine's version", "engine.maxSequences", "the weights"])
def test_nodes_that_disagree_both_refuse(difference, model, tmp_path):
    other, address = shutil.copytree(model, tmp_path / "other"), own_loopback()
    if difference == "the weights":
        tensors = {name: each.clone() for name, each in load_file(other / "model.safetensors").items()}
        tensors["model.norm.weight"][0] += 1
        save_file(tensors, other / "model.safetensors", {"format": "pt"})
    options = {
        "the engine's version": {"prepare": rank_faults.other_version},
        "engine.maxSequences": {"engine": {"maxSequences": 3}},
    }.get(difference, {})
    with (
        node(0, address, model, tmp_path) as leader,
        node(1, address, other, tmp_path, **options) as follower,
    ):
        for core in (leader, follower):
            assert core.failed().reason == "RanksDisagree"
            assert f"Rank 1 differs from rank 0 in {difference}" in core.failure.message


def test_nodes_refuse_if_only_one_leaves_speculation_to_the_default():
    unset, off = (_fingerprint(config(engine=engine)) for engine in ({}, {"speculation": None}))
    with pytest.raises(
        HostlerError, match=r"differs from rank 0 in engine\.speculation: null, against unset"
    ):
        check_fingerprint(unset, off, rank=1)


def test_stages_that_disagree_on_the_schema_refuse():
    check_schemas([["none", "a"], ["none", "a"], ["a", "b"], ["a", "b"]], ranks_per_stage=2)
    with pytest.raises(HostlerError, match="Rank 1 would send the schema a, but rank 3 expects c"):
        check_schemas([["none", "a"], ["none", "a"], ["a", "b"], ["c", "b"]], ranks_per_stage=2)


def test_a_group_forms_past_strangers_and_a_name_that_comes_late(model, tmp_path):
    address, layout = own_loopback(), PP2 | TP2

    def knock():
        with socket.socket() as stranger:
            return not stranger.connect_ex((address, GROUP_PORT)) and stranger.send(b"\4\0\0\0junk")

    with node(0, address, model, tmp_path, layout) as leader:
        eventually(knock)
        with node(1, address, model, tmp_path, layout, prepare=rank_faults.names_resolve_late) as follower:
            assert leader.ready().generate([1, 2, 3], 3).finish == "length"
            assert follower.ready().report == leader.report
            for core in (leader, follower):  # or its supervisor could not tell that it froze
                core.wait(lambda core=core: core.beats > 1)
