# SPDX-License-Identifier: Apache-2.0
"""What is read from `tokenizer_config.json` and `special_tokens_map.json`."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from hostler_engine.model_files import as_kind, read_json


class AddedToken(Struct, omit_defaults=True):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    added_tokens_decoder: dict[Annotated[int, Meta(ge=0)], AddedToken] | None = None
    chat_template: str | list[NamedTemplate] | None = None


class TokenizerSettings:
    def __init__(self, folder: Path) -> None:
        documents = {
            path: read_json(path)
            for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json")
        }
        self.named_tokens = {
            name: value if isinstance(value, str) else as_kind(value, AddedToken, path).content
            for path, document in documents.items()
            for name, value in document.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        path, document = documents.popitem()
        config = as_kind(document, TokenizerConfig, path)
        self.added_tokens = config.added_tokens_decoder or {}
        listed = config.chat_template
        self.templates = (
            {entry.name: entry.template for entry in listed}
            if isinstance(listed, list)
            else {"default": listed or ""}
        )
