# SPDX-License-Identifier: Apache-2.0
"""Streamed requests of every kind, each with the answer that `transformers` gives in FP32."""

import json
import random
from dataclasses import dataclass
from itertools import islice

import pytest

_CLEAR_LEAD = 0.02  # A token that leads by less could lose to rounding.
_TOLERANCE = 0.005
_HALF_A_CHARACTER = "\ufffd"  # The server leaves it out where `max_tokens` cuts one short.
_SCHEMA = {
    "type": "object",
    "properties": {"k": {"enum": ["a", "b"]}},
    "required": ["k"],
    "additionalProperties": False,
}


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Question:
    prompt: list
    """Token ids, or the messages of a chat."""
    logprobs: list
    text: str


class Workload:
    """Prompts share a few long prefixes, and some requests come from a tenant never seen before."""

    exact = True  # an engine in 16 bits is held only to whole answers and to the schema

    def __init__(self, folder, seed, *, prefixes=4, prefix_tokens=70, answer_tokens=8):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._answer_tokens = answer_tokens
        dice = random.Random(seed)
        words = range(20, min(len(self._tokenizer), 2000))
        # Each says its words twice, which gives n-gram drafts something to find.
        starts = [dice.choices(words, k=prefix_tokens // 2) * 2 for _ in range(prefixes)]

        def completion():
            start = dice.choice(starts)
            return self._solve(start + start[: dice.randint(2, 9)])

        def chat():
            content = f"What is {dice.randrange(99)} plus {dice.randrange(99)}?"
            return self._solve([{"role": "user", "content": content}])

        self._completions = list(islice(filter(None, iter(completion, ...)), 2 * prefixes))
        self._chats = list(islice(filter(None, iter(chat, ...)), 3))
        del self._oracle

    def send(self, client, model, dice):
        """Returns the kind of request that it sent. Raises `WrongAnswerError`, or the client's error."""
        (kind,) = dice.choices(["completion", "chat", "json", "abort"], [6, 2, 1, 1])
        salt = str(dice.random()) if dice.random() < 0.15 else "regular"
        options = {"model": model, "stream": True, "temperature": 0, "max_tokens": self._answer_tokens}
        options["extra_body"] = {"cache_salt": salt, "ignore_eos": kind != "json"}
        getattr(self, f"_{kind}")(client, dice, options)
        return kind

    def _completion(self, client, dice, options):
        question = dice.choice(self._completions)
        choices = _whole(client.completions.create(prompt=question.prompt, logprobs=0, **options))
        logprobs = [value for item in choices if item.logprobs for value in item.logprobs.token_logprobs]
        self._compare(question, logprobs, "".join(item.text for item in choices))

    def _chat(self, client, dice, options):
        question = dice.choice(self._chats)
        choices = _whole(client.chat.completions.create(messages=question.prompt, logprobs=True, **options))
        logprobs = [token.logprob for item in choices if item.logprobs for token in item.logprobs.content]
        self._compare(question, logprobs, "".join(item.delta.content or "" for item in choices))

    def _json(self, client, dice, options):
        shape = {"type": "json_schema", "json_schema": {"name": "pick", "schema": _SCHEMA, "strict": True}}
        options = options | {"max_tokens": 64, "response_format": shape}
        choices = _whole(client.chat.completions.create(messages=dice.choice(self._chats).prompt, **options))
        text = "".join(item.delta.content or "" for item in choices)
        if "".join(text.split()) not in [json.dumps({"k": value}, separators=",:") for value in "ab"]:
            raise WrongAnswerError(f"{text!r} breaks the schema")

    def _abort(self, client, dice, options):
        options = options | {"max_tokens": 200}
        with client.completions.create(prompt=dice.choice(self._completions).prompt, **options) as stream:
            next(stream, None)

    def _compare(self, question, logprobs, text):
        same_text = text.rstrip(_HALF_A_CHARACTER) == question.text.rstrip(_HALF_A_CHARACTER)
        agrees = same_text and logprobs == pytest.approx(question.logprobs, abs=_TOLERANCE)
        if len(logprobs) != len(question.logprobs) or (self.exact and not agrees):
            raise WrongAnswerError(f"{text!r} {logprobs}, not {question.text!r} {question.logprobs}")

    def _solve(self, prompt):
        """None where the greedy answer hangs on a near tie."""
        import torch

        ids = prompt
        if isinstance(prompt[0], dict):
            ids = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        tokens, logprobs, cache = [], [], None
        with torch.inference_mode():
            for _ in range(self._answer_tokens):
                step = self._oracle(torch.tensor([tokens[-1:] or ids]), past_key_values=cache)
                best, cache = step.logits[0, -1].log_softmax(-1).topk(2), step.past_key_values
                if best.values[0] - best.values[1] < _CLEAR_LEAD:
                    return None
                tokens.append(int(best.indices[0]))
                logprobs.append(float(best.values[0]))
        return Question(prompt, logprobs, self._tokenizer.decode(tokens, skip_special_tokens=True))


def _whole(stream):
    with stream:
        choices = [choice for chunk in stream for choice in chunk.choices]
    if not any(choice.finish_reason for choice in choices):
        raise WrongAnswerError("the stream ended with neither a finish reason nor an error")
    return choices
