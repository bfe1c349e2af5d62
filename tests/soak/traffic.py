# SPDX-License-Identifier: Apache-2.0
"""Clients that keep sending, and the record of how each request ended."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import openai

from tests.soak.workload import WrongAnswerError

HANG_SECONDS = 90
"""A request that gets no byte for this long has hung."""


@dataclass(frozen=True)
class Result:
    began: float
    ended: float
    outcome: str
    """right, error, wrong or hung."""
    detail: str


class Traffic:
    def __init__(self, client, model, workload, seed, *, clients, pause):
        self.results = []
        self._client = client.with_options(timeout=httpx.Timeout(HANG_SECONDS, connect=5))
        self._model, self._workload, self._pause = model, workload, pause
        self._dice = [random.Random(f"{seed} {model} {number}") for number in range(clients)]
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(clients)

    def __enter__(self):
        self._clients = [self._pool.submit(self._repeat, dice) for dice in self._dice]
        return self

    def __exit__(self, *_):
        self._done.set()
        for client in self._clients:
            client.result()

    def count(self, since=0):
        return Counter(result.outcome for result in self.results if result.ended >= since)

    def having(self, *outcomes, since=0):
        return [result for result in self.results if result.outcome in outcomes and result.ended >= since]

    def outage(self, since, run=4):
        """Seconds to the first right answer after the last failure. None until `run` have followed it."""
        failed = [item.ended for item in self.having("error", "wrong", "hung", since=since)]
        last = max([since, *failed])
        right = [item.ended for item in self.having("right") if item.began >= last]
        if len(right) < run:
            return None
        return min(right) - since if failed else 0

    def _repeat(self, dice):
        while not self._done.wait(dice.uniform(0, 2 * self._pause)):
            began = time.monotonic()
            outcome, detail = self._send(dice)
            self.results.append(Result(began, time.monotonic(), outcome, detail))

    def _send(self, dice):
        try:
            return "right", self._workload.send(self._client, self._model, dice)
        except WrongAnswerError as error:
            return "wrong", str(error)
        except (openai.APIError, httpx.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIConnectionError) else error
            if isinstance(cause, httpx.ReadTimeout):
                return "hung", repr(cause)
            if isinstance(error, openai.APIStatusError) and error.status_code != 503:
                return "wrong", repr(error)
            return "error", getattr(error, "code", None) or type(cause).__name__
