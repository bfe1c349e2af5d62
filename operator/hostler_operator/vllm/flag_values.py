# SPDX-License-Identifier: Apache-2.0
"""The kinds of value that vLLM's flags take: how each is read into a manifest, and written for vLLM."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from pydantic.alias_generators import to_camel, to_snake

from hostler_api.engine_settings import Speculation
from hostler_api.server_settings import GenerationOverrides
from hostler_operator.parsing.json_loader import load_json
from hostler_operator.parsing.limits import read_bytes

_COUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt]?)|(\d{1,20})([KMGT])")


@dataclass(frozen=True)
class Partly:
    """What a reader returns when it leaves out some keys of an object."""

    value: Any
    ignored_keys: list[str]


@dataclass(frozen=True)
class Kind:
    metavar: str
    read: Callable[[Any], Any] = str
    """Returns the field's value, or None to unset it. Raises ValueError with words that follow the flag."""
    write: Callable[[Any], str] = str
    form: Literal["none", "word", "words", "object"] = "word"
    """What follows the flag. An object is JSON, or is built from dotted flags."""


def read_count(text: str) -> int:
    """Reads a whole number. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(text.strip())
    if match is None or ("." in text and not match[2]):
        raise ValueError(f"must be a whole number such as 4096, 32k or 32K, and is {text!r:.80}.")
    suffix = match[2] or match[4] or ""
    power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
    return int(Fraction(match[1] or match[3]) * (1024 if suffix.isupper() else 1000) ** power)


def read_json(text: str) -> Any:
    try:
        return load_json(text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error}). Put single quotes around it.") from None


def choice(meanings: Mapping[str, str | None]) -> Kind:
    """Takes vLLM's words and what each means in the manifest. vLLM is given the first word for a meaning."""

    def read(word: str) -> str | None:
        if word not in meanings:
            raise ValueError(f"cannot be {word!r:.80} here. Use one of: {', '.join(meanings)}.")
        return meanings[word]

    def write(meaning: str) -> str:
        return next(word for word in meanings if meanings[word] == meaning)

    return Kind("|".join(map(write, dict.fromkeys(filter(None, meanings.values())))), read, write)


def _read_length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else read_count(text)


def _read_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"must be a number, and is {text!r:.80}.")


def _read_dram_tier(text: str) -> dict[str, str] | None:
    gibibytes = _read_number(text)
    return {"size": f"{gibibytes:g}Gi"} if gibibytes else None


def _read_object(given: dict[str, Any]) -> dict[str, Any]:
    for key, value in given.items():
        if value is None:
            remedy = "Write false, 0 or {} instead, or change the model's file."
            raise ValueError(f"sets {key!r:.80} to null, which a manifest cannot hold. {remedy}")
        if isinstance(value, dict):
            _read_object(value)
    return given


def _read_template(text: str) -> str:
    """Takes a file's path or the template itself, as vLLM does."""
    if "{" in text and not os.path.exists(text):  # noqa: PTH110 - Path would raise for a long name.
        return text
    try:
        return read_bytes(Path(text)).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise ValueError(f"names {text}, which is not UTF-8. Save it in that encoding.") from None


def _read_otlp_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@]+/\S+", text):  # vLLM's default protocol is gRPC, with no path.
        example = "http://localhost:4318/v1/traces"
        raise ValueError(f"must be a collector's URL for OTLP over HTTP, with no password, as in {example}.")
    return text


def _read_generation(given: dict[str, Any]) -> Partly:
    known = GenerationOverrides.model_fields
    fields = {to_camel(key): value for key, value in _read_object(given).items() if key in known}
    return Partly(fields, [key for key in given if key not in known])


def _write_generation(fields: dict[str, Any]) -> str:
    return json.dumps({to_snake(key): value for key, value in fields.items() if value is not None})


def _read_speculation(given: dict[str, Any]) -> Partly:
    method = str(given.get("method") or given.get("model") or "").lower()
    if method == "none":
        return Partly({"method": "None"}, [key for key in given if key != "method"])
    is_mtp = method == "mtp" or method.endswith("_mtp")
    if not (is_mtp or method in ("ngram", "ngram_gpu")) or given.get("model") not in (None, method):
        remedy = "Use the method mtp, for a checkpoint with a draft layer, or ngram."
        raise ValueError(f"must name a method that needs no other model. {remedy}")
    fields = {"method": "MTP" if is_mtp else "NGram", "depth": given.get("num_speculative_tokens")}
    return Partly(fields, [key for key in given if key not in ("method", "model", "num_speculative_tokens")])


def _write_speculation(fields: dict[str, Any]) -> str:
    speculation = Speculation.model_validate(fields)
    return json.dumps({"method": speculation.method.lower(), "num_speculative_tokens": speculation.depth})


NOTHING = Kind("", form="none")
TEXT = Kind("TEXT")
NAMES = Kind("NAME...", list, form="words")
COUNT = Kind("N", read_count)
LENGTH = Kind("N|auto", _read_length)
NUMBER = Kind("NUMBER", _read_number)
DRAM_TIER = Kind("GiB", _read_dram_tier)
TEMPLATE = Kind("FILE|TEXT", _read_template)
OTLP_URL = Kind("URL", _read_otlp_url)
LIST = Kind("JSON", read_json, json.dumps)
OBJECT = Kind("JSON", _read_object, json.dumps, form="object")
GENERATION = Kind("JSON", _read_generation, _write_generation, form="object")
SPECULATION = Kind("JSON", _read_speculation, _write_speculation, form="object")
