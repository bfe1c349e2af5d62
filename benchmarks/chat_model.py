# SPDX-License-Identifier: Apache-2.0
"""A model with no weights that can chat: its tokenizer spells any text, so a grammar can hold it to JSON."""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_END, _SPACE = "<|end|>", "\u0120"  # as a byte-level vocabulary writes one
_TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}{{ message.role }}: {{ message.content or "" }}
{%- for call in message.tool_calls or [] %} {{ call.function.name }}{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}"""


def _words() -> Iterator[str]:
    """Each is one letter longer than an earlier one."""
    for length in itertools.count(1):
        for letters in map("".join, itertools.product(string.ascii_lowercase, repeat=length)):
            yield from [_SPACE + letters, letters][: min(2, length)]


def write_chat_model(config: dict[str, Any], folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = list(itertools.islice(_words(), config["vocab_size"] - len(alphabet) - 1))
    tokens = [*alphabet, *words]
    tokens.insert(config["eos_token_id"], _END)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens([AddedToken(_END, special=True)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(config))
