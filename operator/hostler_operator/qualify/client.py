# SPDX-License-Identifier: Apache-2.0
"""The client that the gates use: it finds what a server can do, and sends greedy requests to it."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from hostler_api.metrics import PLAIN_MARK
from hostler_api.qualification_settings import QualificationSettings
from hostler_api.reports import EngineReport
from hostler_operator.parsing.limits import MAX_BYTES
from hostler_operator.qualify.responses import Completion, ModelList, ResponseModel, TokenizeResponse
from hostler_operator.qualify.transport import (
    BusyError,
    FaultError,
    InterruptionError,
    Transport,
    UnsupportedError,
)

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Response = TypeVar("Response", bound=ResponseModel)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
THINKING_TOKENS = 1024
MAX_CONCURRENCY = 8
_TOKEN_COUNT = re.compile(r'"count"\s*:\s*([0-9]{1,12})\b')  # The tokens beside it are too many to parse.
# A strict server refuses fields beyond OpenAI's that it does not know, and is then asked without them.
_EXTENSION_FIELDS = {
    "cache_salt": "probe",
    "chat_template_kwargs": {},
    "ignore_eos": False,
    "return_token_ids": False,
}


def user_turn(text: str) -> list[dict[str, Any]]:
    """Returns a conversation of one message from the user."""
    return [{"role": "user", "content": text}]


class ModelClient:
    """One run's client. Its random cache salt keeps other traffic out of the prefix cache that it sees."""

    def __init__(self, transport: Transport, settings: QualificationSettings) -> None:
        self.transport = transport
        self.settings = settings
        self.model_names = list(transport.endpoint.names)
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self._cache_salt = secrets.token_hex(16)
        # `probe` finds the rest.
        self.listed_models: list[str] = []
        self.max_model_len: int | None = None
        self.report: EngineReport | None = None  # Only Hostler's engine has one.
        self.supports_chat = True
        self.always_thinks = False
        self._refused_fields: set[str] = set()

    async def probe(self) -> None:
        """Finds what the server offers. A wrong answer is left for a gate to meet, and so to be named for."""
        with suppress(UnsupportedError, FaultError):
            cards = ModelList.parse(await self.transport.json("/v1/models")).data
            self.listed_models = [card.id for card in cards]
            self.model_names = self.model_names or self.listed_models[:16]
            lengths = (card.max_model_len for card in cards if card.id in self.model_names[:1])
            self.max_model_len = next(lengths, None)
        if not self.model_names:
            raise InterruptionError("/v1/models lists no model; check the address, or name the model")
        with suppress(UnsupportedError, FaultError, ValidationError):
            self.report = EngineReport.model_validate(await self.transport.json("/hostler/report"))
        with suppress(FaultError):
            self.supports_chat = await self._try_chat(_EXTENSION_FIELDS) or await self._find_refused_fields()

    async def chat(
        self, messages: list[dict[str, Any]], answer_tokens: int, *, think: bool = False, **fields: Any
    ) -> Completion:
        return await self.send(CHAT, self.chat_fields(messages, answer_tokens, think=think) | fields)

    async def complete(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> Completion:
        return await self.send(COMPLETIONS, {"prompt": prompt, "max_tokens": max_tokens} | fields)

    async def send(self, path: str, fields: dict[str, Any], mark: str = PLAIN_MARK) -> Completion:
        """Asks for one completion, and counts its tokens."""
        reply = Completion.parse(await self.transport.json(path, self.request_body(fields), mark=mark))
        self.prompt_tokens += reply.prompt_tokens
        self.completion_tokens += reply.usage.completion_tokens if reply.usage else 0
        return reply

    async def tokenize(self, fields: dict[str, Any]) -> list[int]:
        """Returns the token ids of a short `prompt`, or of `messages`."""
        return (await self.call_extension("/tokenize", fields, TokenizeResponse)).tokens

    async def count_tokens(self, fields: dict[str, Any]) -> int:
        """Counts the tokens of a `prompt` or of `messages`, which may be long."""
        text = await self.transport.text("/tokenize", self.request_body(fields), max_bytes=MAX_BYTES)
        if count := _TOKEN_COUNT.search(text):
            return int(count[1])
        raise FaultError("/tokenize gave no count")

    async def call_extension(self, path: str, fields: dict[str, Any], model: type[Response]) -> Response:
        """Calls a route that OpenAI does not define. Other servers may answer in another form than vLLM."""
        answer = await self.transport.json(path, self.request_body(fields))
        try:
            return model.parse(answer)
        except FaultError:
            if self.report is not None:
                raise
            raise UnsupportedError(f"{path} does not answer as vLLM's does") from None

    def chat_fields(
        self, messages: list[dict[str, Any]], answer_tokens: int, *, think: bool = False
    ) -> dict[str, Any]:
        """Returns a chat request's fields. A model that thinks gets room for that beside its answer."""
        max_tokens = answer_tokens
        if think or self.always_thinks:
            max_tokens += min(THINKING_TOKENS, (self.max_model_len or 2 * THINKING_TOKENS) // 2)
        switches = {"enable_thinking": think, "thinking": think}  # Families differ in the name.
        return {"messages": messages, "max_tokens": max_tokens, "chat_template_kwargs": switches}

    def request_body(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Adds what every request carries, and drops the fields that this server refuses."""
        body = {"model": self.model_names[0], "temperature": 0, "cache_salt": self._cache_salt} | fields
        return {name: value for name, value in body.items() if name not in self._refused_fields}

    def safe_concurrency(self, sequence_tokens: int) -> int:
        """Returns how many sequences of this length can run at once with no preemption and no 429."""
        if self.report is None:
            return MAX_CONCURRENCY
        capacity = self.report.capacity
        if self.always_thinks:
            sequence_tokens += THINKING_TOKENS
        blocks_per_sequence = -(-sequence_tokens // capacity.block_size)
        return max(1, min(MAX_CONCURRENCY, capacity.max_sequences, capacity.blocks // blocks_per_sequence))

    async def _try_chat(self, fields: dict[str, Any]) -> bool:
        """Returns whether the server accepts a chat with these fields."""
        try:
            reply = await self.send(CHAT, fields | self.chat_fields(user_turn("Hello"), 3))
        except UnsupportedError:
            return False
        self.always_thinks = reply.has_reasoning
        return True

    async def _find_refused_fields(self) -> bool:
        """Tries the extension fields one by one. Returns whether the server accepts a chat at all."""
        self._refused_fields = set(_EXTENSION_FIELDS)
        if self.report is not None or not await self._try_chat({}):
            self._refused_fields.clear()  # It is chat itself that the server refuses.
            return False
        for name, value in _EXTENSION_FIELDS.items():
            self._refused_fields.remove(name)
            if not await self._try_chat({name: value}):
                self._refused_fields.add(name)
        return True


async def map_concurrently(
    work: Callable[[Argument], Awaitable[Result]], arguments: Iterable[Argument], concurrency: int
) -> list[Result]:
    """Returns the results in order. The first error cancels the rest, and is raised as it is."""
    semaphore = asyncio.Semaphore(concurrency)

    async def run_one(argument: Argument) -> Result:
        nonlocal concurrency
        while True:
            await semaphore.acquire()
            try:
                result = await work(argument)
            except BusyError:
                if concurrency == 1:
                    raise
                # This permit is never released, so a server with a short queue gets fewer requests at once.
                concurrency -= 1
            else:
                semaphore.release()
                return result

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_one(argument)) for argument in arguments]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
