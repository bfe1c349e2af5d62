# SPDX-License-Identifier: Apache-2.0
"""Structured output in the core: llguidance compiles a request's grammar, and gives a mask for each token."""

import copy
import fcntl
import functools
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hostler_engine.core.output_watcher import OutputWatcher
from hostler_engine.model_files import read_json
from hostler_engine.protocol.messages import PARSER_LIMITS, Grammar
from hostler_engine.protocol.step import mask_allows
from hostler_kernels.runtime.rounding import ceil_div

log = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 500
_NUM_KEPT_GRAMMARS = 16  # An agent sends the same tools on every turn.


class _CompiledGrammar(NamedTuple):
    tokenizer: LLTokenizer
    matcher: LLMatcher | None  # at its start, where it stays: sequences work on copies
    spellings: dict[int, list[int]]  # the ordinary tokens for each of the grammar's `text_tokens`


class GrammarCompiler:
    """Compiles grammars off the step loop, since a large schema takes as long as a hundred steps."""

    def __init__(
        self, model_dir: Path, tokenizer_file: Path | None, vocab_size: int, wake: Callable[[], None]
    ) -> None:
        """`tokenizer_file` holds the tokenizer as the server loaded it, so both have the same tokens."""
        self._vocab_size = vocab_size
        self._wake = wake
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._tokenizer = self._threads.submit(_read_tokenizer, model_dir, tokenizer_file)
        self._compile_once = functools.lru_cache(_NUM_KEPT_GRAMMARS)(self._submit)

    def wait_ready(self) -> None:
        """Waits for the tokenizer. If it does not load, only the requests that have a grammar fail."""
        self._tokenizer.exception()

    def compile(self, grammar: Grammar, stop_tokens: tuple[int, ...]) -> "GrammarState":
        """Returns at once, and calls `wake` when the state is ready."""
        compiled = self._compile_once(grammar.source, grammar.text_tokens)
        compiled.add_done_callback(lambda _: self._wake())
        return GrammarState(compiled, grammar, stop_tokens, self._vocab_size)

    def _submit(self, source: str | None, text_tokens: tuple[int, ...]) -> Future[_CompiledGrammar]:
        return self._threads.submit(self._compile, source, text_tokens)

    def _compile(self, source: str | None, text_tokens: tuple[int, ...]) -> _CompiledGrammar:
        tokenizer = self._tokenizer.result()
        if source is None:
            return _CompiledGrammar(tokenizer, None, {})
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        spellings = {
            token: tokenizer.greedy_tokenize(tokenizer.decode_bytes([token]).decode())
            for token in text_tokens
            if token < self._vocab_size
        }
        return _CompiledGrammar(tokenizer, matcher, spellings)


