# SPDX-License-Identifier: Apache-2.0
"""Masks from real llguidance, over a tokenizer with one token for each byte."""

import subprocess
import sys
import threading

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hostler_engine.core.grammar import GrammarCompiler
from hostler_engine.protocol.messages import Grammar
from tests.support.fake_executor import capacity
from tests.support.simulation import Simulation, answer_alone, request

TOKENS = {symbol: token for token, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
END, END_OF_TURN, VOCABULARY = 256, 257, 330  # the model's vocabulary is padded
A, B, C = (TOKENS[letter] for letter in "abc")


@pytest.fixture
def state(tmp_path):
    tokenizer = Tokenizer(models.BPE(TOKENS, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<turn>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(f'{{"eos_token_id": {END}}}')

    def compiled(regex, after=(), stop_tokens=(END_OF_TURN,), folder=tmp_path):
        woken = threading.Event()
        grammar = Grammar(LLMatcher.grammar_from_regex(regex), after)
        made = GrammarCompiler(folder, folder / "tokenizer.json", VOCABULARY, woken.set).compile(
            grammar, stop_tokens
        )
        assert woken.wait(30) and made.ready
        return made

    return compiled


def allowed(grammar):
    mask = grammar.mask()
    assert len(mask) == 44
    return {token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1}


def test_looking_past_drafts_leaves_no_trace(state):
    def tokens(mask):
        return mask and {token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1}

    grammar = state("ab+", after=(C,))
    assert list(map(tokens, grammar.masks_after([B, C, A, B, C, B]))) == [None, {A}, {B}, {B, END_OF_TURN}]
    assert (grammar.mask(), grammar.error) == (None, None)
    grammar.accept(C)
    assert (grammar.masks_after([B]), allowed(grammar), grammar.error) == ([], {A}, None)


def test_only_the_requests_stop_tokens_end_it_and_only_when_it_is_whole(state):
    grammar = state("ab+")
    assert allowed(grammar) == {A}
    grammar.accept(A)
    grammar.accept(B)
    assert (allowed(grammar), grammar.complete) == ({B, END_OF_TURN}, False)


def test_a_stop_token_that_the_grammar_forces_is_an_error_and_no_early_end(state):
    world = Simulation(capacity())
    world.scheduler.add(request(0, [1], 9, stop_tokens=(B,)), state("abc", stop_tokens=(B,)))
    world.finish()
    assert (world.tokens(0), world.outputs[0][-1].finish, world.outputs[0][-1].refused) == (
        [A],
        "error",
        True,
    )


def test_it_starts_right_after_the_whole_marker(state):
    grammar = state("b", after=(A, A, C))
    for token in (A, C, A, A, A, C):
        assert (grammar.mask(), grammar.complete) == (None, False)
        grammar.accept(token)
    assert allowed(grammar) == {B}
    grammar.accept(B)
    assert grammar.complete


def test_a_missing_tokenizer_is_the_requests_error(state, tmp_path):
    assert "the grammar failed" in state("a", folder=tmp_path / "nowhere").error


@pytest.mark.parametrize("is_async", [True, False])
def test_in_the_loop_it_ends_its_request_and_a_failure_harms_no_other(state, is_async):
    world = Simulation(capacity(), is_async=is_async)
    broken = state("abc")
    world.scheduler.add(request(0, [1], 9), state("abc"))
    world.scheduler.add(request(1, [2], 9), state("("))
    world.scheduler.add(request(2, [3], 9), broken)
    world.scheduler.add(free := request(3, [4], 9))
    world.turn()
    broken.accept(C)  # out of turn, which fails the matcher as a resource limit would
    world.finish()
    assert [world.outputs[number][-1].finish for number in range(4)] == ["stop", "error", "error", "length"]
    assert world.outputs[1][-1].refused and world.outputs[2][-1].refused
    assert (world.tokens(0), world.tokens(3)) == ([A, B, C], answer_alone(free))


def test_the_core_waits_for_a_tokenizer_that_is_still_being_written(state, tmp_path):
    supervisor = """
import fcntl, sys, time
with open(sys.argv[1], "r+") as file:
    fcntl.lockf(file, fcntl.LOCK_EX)
    text = file.read()
    file.truncate(0)
    print(flush=True)
    time.sleep(0.2)
    file.seek(0)
    file.write(text)
"""
    command = [sys.executable, "-c", supervisor, tmp_path / "tokenizer.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert state("a").error is None
