# SPDX-License-Identifier: Apache-2.0
"""Loads a model's tokenizer once, with `transformers`, into a value that every process can use.

The server and the core both build their tokenizers from that value, so they agree on every token, also on
those that only `tokenizer_config.json` lists.

The class is `PreTrainedTokenizerFast`, which runs `tokenizer.json` as it was published and never imports code
from the model's folder. `AutoTokenizer` may choose a family's class that rebuilds the pipeline: for SmolLM2
it drops the pre-tokenizer for digits, which changes the ids of indented numbers. Only a folder with no
`tokenizer.json` needs that class.
"""

import codecs
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from hostler_api.errors import HostlerError
from hostler_api.garbage import gc_paused
from hostler_api.reasons import Reason
from hostler_engine.model_files import as_kind, check_is_fetched, read_json, read_text
from hostler_engine.subprocesses import environment_without_key, module_command

_MAX_TOKEN_ID = 2**22 - 1  # Lookup tables are as long as the highest id.
_VOCABULARIES = ("tokenizer.json", "tiktoken.model", "vocab.json", "tokenizer.model")  # The first one counts.
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)


class SerializedTokenizer(msgspec.Struct, frozen=True, tag=True):
    tokenizer_json: str
    """The whole `tokenizers.Tokenizer`, with every added token, and with no padding or truncation."""
    special_tokens_map: dict[str, str]
    """The tokens that a chat template may name, such as `eos_token`."""
    chat_templates: dict[str, str]
    """The templates by name. The usual one is `default`."""


class _Failure(msgspec.Struct, tag=True):
    reason: Reason
    message: str


def find_vocabulary(model_dir: Path) -> Path | None:
    return next((path for name in _VOCABULARIES if (path := model_dir / name).exists()), None)


def load_tokenizer_in_subprocess(model_dir: Path) -> SerializedTokenizer | None:
    """Runs `load_tokenizer` in a short-lived child, so that the caller imports no `transformers` or torch.

    Returns None for a model that has no tokenizer.
    """
    if find_vocabulary(model_dir) is None:
        return None
    child = subprocess.run(
        [*module_command(__name__), model_dir],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment_without_key() | {"TRANSFORMERS_VERBOSITY": "error"},
        process_group=0,
    )
    # The supervisor reaps every child, so the exit status may be lost. The result is the last line printed.
    last_line = child.stdout.rpartition(b"\n")[2]
    try:
        result: SerializedTokenizer | _Failure = msgspec.json.decode(
            last_line, type=SerializedTokenizer | _Failure
        )
    except msgspec.DecodeError:
        message = f"The process that loads the tokenizer of {model_dir} died. The log has the details."
        raise HostlerError(Reason.ENGINE_CRASHED, message) from None
    if isinstance(result, _Failure):
        raise HostlerError(result.reason, result.message)
    return result


def load_tokenizer(model_dir: Path) -> SerializedTokenizer:
    """Loads the tokenizer in this process. A `HostlerError` names the file that is damaged."""
    config_file = model_dir / "tokenizer_config.json"
    # The errors of transformers name no file, so each file is first read by itself.
    read_json(config_file)
    read_json(model_dir / "special_tokens_map.json")
    read_text(model_dir / "chat_template.jinja")
    vocabulary = find_vocabulary(model_dir) or model_dir / "tokenizer.json"
    with _clean_copy(model_dir, vocabulary) as folder:
        is_converted = vocabulary.name in ("vocab.json", "tokenizer.model")
        loaded = _convert(vocabulary, folder) if is_converted else _load_as_published(vocabulary, folder)

    with _blaming(config_file):
        backend = loaded.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        _check_usable(backend)
    templates = loaded.chat_template or {}
    if isinstance(templates, str):
        templates = {"default": templates}
    return SerializedTokenizer(
        tokenizer_json=backend.to_str(),
        special_tokens_map=as_kind(loaded.special_tokens_map, dict[str, str], config_file),
        chat_templates=as_kind(templates, dict[str, str], config_file),
    )