class GrammarState:
    """One sequence's position in its grammar. It has a matcher only while the grammar holds the output."""

    def __init__(
        self,
        compiled: Future[_CompiledGrammar],
        grammar: Grammar,
        stop_tokens: tuple[int, ...],
        vocab_size: int,
    ) -> None:
        self._compiled = compiled
        self._grammar = grammar
        self._is_triggered = bool(grammar.triggers or grammar.leading_triggers)
        self._watcher = OutputWatcher(grammar)
        self._own_matcher: LLMatcher | None = None
        self._is_stuck = False
        self._last_tokens: tuple[int, ...] = ()
        self._stop_tokens = tuple(token for token in stop_tokens if token < vocab_size)
        self._vocab_size = vocab_size

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    @property
    def error(self) -> str | None:
        return None if self._grammar.is_best_effort else self._failure

    @property
    def complete(self) -> bool:
        return not self._is_triggered and (matcher := self._matcher) is not None and matcher.is_stopped()

    @property
    def is_active(self) -> bool:
        return self._failure is None and (self._matcher is not None or self._watcher.forced_token is not None)

    def accept(self, token: int) -> None:
        if self._failure is not None:
            return
        tokenizer, start_matcher, spellings = self._compiled.result()
        text = tokenizer.decode_bytes([token]) if token < tokenizer.vocab_size else b""
        matcher = self._matcher
        if matcher is None or not self._is_triggered:
            opened = self._watcher.feed(token, text)
        if matcher is not None:
            is_spelled = token in spellings and not matcher.validate_tokens([token])
            matcher.consume_tokens(spellings[token] if is_spelled else [token])
        elif not self._is_triggered:
            self._last_tokens = (*self._last_tokens, token)[-max(1, len(self._grammar.after)) :]
        elif opened and start_matcher is not None:
            # The token that ends a trigger had no mask. If the rest of it is wrong, no call has opened.
            matcher = start_matcher.deep_copy()
            tokens = tokenizer.greedy_tokenize(opened)
            self._own_matcher = matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None
        if self._is_triggered and matcher is not None and matcher.is_accepting():
            self._own_matcher = None

    def mask(self) -> bytes | None:
        """Returns a bit for each token that may come next, in whole 32-bit words, or None if any may."""
        if not self.is_active:
            return None
        num_bytes = 4 * ceil_div(self._vocab_size, 32)
        if (forced := self._watcher.forced_token) is not None:
            return (1 << forced).to_bytes(num_bytes, "little")
        tokenizer, _, spellings = self._compiled.result()
        matcher = self._matcher
        assert matcher is not None
        # A model's vocabulary is often padded past its tokenizer's.
        mask = bytearray(matcher.compute_bitmask()[:num_bytes].ljust(num_bytes, b"\0"))
        for token, spelling in spellings.items():
            if not matcher.is_stopped() and matcher.validate_tokens(spelling) == len(spelling):
                mask[token // 8] |= 1 << token % 8
        # The request, and not the tokenizer, says which tokens end it. They may end only a whole answer.
        for token in (*tokenizer.eos_tokens, *self._stop_tokens):
            if token < self._vocab_size:
                mask[token // 8] &= ~(1 << token % 8)
        if matcher.is_accepting():
            for token in self._stop_tokens or tokenizer.eos_tokens:
                mask[token // 8] |= 1 << token % 8
        self._is_stuck = mask == bytes(num_bytes)
        if self._grammar.is_best_effort and self._failure is not None:
            log.warning("A tool call goes on unconstrained, because its grammar has failed")
            return None
        return bytes(mask)

    def masks_after(self, drafts: Iterable[int]) -> list[bytes | None]:
        """Returns the mask after each draft token, up to the first that fails or completes the grammar.

        It works on a copy, since a wrong draft may lead the matcher into an error that no rollback undoes.
        """
        lookahead = copy.copy(self)
        lookahead._watcher = copy.copy(self._watcher)
        lookahead._own_matcher = self._own_matcher and self._own_matcher.deep_copy()
        masks: list[bytes | None] = []
        for token in drafts:
            if masks and not mask_allows(masks[-1], token):  # The matcher takes long to word its refusal.
                break
            lookahead.accept(token)
            if lookahead._failure is not None or lookahead.complete:
                break
            masks.append(lookahead.mask())
        return masks

    @property
    def _failure(self) -> str | None:
        if self._is_stuck:
            return "the grammar failed: it can go on only with a token that would end the answer"
        if cause := self._compiled.exception() or (self._own_matcher and self._own_matcher.get_error()):
            return f"the grammar failed: {str(cause)[:_MAX_ERROR_LENGTH]}"
        return None

    @property
    def _matcher(self) -> LLMatcher | None:
        """The sequence's matcher. Without triggers, it is made once the output has had `after`."""
        if self._own_matcher is None and not self._is_triggered and self._last_tokens == self._grammar.after:
            start_matcher = self._compiled.result().matcher
            self._own_matcher = start_matcher and start_matcher.deep_copy()
        return self._own_matcher


def _read_tokenizer(model_dir: Path, tokenizer_file: Path | None) -> LLTokenizer:
    tokenizer_json = ""
    if tokenizer_file is not None:
        with tokenizer_file.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH)  # The supervisor holds it until it has loaded the tokenizer.
            file.seek(0)  # Outside Linux, a file in /dev/fd keeps the position of whoever used it last.
            tokenizer_json = file.read().decode()
    if not tokenizer_json:
        raise ValueError("the model has no tokenizer")
    return LLTokenizer(tokenizer_json, eos_token=read_json(model_dir / "config.json").get("eos_token_id"))
