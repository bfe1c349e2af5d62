# SPDX-License-Identifier: Apache-2.0
"""A request of any API, checked and tokenized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hostler_engine.protocol.messages import Grammar
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.server.parsing.output import OutputParser


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    max_tokens: int  # 0 only scores the prompt


@dataclass(frozen=True)
class AskedGrammar:
    for_core: Grammar  # not yet tried
    params: Sequence[str]  # the request's fields that it came from


@dataclass(frozen=True, kw_only=True)
class Job:
    prompts: Sequence[Prompt]
    n: int  # choices for each prompt
    sampling: Sampling
    priority: int
    cache_salt: str
    grammar: AskedGrammar | None
    stop: Sequence[str]
    keep_stop: bool
    eos_tokens: frozenset[int]
    token_bytes: Callable[[int], bytes]
    new_parser: Callable[[], OutputParser] | None
