# SPDX-License-Identifier: Apache-2.0
"""Checks a request's options against the model, and makes the job."""

import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec import ValidationError, convert

from hostler_api.reports import Capacity
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.server import limits
from hostler_engine.server.apis.options import UNSUPPORTED, Options
from hostler_engine.server.errors import invalid
from hostler_engine.server.grammars import GrammarBuilder
from hostler_engine.server.job import AskedGrammar, Job, Prompt
from hostler_engine.server.json_bounds import check_size
from hostler_engine.server.model import ServedModel
from hostler_engine.server.parsing.arguments import strict_json
from hostler_engine.server.parsing.output import OutputParser
from hostler_engine.server.service import Service

_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_MODEL_MAY_SET = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def make_job(
    options: Options,
    service: Service,
    prompts: Sequence[Prompt],
    *,
    logprobs: int | None,
    prompt_logprobs: int | None,
    grammar: AskedGrammar | None,
    hidden: Collection[int],
    new_parser: Callable[[], OutputParser] | None = None,
) -> Job:
    """`hidden` are the tokens that `skip_special_tokens` keeps out of the text."""
    model, capacity = service.loaded()
    for field, remedy in UNSUPPORTED.items():
        if getattr(options, field):
            raise invalid(field, f"{field} is not supported. {remedy}")
    if options.best_of not in (None, options.n or 1):
        raise invalid("best_of", "best_of is not supported. Ask for n choices with logprobs, and pick one.")
    if (options.min_tokens or 0) > (room := min(prompt.max_tokens for prompt in prompts)):
        raise invalid("min_tokens", f"min_tokens is {options.min_tokens}, but only {room} may be generated.")
    check_work(sum(len(prompt.tokens) for prompt in prompts) * (options.n or 1), prompt_logprobs)
    stop = [
        text for text in ([options.stop] if isinstance(options.stop, str) else options.stop or []) if text
    ]
    if stop:
        model.chat("stop")

    tokenizer = model.tokenizer
    skipped = () if options.skip_special_tokens is False else hidden
    return Job(
        prompts=prompts,
        n=options.n or 1,
        sampling=_sampling(options, model, capacity, logprobs, prompt_logprobs),
        priority=options.priority or 0,
        cache_salt=options.cache_salt or "",
        grammar=grammar,
        stop=stop,
        keep_stop=bool(options.include_stop_str_in_output),
        eos_tokens=model.eos_tokens,
        token_bytes=lambda token: (
            b"" if tokenizer is None or token in skipped else tokenizer.token_bytes(token)
        ),
        new_parser=new_parser,
    )


def asks_for_format(options: Options) -> bool:
    plain = options.response_format is None or options.response_format.type == "text"
    return not plain or options.structured_outputs is not None


def allow_format(options: Options, builder: GrammarBuilder) -> None:
    """Adds the request's `response_format` or `structured_outputs`, if it has one."""
    wanted, outputs = options.response_format, options.structured_outputs
    if wanted is not None and wanted.type != "text":
        if outputs is not None:
            raise invalid("structured_outputs", "Give response_format or structured_outputs, not both.")
        schema = wanted.json_schema.schema if wanted.json_schema else None
        builder.allow_json({"type": "object"} if wanted.type == "json_object" else schema, "response_format")
    elif outputs is not None:
        given = [outputs.json, outputs.json_object or None, outputs.regex, outputs.choice]
        if sum(value is not None for value in given) != 1:
            raise invalid(
                "structured_outputs", "structured_outputs takes one of json, json_object, regex, choice."
            )
        if outputs.regex is not None:
            builder.allow_regex(outputs.regex, "structured_outputs.regex")
        elif outputs.choice is not None:
            builder.allow_one_of(outputs.choice, "structured_outputs.choice")
        else:
            builder.allow_json(_schema(outputs.json), "structured_outputs.json")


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


def _schema(given: dict[str, Any] | str | None) -> Any:
    if not isinstance(given, str):
        return {"type": "object"} if given is None else given
    check_size([given.encode()], "structured_outputs.json")
    try:
        return strict_json(given)
    except ValueError as error:
        raise invalid("structured_outputs.json", f"structured_outputs.json is not JSON: {error}.") from None


def _sampling(
    options: Options,
    model: ServedModel,
    capacity: Capacity,
    logprobs: int | None,
    prompt_logprobs: int | None,
) -> Sampling:
    defaults = model_defaults(model)

    def setting(name: str, neutral: float) -> Any:
        return next(
            value for value in (getattr(options, name), getattr(defaults, name), neutral) if value is not None
        )

    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in options.logit_bias or {}):
        raise invalid("logit_bias", "The keys of logit_bias must be token ids.")
    bias = {int(key): value for key, value in (options.logit_bias or {}).items()}
    check_tokens(bias, capacity, "logit_bias")
    check_tokens(options.stop_token_ids or (), capacity, "stop_token_ids")
    eos = (
        ()
        if options.ignore_eos
        else (token for token in model.eos_tokens if 0 <= token < capacity.vocab_size)
    )
    temperature, top_k, top_p = setting("temperature", 1.0), setting("top_k", 0), setting("top_p", 1.0)
    greedy = temperature < _GREEDY_BELOW or top_p == 0
    return Sampling(
        temperature=0.0 if greedy else temperature,
        top_k=top_k if 0 < top_k < capacity.vocab_size and not greedy else 0,
        top_p=1.0 if greedy else top_p,
        min_p=0.0 if greedy else setting("min_p", 0.0),
        seed=secrets.randbits(63) if options.seed is None else options.seed,
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        repetition_penalty=setting("repetition_penalty", 1.0),
        logit_bias=bias,
        min_tokens=options.min_tokens or 0,
        stop_tokens=tuple(sorted({*eos, *(options.stop_token_ids or ())})),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )


def model_defaults(model: ServedModel) -> Options:
    """What `generation_config.json` recommends, unless a request could not say so either."""
    try:
        return convert({name: model.sampling_defaults.get(name) for name in _MODEL_MAY_SET}, Options)
    except ValidationError:
        return Options()
