# SPDX-License-Identifier: Apache-2.0
"""Lookup drafts from the sequence, and from earlier answers under the same key and salt and no others."""

import pytest
import torch

from hostler_api.draft_depths import HISTORY_TOKENS
from hostler_engine.cache.hashing import owner_id
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.protocol.step import Chunk, PastAnswer, RequestStart, StepPlan
from hostler_kernels.ops.ngram_draft.op import NGRAM_DRAFT
from hostler_kernels.ops.ngram_draft.reference import History, NGramDraftProblem
from hostler_kernels.runtime.device import CPU
from tests.support.driving import admit, kernel_device, run, worker_for
from tests.support.in_process import Engine
from tests.support.models import tiny_model

SAMPLED = {"temperature": 50, "seed": 3}  # an answer that never repeats itself, and is the same each time


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model("qwen2", tmp_path_factory.mktemp("model"))


def test_only_the_same_key_and_salt_draft_from_an_answer(folder, exactly):
    worker = worker_for(folder, speculation={"method": "NGram", "depth": 15, "min_depth": 15}, **exactly)
    engine = Engine(worker)

    def ask(key, salt):
        before = sum(engine.scheduler.stats().accepted)
        tokens = engine.generate([5, 6, 7], 18, key=key, salt=salt, **SAMPLED).tokens
        return tokens, sum(engine.scheduler.stats().accepted) - before

    tokens, accepted = ask("a", "b")
    assert accepted == 0
    for key, salt in [("c", "b"), ("a", "c"), ("ab", ""), ("", "ab"), ("", "")]:
        assert ask(key, salt) == (tokens, 0)
    assert ask("a", "b") == (tokens, 16)  # of 18, all but each step's own


def test_the_oldest_answers_are_overwritten_and_no_draft_crosses_into_another(folder):
    worker = worker_for(folder, speculation={"method": "NGram", "depth": 7})
    held = worker.model_runner.state_bytes
    own, other = owner_id("a", ""), owner_id("b", "")

    def drafts_after(text, *past_answers):
        _, updates = admit(worker, 0, text)
        start = RequestStart(0, text[:-1], len(text) - 1, 0, Sampling(logit_bias={text[-1]: 100}), owner=own)
        plan = StepPlan([Chunk(0, 0, len(text) - 1, True)], [start], updates, past_answers=past_answers)
        return run(worker, plan)[0].drafts

    whole_page = PastAnswer(own, [9] * 58 + [1, 2, 3, 4, 5, 6])
    assert drafts_after([1, 2, 3], whole_page, PastAnswer(other, [8] * 20)) == [4, 5, 6, 0, 0, 0, 0]
    flood = [PastAnswer(other, [1, 2, 3, 8] * (HISTORY_TOKENS // 32))] * 8
    assert drafts_after([1, 2, 3], *flood) == [3] * 7
    assert drafts_after([1, 2, 3], PastAnswer(own, [2, 3, 7, 7])) == [7, 7, 0, 0, 0, 0, 0]
    assert worker.model_runner.state_bytes == held


LONG = list(range(10, 40))


@pytest.mark.parametrize("is_route", [False, True], ids=["reference", "route"])
@pytest.mark.parametrize(
    ("text", "num_given", "answer", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], 0, [], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 1, 2], 0, [], [4, 1, 2]),
        ([5, 1, 2, 1], 0, [], [2, 1, 2]),
        ([*LONG, 1, 2, 3, *LONG[1:], 4, 5, 6, *LONG], 0, [], [1, 2, 3]),
        ([2, 7, 1, 2], 0, [1, 2, 5, 6, 8, 9], [5, 6, 8]),
        ([1, 2, 7, 1, 2], 0, [1, 2, 5, 6, 8, 9], [7, 1, 2]),
        ([2, 7, 1, 2], 0, [1, 2], [7, 1, 2]),
        ([1, 2, 3, 4, 5, 6, 1, 8, 9, 1, 2, 3], 2, [], [4, 5, 6]),
    ],
    ids=["longest", "latest", "repeats", "long", "answer", "own-wins-tie", "answer-ends", "extends-chain"],
)
def test_known_drafts(text, num_given, answer, expected, is_route):
    device = kernel_device() if is_route else CPU
    function = NGRAM_DRAFT.routes[0].load() if is_route else NGRAM_DRAFT.reference

    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device.torch_device)

    owners = tensor([1], torch.int64)
    history = History(tensor(answer + [-1] * (64 - len(answer))), owners, owners)
    tokens = tensor([text + [0] * 3])
    problem = NGramDraftProblem(device, torch.float32, 3, num_given, history_pages=1, page_size=64)
    out = tensor([[9] * 4])
    function(problem, tensor([[0, 0, 1, 1, 0]]), tokens, tensor([len(text) - 1 - num_given]), history, out)
    assert (out.tolist(), tokens.tolist()) == ([[9, *expected]], [text + expected])
