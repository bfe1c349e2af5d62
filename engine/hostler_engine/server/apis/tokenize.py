# SPDX-License-Identifier: Apache-2.0
"""`/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from hostler_engine.server.apis.bounds import check_tokens
from hostler_engine.server.apis.chat_job import chat_tokens
from hostler_engine.server.apis.chat_request import ChatOptions, Messages
from hostler_engine.server.apis.options import TokenId
from hostler_engine.server.apis.prompts import count_prompt
from hostler_engine.server.errors import invalid
from hostler_engine.server.limits import MAX_COUNTED_TOKENS
from hostler_engine.server.service import Service


class TokenizeRequest(ChatOptions, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_COUNTED_TOKENS)]
    model: str | None = None


def tokenize(request: TokenizeRequest, service: Service) -> dict[str, Any]:
    service.served_name(request.model)
    model, capacity = service.loaded()
    tokenizer = model.chat("prompt").tokenizer
    if request.prompt is not None and request.messages is None:
        special = request.add_special_tokens is not False
        tokens = count_prompt(request.prompt, tokenizer, capacity, "prompt", add_special_tokens=special)
    elif request.messages is not None and request.prompt is None:
        tokens = chat_tokens(request.messages, request, service)
    else:
        raise invalid("prompt", "Give either prompt or messages.")
    pieces = [tokenizer.piece(token) for token in tokens] if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": capacity.max_model_len,
        "tokens": tokens,
        "token_strs": pieces,
    }


def detokenize(request: DetokenizeRequest, service: Service) -> dict[str, Any]:
    service.served_name(request.model)
    model, capacity = service.loaded()
    check_tokens(request.tokens, capacity, "tokens")
    return {"prompt": model.chat("tokens").tokenizer.decode(request.tokens)}
