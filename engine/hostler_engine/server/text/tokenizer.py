# SPDX-License-Identifier: Apache-2.0
"""A model's tokenizer. `AutoTokenizer` would import torch, so this reads the same files itself."""

import logging
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer
from tokenizers import normalizers

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.server.model_files import read_json

logger = logging.getLogger(__name__)

_BREAK = "\ufdd0"  # a noncharacter: it keeps a special token from matching, and then the normalizer drops it
_CHARACTERS_PER_TOKEN = 8  # more than usual, so that a text which fits is tokenized once
_CUT_SLACK = 64  # tokens that cutting a text short may add


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self.settings = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        self.named_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            self._backend = _load(folder / "tokenizer.json", self.settings)
        except Exception as error:  # the library raises the base class
            message = f"Cannot load {folder / 'tokenizer.json'}: {error}. Download the model again."
            raise HostlerError(Reason.UNSUPPORTED_MODEL, message) from None

        self.eos = self.token_id(self.named_tokens.get("eos_token", ""))
        self.for_grammars: LLTokenizer | None = None
        try:
            self.for_grammars = LLTokenizer(self._backend.to_str(), eos_token=self.eos or 0, slices=[])
        except ValueError as error:
            logger.warning("Structured output is off, since llguidance cannot read this tokenizer: %s", error)

        added = self._backend.get_added_tokens_decoder()
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}
        self._special_text = re.compile("|".join(map(re.escape, self.special.values())) or "(?!)")
        own = self._backend.normalizer
        self._backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(_BREAK, ""), *([own] if own else [])]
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
        """Looks at growing prefixes, so that refusing a huge text costs no more than a prompt that fits."""
        length = (limit + _CUT_SLACK) * _CHARACTERS_PER_TOKEN
        while length < len(text):
            if len(self.encode(text[:length], add_special_tokens=False)) > limit + _CUT_SLACK:
                return True
            length *= 2
        return False

    def as_plain_text(self, value: Any, but: Container[str] = ()) -> Any:
        """Marks every string in a JSON value, so that `encode` spells out the special tokens in it."""
        if isinstance(value, str):
            return self._special_text.sub(
                lambda m: m[0] if m[0] in but else m[0][0] + _BREAK + m[0][1:], value
            )
        if isinstance(value, dict):
            return {
                self.as_plain_text(key, but): self.as_plain_text(item, but) for key, item in value.items()
            }
        return [self.as_plain_text(item, but) for item in value] if isinstance(value, list) else value

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character. The ids that pad a model's vocabulary have none."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._look_up(token)
        return known

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def _look_up(self, token: int) -> bytes:
        if self.piece(token) is None:
            return b""
        if self.for_grammars is not None:
            return self.for_grammars.decode_bytes([token])
        # A text's first token loses its space, so take the second.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()


def _load(path: Path, settings: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.no_padding()
    backend.no_truncation()
    known = backend.get_added_tokens_decoder()
    listed = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    backend.add_tokens(
        [tokenizers.AddedToken(**listed[token]) for token in sorted(listed.keys() - known.keys())]
    )
    return backend
