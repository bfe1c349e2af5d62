# SPDX-License-Identifier: Apache-2.0
"""Checks a request's options against the model, and makes the job."""

from collections.abc import Callable, Collection, Sequence

from hostler_engine.server.apis.bounds import check_work
from hostler_engine.server.apis.options import UNSUPPORTED, Options
from hostler_engine.server.apis.sampling import choose_sampling
from hostler_engine.server.errors import invalid
from hostler_engine.server.job import AskedGrammar, Job, Prompt
from hostler_engine.server.parsing.output import OutputParser
from hostler_engine.server.service import Service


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
        sampling=choose_sampling(options, model, capacity, logprobs, prompt_logprobs),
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