def _load_as_published(vocabulary: Path, folder: Path) -> Any:
    from transformers import PreTrainedTokenizerFast  # This takes a second, and more with torch.

    config_file = vocabulary.with_name("tokenizer_config.json")
    if vocabulary.name == "tiktoken.model":
        from hostler_engine.tiktoken_vocabulary import kimi_tokenizer

        config = read_json(config_file)
        with _blaming(vocabulary):
            kimi_tokenizer(vocabulary, config).save(str(folder / "tokenizer.json"))
    with _blaming(vocabulary):
        _check_usable(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
    with _blaming(config_file):
        return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)


def _convert(vocabulary: Path, folder: Path) -> Any:
    """Has the family's class build a pipeline around a vocabulary, which does not say how to split text."""
    from transformers import AutoTokenizer

    for name in ("tokenizer_config.json", "config.json"):
        _check_names_a_tokenizer(vocabulary.with_name(name))
    if vocabulary.name == "vocab.json":
        check_is_fetched(vocabulary.with_name("merges.txt"))
    with _blaming(vocabulary):
        if vocabulary.name == "vocab.json" and not (folder / "merges.txt").exists():
            raise ValueError("merges.txt is not beside it")
        loaded: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        # A class that looks for other files than these starts with no vocabulary.
        if not loaded.is_fast or loaded.decode(loaded.encode("a", add_special_tokens=False)).strip() != "a":
            raise ValueError(f"the class {type(loaded).__name__} makes no usable tokenizer of it")
    return loaded


def _check_names_a_tokenizer(config_file: Path) -> None:
    """`AutoTokenizer` would call any loader of `transformers` by that name, free to run a model's code."""
    from transformers import PreTrainedTokenizerBase
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    name = read_json(config_file).get("tokenizer_class")
    with _blaming(config_file):
        named = tokenizer_class_from_name(name) if name else None
        if named and not (isinstance(named, type) and issubclass(named, PreTrainedTokenizerBase)):
            raise ValueError(f"its tokenizer_class {name!r} is no tokenizer")


@contextlib.contextmanager
def _clean_copy(model_dir: Path, vocabulary: Path) -> Iterator[Path]:
    """Yields the folder, or a copy with one vocabulary and no byte order marks, which would be refused."""
    patterns = [pattern for pattern in TOKENIZER_FILES if pattern not in _VOCABULARIES]
    if vocabulary.name != "tiktoken.model":  # We read that one ourselves.
        patterns += [vocabulary.name, "config.json"]
    paths = [path for pattern in patterns for path in model_dir.glob(pattern) if path.is_file()]
    if vocabulary.name == "tokenizer.json" and not any(map(_has_byte_order_mark, paths)):
        yield model_dir
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            copy = folder / path.relative_to(model_dir)
            copy.parent.mkdir(exist_ok=True)
            if _has_byte_order_mark(path):
                copy.write_text(read_text(path) or "", "utf-8")
            else:
                copy.symlink_to(path.absolute())
        yield Path(folder)


def _has_byte_order_mark(path: Path) -> bool:
    with _blaming(path), path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _check_usable(backend: tokenizers.Tokenizer) -> None:
    highest_id = max(backend.get_vocab().values(), default=0)
    if highest_id > _MAX_TOKEN_ID:
        raise ValueError(f"it has the token id {highest_id}")
    backend.encode("")  # A damaged post-processor panics at its first use.


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in `tokenizers` is not an `Exception`.
        check_is_fetched(path)
        message = f"Cannot load {path}: {error}. Download the model again."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message) from None


@gc_paused()
def _main(model_dir: Path) -> None:
    # transformers takes this to mean that torch is not installed, and so spares seconds of imports.
    sys.modules["torch"] = None  # type: ignore[assignment]
    result: SerializedTokenizer | _Failure
    try:
        result = load_tokenizer(model_dir)
    except HostlerError as error:
        result = _Failure(error.reason, error.message.encode(errors="replace").decode())
    print(flush=True)  # This ends any line that an import has printed.
    sys.stdout.buffer.write(msgspec.json.encode(result))
    sys.stdout.buffer.flush()
    os._exit(0)  # The start would otherwise wait while the interpreter unloads its modules.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
