# SPDX-License-Identifier: Apache-2.0
"""Fits a prompt to the engine's context."""

from hostler_api.reports import Capacity
from hostler_engine.server.apis.bounds import check_tokens
from hostler_engine.server.errors import ApiError, invalid
from hostler_engine.server.job import Prompt
from hostler_engine.server.limits import MAX_COUNTED_TOKENS, MAX_PROMPT_BYTES
from hostler_engine.server.text.tokenizer import Tokenizer


def encode_prompt(
    text: str, tokenizer: Tokenizer, limit: int, param: str, *, add_special_tokens: bool
) -> list[int]:
    if len(text) > MAX_PROMPT_BYTES or len(text.encode()) > MAX_PROMPT_BYTES:
        raise _too_long(param, f"The prompt is too long: it is over {MAX_PROMPT_BYTES // 2**20} MiB.", limit)
    if tokenizer.surely_exceeds(text, limit):
        raise _too_long(param, f"The prompt is too long: it has over {limit} tokens.", limit)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def count_prompt(
    text: str, tokenizer: Tokenizer, capacity: Capacity, param: str, *, add_special_tokens: bool
) -> list[int]:
    """The tokens, also when they would not fit: clients count them to learn how much to cut."""
    limit = max(MAX_COUNTED_TOKENS, capacity.max_model_len)
    tokens = encode_prompt(text, tokenizer, limit, param, add_special_tokens=add_special_tokens)
    if len(tokens) > limit:
        raise _too_long(param, f"The prompt is too long: it has over {limit} tokens.", capacity.max_model_len)
    return tokens


def fit_prompt(
    tokens: list[int], max_tokens: int | None, capacity: Capacity, param: str, *, may_shorten: bool = False
) -> Prompt:
    """Without `max_tokens`, or with too many where it may shorten them, the output gets the room left."""
    limit = capacity.max_model_len
    room = limit - len(tokens)
    if not tokens:
        raise invalid(param, "The prompt is empty.")
    if room < 1:  # agents look for these words, and then compact their history
        raise _too_long(param, f"The prompt is too long: {len(tokens)} tokens > {limit - 1} maximum.", limit)
    if max_tokens is not None and max_tokens > room and not may_shorten:
        raise _too_long(param, f"You asked for {max_tokens} tokens after a prompt of {len(tokens)}.", limit)
    check_tokens(tokens, capacity, param)
    return Prompt(tokens, room if max_tokens is None else min(max_tokens, room))


def _too_long(param: str, cause: str, limit: int) -> ApiError:
    message = f"{cause} This model's maximum context length is {limit} tokens, prompt and output together."
    return ApiError(400, message, param=param, code="context_length_exceeded")
