# SPDX-License-Identifier: Apache-2.0
"""The prefill and decode rows."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cases import Case, Workload
from benchmarks.client import BenchmarkError, Client, Completion

LEAD_TOKENS = 8  # decoded before the clock starts
ROW_SECONDS = 8  # no repeat starts after this long


def fresh_prompt(case: Case, length: int) -> list[int]:
    """Unseeded, so that not even a server that was measured before has a prefix of it."""
    return random.choices(range(case.config["vocab_size"]), k=length)


def measure(client: Client, case: Case, workload: Workload) -> list[float]:
    """Tokens a second, for each repeat."""
    runs: list[float] = []
    deadline = time.monotonic() + ROW_SECONDS
    tokens = LEAD_TOKENS + workload.steps if workload.steps else 1
    with ThreadPoolExecutor(workload.sequences) as threads:
        while len(runs) < workload.repeats and time.monotonic() < deadline:
            prompts = [fresh_prompt(case, workload.prompt) for _ in range(workload.sequences)]
            completions = list(threads.map(client.complete, prompts, [tokens] * len(prompts)))
            if any(completion.cached_tokens > workload.prompt / 100 for completion in completions):
                raise BenchmarkError("a fresh prompt hit the prefix cache")
            if workload.steps:
                runs.append(decode_rate(completions))
            else:
                runs.append(workload.prompt / completions[0].first_token_seconds)
    return runs


def decode_rate(completions: list[Completion]) -> float:
    """The streams' summed speed while all of them decode, which leaves out every prefill."""
    begin = max(next(at for at, count in each.progress if count >= LEAD_TOKENS) for each in completions)
    end = min(each.progress[-1][0] for each in completions)
    rate = 0.0
    for each in completions:
        inside = [(at, count) for at, count in each.progress if begin <= at <= end]
        if len(inside) < 2:
            raise BenchmarkError(f"the server did not decode {len(completions)} sequences at once")
        rate += (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0])
    return rate
