# SPDX-License-Identifier: Apache-2.0
"""Token masks from llguidance."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hostler_engine.model_files import read_json
from hostler_engine.protocol.messages import Grammar

_MAX_ERROR_LENGTH = 500


class GrammarCompiler:
    """Compiles off the step loop, since a large schema takes as long as a hundred steps."""

    def __init__(self, model_dir: Path, vocab_size: int, wake: Callable[[], None]) -> None:
        self._vocab_size = vocab_size
        self._wake = wake
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._tokenizer = self._threads.submit(_load_tokenizer, model_dir)

    def wait_ready(self) -> None:
        """A tokenizer that does not load fails the requests that have a grammar, and no others."""
        self._tokenizer.exception()

    def compile(self, grammar: Grammar, stop_tokens: tuple[int, ...]) -> "GrammarState":
        matcher = self._threads.submit(self._compile, grammar.source)
        matcher.add_done_callback(lambda _: self._wake())
        return GrammarState(matcher, grammar.after, stop_tokens, self._vocab_size)

    def _compile(self, source: str) -> tuple[LLMatcher, list[int]]:
        tokenizer = self._tokenizer.result()
        limits = LLParserLimits(verbose_errors=False)  # else an error quotes the output so far
        return LLMatcher(tokenizer, source, log_level=0, limits=limits), tokenizer.eos_tokens


class GrammarState:
    """A `Constraint` that leaves the output free until it has had the tokens of `after`."""

    def __init__(
        self,
        compiled: Future[tuple[LLMatcher, list[int]]],
        after: tuple[int, ...],
        stop_tokens: tuple[int, ...],
        vocab_size: int,
    ) -> None:
        self._compiled = compiled
        self._stuck = False
        self._after = after
        self._recent: tuple[int, ...] = ()
        self._stop_tokens = tuple(token for token in stop_tokens if token < vocab_size)
        self._vocab_size = vocab_size

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    @property
    def error(self) -> str | None:
        if self._stuck:
            return "the grammar failed: it can go on only with a token that would end the answer"
        if problem := self._compiled.exception() or self._matcher.get_error():
            return f"the grammar failed: {str(problem)[:_MAX_ERROR_LENGTH]}"
        return None

    @property
    def complete(self) -> bool:
        return self._active and self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        if self._active:
            self._matcher.consume_token(token)
        else:
            self._recent = (*self._recent, token)[-len(self._after) :]

    def mask(self) -> bytes | None:
        if not self._active or self.error is not None:
            return None
        matcher, ends = self._compiled.result()
        size = 4 * -(-self._vocab_size // 32)  # a model's vocabulary is often padded past its tokenizer's
        mask = bytearray(matcher.compute_bitmask()[:size].ljust(size, b"\0"))
        # The request says which tokens end it, not the tokenizer; and they end only a whole answer.
        for token in (*ends, *self._stop_tokens):
            if token < self._vocab_size:
                mask[token // 8] &= ~(1 << token % 8)
        if matcher.is_accepting():
            for token in self._stop_tokens or ends:
                mask[token // 8] |= 1 << token % 8
        self._stuck = mask == bytes(size)
        return bytes(mask)

    def masks_after(self, drafts: Iterable[int]) -> list[bytes | None]:
        """On a copy, since a wrong draft may lead the matcher into an error that no rollback undoes."""
        ahead, masks = copy.copy(self), []
        ahead._compiled = Future()
        ahead._compiled.set_result((self._matcher.deep_copy(), self._compiled.result()[1]))
        for token in drafts:
            ahead.accept(token)
            if ahead.error is not None or ahead.complete:
                break
            masks.append(ahead.mask())
        return masks

    @property
    def _active(self) -> bool:
        return self._recent == self._after

    @property
    def _matcher(self) -> LLMatcher:
        return self._compiled.result()[0]


def _load_tokenizer(model_dir: Path) -> LLTokenizer:
    ends = read_json(model_dir / "config.json").get("eos_token_id")
    return LLTokenizer((model_dir / "tokenizer.json").read_text(encoding="utf-8"), eos_token=ends)
