# SPDX-License-Identifier: Apache-2.0
"""From a request's options and the model's defaults to how it is sampled."""

import secrets
from typing import Any

from msgspec import ValidationError, convert

from hostler_api.reports import Capacity
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.server.apis.bounds import check_tokens
from hostler_engine.server.apis.options import Options
from hostler_engine.server.errors import invalid
from hostler_engine.server.model import ServedModel

_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_MODEL_MAY_SET = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def choose_sampling(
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
