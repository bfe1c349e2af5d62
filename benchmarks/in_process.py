# SPDX-License-Identifier: Apache-2.0
"""One rank of an engine in this process, on dummy weights, under the real scheduler and with no HTTP.

Local copies stand in for any other ranks, so its figures leave out communication.
"""

import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.client import BenchmarkError
from hostler_api.engine_config import EngineConfig
from hostler_engine.core.engine_core import StepLoop
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.distributed.state import ParallelState
from hostler_engine.hardware import choose_device
from hostler_engine.protocol.messages import Submit
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.scheduler.scheduler import Scheduler
from hostler_engine.worker.startup import start_worker

_REPEATED_TOKENS = 16384  # a shorter prefill runs several times
_MOST_STEPS = 2048  # of a sequence that waits for the others' prompts, and then is timed


class LocalGroup(ProcessGroup):
    """Rank 0 of a group in which every other rank's tensor is a copy of its own."""

    def __init__(self, world_size: int, device: torch.device) -> None:
        super().__init__(rank=0, world_size=world_size)
        self._ranks = torch.arange(world_size, dtype=torch.int8, device=device)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The others' index scores are a little less, so that this rank wins its part of the top-k."""
        if tensor.dtype not in (torch.int64, torch.float32):  # activations, pages or slots
            return torch.stack([tensor] * self.world_size)
        return tensor - self._ranks.view(-1, *[1] * tensor.ndim)

    def start_all_gather(self, tensor: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
        out.copy_(tensor)
        return lambda: None

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()


class _TimedScheduler(Scheduler):
    seconds = 0.0

    def plan(self) -> Any:
        began, step = time.perf_counter(), super().plan()
        self.seconds += time.perf_counter() - began
        return step

    def complete(self, *arguments: Any) -> None:
        began = time.perf_counter()
        super().complete(*arguments)
        self.seconds += time.perf_counter() - began


class Rank:
    def __init__(
        self, model: dict[str, Any], settings: dict[str, Any], draft_depth: int, memory: int | None = None
    ) -> None:
        """`settings` are those of the engine's config. With `memory`, it keeps to a GPU of that size."""
        speculation: dict[str, Any] = {"method": "None"}
        if draft_depth:
            speculation = {"method": "MTP", "depth": draft_depth, "minDepth": draft_depth}
        engine = settings["engine"] | {"loadFormat": "Dummy", "speculation": speculation}
        document = {"version": 1, "model": {"source": "file:///", "names": ["bench"]}} | settings
        self.config = EngineConfig.model_validate(document | {"engine": engine})
        device, layout = choose_device(self.config), self.config.parallelism
        if memory and device.capability and torch.accelerator.get_memory_info()[1] < memory:
            raise BenchmarkError(f"it needs a GPU of {memory / 2**30:.0f} GiB or more, such as an H200")
        parallel_state = ParallelState(
            LocalGroup(layout.tensor, device.torch_device),
            LocalGroup(layout.decode_context, device.torch_device),
        )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(model))
            self.worker = start_worker(self.config, Path(folder), device, parallel_state, memory)
        self.scheduler = _TimedScheduler(self.worker.report.capacity)
        self._loop = StepLoop(self.scheduler, self.worker, None)
        # No other rank adds its embeddings, so its tokens would be zeros, and all take the same experts.
        self._own_tokens = range(model["vocab_size"] // layout.tensor)

    def add(self, sequences: int, prompt: int, tokens: int, **sampling: Any) -> None:
        for number in range(sequences):
            own = random.choices(self._own_tokens, k=prompt)
            self.scheduler.add(Submit(number, own, tokens, Sampling(**sampling)))

    def turn(self) -> int:
        """How many sequences got a token."""
        self._loop.step()
        outputs = self.scheduler.take_outputs()
        if errors := [output.error for output in outputs if output.error]:
            raise BenchmarkError(errors[0])
        return len(outputs)

    @contextmanager
    def decoding(self, sequences: int, prompt: int, **sampling: Any) -> Iterator[None]:
        """Inside it, each `turn` is a decode step of that many sequences."""
        room = self.worker.report.capacity.max_model_len - prompt
        self.add(sequences, prompt, min(room, _MOST_STEPS), **sampling)
        try:
            while self.turn() < sequences:
                if self.scheduler.idle:
                    raise BenchmarkError(f"the engine did not decode {sequences} sequences at once")
            yield
        finally:
            for number in range(sequences):
                self.scheduler.abort(number)
            self.finish(sequences)

    def step_seconds(self, sequences: int, steps: int) -> list[float]:
        """Times that many steps, inside `decoding`."""
        times = []
        for _ in range(steps + 1):
            if self.turn() < sequences:
                raise BenchmarkError(f"the engine did not keep {sequences} sequences decoding")
            times.append(time.perf_counter())
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    def prefill_seconds(self, prompt: int) -> list[float]:
        return [self.run(1, prompt, 1)[0] for _ in range(min(5, -(-_REPEATED_TOKENS // prompt)))]

    def finish(self, sequences: int) -> tuple[float, list[float]]:
        """The seconds that it took, and those of each step in which every sequence decoded."""
        self.scheduler.seconds, began, times = 0, time.perf_counter(), []
        while not self.scheduler.idle:
            if self.turn() == sequences:
                times.append(time.perf_counter())
        return time.perf_counter() - began, [later - earlier for earlier, later in itertools.pairwise(times)]

    def run(self, sequences: int, prompt: int, tokens: int) -> tuple[float, list[float]]:
        self.add(sequences, prompt, tokens)
        return self.finish(sequences)
