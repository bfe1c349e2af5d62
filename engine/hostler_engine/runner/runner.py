# SPDX-License-Identifier: Apache-2.0
"""Runs plans on one device, without ever waiting for it except in `collect`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hostler_api.reports import EngineReport
from hostler_engine.models.model import LOGIT_ROWS
from hostler_engine.protocol.step import RowAdvance, RowStart, StepOutOfMemoryError, StepPlan, StepResult
from hostler_engine.runner.graphs import DecodeGraphs, padding
from hostler_engine.runner.logprobs import Scored
from hostler_engine.runner.phases import Phases
from hostler_engine.runner.queued_step import QueuedStep
from hostler_engine.runner.row_table import set_mask, start_row
from hostler_engine.runner.states import States
from hostler_engine.runner.transfer import download, upload
from hostler_kernels.compilation import CompilationWatch
from hostler_kernels.device import is_out_of_memory


class Runner:
    """The step protocol's `Executor`. `start_runner` makes one, and fills in what the warm-up finds."""

    report: EngineReport
    cache_abi: dict[str, str]  # all that shapes the bytes of a page
    watch: CompilationWatch | None = None

    def __init__(
        self, phases: Phases, cache: Tensor, states: States, sizes: Sequence[int], peak: Callable[[], int]
    ) -> None:
        self.device = cache.device
        self.overlaps = self.device.type != "cpu"
        self.pages = [cache]  # the bytes of each block
        self.phases = phases
        self._states = states
        self._graphs = DecodeGraphs(phases, sizes)
        self._starts: dict[int, RowStart] = {}
        self._queue: deque[QueuedStep] = deque()
        self._measure_peak = peak
        self._peak = 0

    def prepare_rows(self, plan: StepPlan) -> None:
        for start in plan.starts:
            self._starts[start.row] = start
            start_row(self.phases.rows, start)
            self._states.load(start.row, self.pages[0], start.state)
        for grant in plan.grants:
            self.phases.grant(grant)

    def submit(self, plan: StepPlan) -> None:
        self.prepare_rows(plan)
        step = QueuedStep(plan.chunks, self._starts)
        chunks = len(step.chunks)
        graphed = self._graphs.serves(chunks, step.shape) and not step.prompt_logprobs
        size = self._graphs.size_for(chunks) if graphed else chunks
        upload(self.phases.plan[:size], step.table() + padding(chunks, size, self.phases.depth))
        self._queue.append(step)
        if self.phases.inlet:
            with self._allocating():
                padded = step.shape.tokens + (size - chunks) * (1 + self.phases.depth)
                self.phases.inlet.receive(step.shape.tokens, padded)
        self._run(step, size, graphed=graphed, masked=plan.masked)
        if not graphed:  # reading it takes long enough to show in a decode step
            self._peak = max(self._peak, self._measure_peak())

    def advance(self, advances: Sequence[RowAdvance]) -> None:
        """Only a stage that does not sample needs to be told."""

    def sample(self, masks: Mapping[int, bytes]) -> None:
        step = self._queue[-1]
        upload(self.phases.plan[: len(step.chunks)], step.table(masks))
        with self._allocating():
            self._finish(step, masks)

    def collect(self) -> StepResult:
        outputs = self._queue.popleft().outputs()
        return StepResult(outputs, len(self.watch.kernels) if self.watch else 0, self._peak)

    def _run(self, step: QueuedStep, size: int, *, graphed: bool, masked: bool) -> None:
        if graphed and not masked and not step.logprobs:
            self._send_back(step, self._graphs.step(size))
            return
        with self._allocating():
            if graphed:
                self._graphs.forward(size)
            else:
                self._score_prompts(step, self.phases.forward(size, step.shape))
            if not masked:
                self._finish(step, {})

    def _score_prompts(self, step: QueuedStep, features: Tensor) -> None:
        for chunk, first in zip(step.chunks, step.firsts, strict=True):
            if chunk.row not in step.prompt_logprobs:
                continue
            count = min(chunk.count, self._starts[chunk.row].prompt_length - chunk.position - 1)
            following = self.phases.rows.tokens[chunk.row, chunk.position + 1 :][:count]
            parts = zip(features[first:][:count].split(LOGIT_ROWS), following.split(LOGIT_ROWS), strict=True)
            step.scored_prompts[chunk.row] = [
                Scored.measure(self.phases.model.logits(part), tokens, step.prompt_logprobs[chunk.row])
                for part, tokens in parts
            ]

    def _finish(self, step: QueuedStep, masks: Mapping[int, bytes]) -> None:
        def sample(round: int, logits: Tensor, plan: Tensor) -> Tensor:
            for row, mask in masks.items():
                set_mask(self.phases.rows, row, mask, round)
            sampled = self.phases.sample(round, logits, plan)
            if step.logprobs:
                step.scored.append(Scored.measure(logits, sampled, max(step.logprobs.values())))
            return sampled

        self._send_back(step, self.phases.finish(len(step.chunks), sample))

    def _send_back(self, step: QueuedStep, sampled: Tensor) -> None:
        for chunk in step.chunks:
            if chunk.saves:
                self._states.save(chunk.row, self.pages[0], chunk.saves)
        step.sampled = download(sampled)
        if self.overlaps:
            step.ended = torch.accelerator.current_stream().record_event()

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._queue.pop()
            raise StepOutOfMemoryError(str(error)) from None
