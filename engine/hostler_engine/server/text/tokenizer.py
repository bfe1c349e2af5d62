# SPDX-License-Identifier: Apache-2.0
"""A model's tokenizer. `AutoTokenizer` would import torch, so this reads the same files itself."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer
from msgspec import to_builtins
from tokenizers import normalizers

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.server.text.settings import TokenizerSettings
from hostler_engine.server.text.special_text import BREAK, SpecialText

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 8  # more than usual, so that a text which fits is tokenized once
_UNCOUNTED_BYTES = 2**22  # the library takes over a hundred bytes of memory for each
_MAX_VOCABULARY = 2**22  # tables are as long as the highest id
_WINDOW = 2**16
_CUT_SLACK = 64  # tokens that cutting a text may add


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self.settings = TokenizerSettings(folder)
        try:
            self._backend = _load(folder / "tokenizer.json", self.settings)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the library's panics are not even an `Exception`
            message = f"Cannot load {folder / 'tokenizer.json'}: {error}. Download the model again."
            raise HostlerError(Reason.UNSUPPORTED_MODEL, message) from None

        self.eos = self.token_id(self.settings.named_tokens.get("eos_token", ""))
        self.for_grammars: LLTokenizer | None = None
        try:
            self.for_grammars = LLTokenizer(self._backend.to_str(), eos_token=self.eos or 0, slices=[])
        except ValueError as error:
            logger.warning("Structured output is off, since llguidance cannot read this tokenizer: %s", error)

        added = self._backend.get_added_tokens_decoder()
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}
        self.special_text = SpecialText(self.special.values())
        own = self._backend.normalizer
        self._backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(BREAK, ""), *([own] if own else [])]
        )

    def token_id(self, text: str) -> int | None:
        token: int | None = self._backend.token_to_id(text)
        return token

    def piece(self, token: int) -> str | None:
        """The token as the vocabulary spells it."""
        piece: str | None = self._backend.id_to_token(token)
        return piece

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch call lets go of the interpreter's lock.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Counts window by window, so that refusing a huge text costs no more than a prompt that fits."""
        if len(text.encode()) <= min((limit + _CUT_SLACK) * _BYTES_PER_TOKEN, _UNCOUNTED_BYTES):
            return False
        windows = (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
        counts = (len(self.encode(window, add_special_tokens=False)) - _CUT_SLACK for window in windows)
        return any(total > limit for total in itertools.accumulate(counts))

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character. The ids that pad a model's vocabulary have none."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._look_up(token)
        return known

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._backend.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def _look_up(self, token: int) -> bytes:
        if self.piece(token) is None:
            return b""
        if self.for_grammars is not None:
            return self.for_grammars.decode_bytes([token])
        # A text's first token loses its space, so take the second.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()


def _load(path: Path, settings: TokenizerSettings) -> Any:
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.no_padding()
    backend.no_truncation()
    known = backend.get_added_tokens_decoder()
    listed = settings.added_tokens
    backend.add_tokens(
        [
            tokenizers.AddedToken(**to_builtins(listed[token]))
            for token in sorted(listed.keys() - known.keys())
        ]
    )
    if (highest := max(backend.get_vocab().values(), default=0)) >= _MAX_VOCABULARY:
        raise ValueError(f"it has the token id {highest}")
    backend.encode("")  # a damaged post-processor panics at its first use
    return backend
