# SPDX-License-Identifier: Apache-2.0
"""Refuses token ids that the model lacks, and requests whose choices ask for too much."""

from collections.abc import Collection

from hostler_api.reports import Capacity
from hostler_engine.server import limits
from hostler_engine.server.apis.options import Options
from hostler_engine.server.errors import invalid


def check_tokens(tokens: Collection[int], capacity: Capacity, param: str) -> None:
    if tokens and (highest := max(tokens)) >= capacity.vocab_size:
        raise invalid(
            param, f"{param} has the token id {highest}; the model's ids end at {capacity.vocab_size - 1}."
        )


def check_echo(length: int, options: Options) -> None:
    if length * (options.n or 1) > limits.MAX_ECHO_LENGTH:
        message = f"The choices would echo over {limits.MAX_ECHO_LENGTH} characters. Lower n, or send less."
        raise invalid("echo", message)


def check_work(tokens: int, prompt_logprobs: int | None = None) -> None:
    """`tokens` are those of every choice's prompt."""
    if tokens > limits.MAX_REQUEST_TOKENS:
        raise invalid(
            "n",
            f"The choices have {tokens} prompt tokens together, and {limits.MAX_REQUEST_TOKENS} is the most. "
            "Lower n, or send fewer prompts.",
        )
    if prompt_logprobs is not None and (count := tokens * (1 + prompt_logprobs)) > limits.MAX_PROMPT_LOGPROBS:
        raise invalid(
            "prompt_logprobs",
            f"The prompts would have {count} log-probabilities; the most is {limits.MAX_PROMPT_LOGPROBS}. "
            "Ask for fewer alternatives, or send fewer prompts.",
        )
