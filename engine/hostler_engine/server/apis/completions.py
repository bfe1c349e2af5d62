# SPDX-License-Identifier: Apache-2.0
"""`/v1/completions`"""

import codecs
from collections import defaultdict
from typing import Annotated, Any

from msgspec import Meta

from hostler_engine.protocol.sampling import TokenLogprobs
from hostler_engine.server.apis.bounds import check_echo, check_work
from hostler_engine.server.apis.choices import ChoicesFormat, finite
from hostler_engine.server.apis.jobs import make_job
from hostler_engine.server.apis.options import Alternatives, Options, TokenId
from hostler_engine.server.apis.output_format import allow_format, asks_for_format
from hostler_engine.server.apis.prompts import encode_prompt, fit_prompt
from hostler_engine.server.choice import Delta
from hostler_engine.server.errors import invalid
from hostler_engine.server.grammars import GrammarBuilder
from hostler_engine.server.job import Job
from hostler_engine.server.limits import MAX_PROMPTS
from hostler_engine.server.service import Service
from hostler_engine.server.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = _DEFAULT_MAX_TOKENS
    logprobs: Alternatives | None = None


def prepare(request: CompletionRequest, service: Service) -> tuple[Job, "CompletionFormat"]:
    name = service.served_name(request.model)
    model, capacity = service.loaded()
    if request.max_tokens == 0 and not request.echo and request.prompt_logprobs is None:
        raise invalid("max_tokens", "max_tokens must be at least 1, unless echo or prompt_logprobs is set.")

    prompts, echoes, all_tokens, echoed = [], [], 0, 0
    for given in _split(request.prompt):
        if isinstance(given, str):
            special = request.add_special_tokens is not False
            tokenizer = model.chat("prompt").tokenizer
            tokens = encode_prompt(
                given, tokenizer, capacity.max_model_len, "prompt", add_special_tokens=special
            )
        else:
            tokens = given
        prompts.append(fit_prompt(tokens, request.max_tokens, capacity, "prompt"))
        check_work(all_tokens := all_tokens + len(tokens))  # before the next is tokenized
        if request.echo:
            echoes.append(
                given if isinstance(given, str) else model.tokenizer.decode(given) if model.tokenizer else ""
            )
            check_echo(echoed := echoed + len(echoes[-1]), request)

    grammar = None
    if asks_for_format(request):
        builder = GrammarBuilder(model.chat("structured output").tokenizer)
        allow_format(request, builder)
        grammar = builder.build("off")
    wanted = [request.prompt_logprobs, request.logprobs if request.echo else None]
    job = make_job(
        request,
        service,
        prompts,
        logprobs=request.logprobs,
        prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        grammar=grammar,
        hidden=model.tokenizer.special if model.tokenizer else (),
    )
    return job, CompletionFormat(request, model.tokenizer, name, echoes)


def _split(prompt: str | list[Any]) -> list[str | list[int]]:
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else set()
    if kinds <= {int}:
        return [prompt]
    if int in kinds:
        raise invalid("prompt", "prompt must be a text, a list of token ids, or a list of either.")
    if len(prompt) > MAX_PROMPTS:
        raise invalid("prompt", f"A request takes at most {MAX_PROMPTS} prompts.")
    return list(prompt)


class CompletionFormat(ChoicesFormat):
    def __init__(
        self, request: CompletionRequest, tokenizer: Tokenizer | None, model: str, echoes: list[str]
    ) -> None:
        super().__init__(request, tokenizer, model, "cmpl-", "text_completion")
        self._request = request
        self._echoes = echoes
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _body(self, delta: Delta) -> dict[str, Any]:
        echoes = delta.first and self._request.echo
        text = "".join([part.text for part in delta.parts])
        if echoes:
            text = self._echoes[delta.choice.index // (self._request.n or 1)] + text
        if self._request.logprobs is None:
            return {"text": text, "logprobs": None}

        tokens = [*delta.choice.prompt.tokens, *delta.tokens] if echoes else delta.tokens
        entries = [None, *delta.choice.prompt_logprobs, *delta.logprobs] if echoes else [*delta.logprobs]
        offsets = self._offsets[delta.choice.index]
        logprobs = {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [entry and finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": [offsets.advance(self._bytes(token)) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*entry.top[: self._request.logprobs], (entry.token, entry.logprob)]:
            top.setdefault(self._name(token), finite(logprob))
        return top

    def _place_prompt(self, fields: dict[str, Any], answer: dict[str, Any], choice: dict[str, Any]) -> None:
        choice.update(fields)


class _Offsets:
    """Where each token starts in the text, in characters."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._next = 0

    def advance(self, token: bytes) -> int:
        start = self._next
        self._next += len(self._utf8.decode(token))
        return start
