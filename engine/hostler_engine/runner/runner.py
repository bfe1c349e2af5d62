# SPDX-License-Identifier: Apache-2.0
"""Runs plans on one device, without ever waiting for it except in `collect`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hostler_api.reports import EngineReport
from hostler_engine.models.decoder import LOGIT_ROWS
from hostler_engine.protocol.step import RowStart, StepOutOfMemoryError, StepPlan, StepResult
from hostler_engine.runner.graphs import DecodeGraphs, padding
from hostler_engine.runner.logprobs import Scored
from hostler_engine.runner.phases import Phases
from hostler_engine.runner.queued_step import QueuedStep
from hostler_engine.runner.row_table import grant_pages, set_mask, start_row
from hostler_engine.runner.transfer import download, upload
from hostler_kernels.compilation import CompilationWatch
from hostler_kernels.device import is_out_of_memory


class Runner:
    """The step protocol's `Executor`. `start_runner` makes one, and fills in what the warm-up finds."""

    report: EngineReport
    cache_abi: dict[str, str]  # all that shapes the bytes of a page
    watch: CompilationWatch | None = None

    def __init__(self, phases: Phases, cache: Tensor, sizes: Sequence[int], peak: Callable[[], int]) -> None:
        self.device = cache.device
        self.overlaps = self.device.type != "cpu"
        self.pages = [cache.flatten(1).view(torch.uint8)]  # for each cache group
        self.phases = phases
        phases.caches = cache.unbind(1)
        self._graphs = DecodeGraphs(phases, sizes)
        self._starts: dict[int, RowStart] = {}
        self._queue: deque[QueuedStep] = deque()
        self._measure_peak = peak
        self._peak = 0

    def submit(self, plan: StepPlan) -> None:
        for start in plan.starts:
            self._starts[start.row] = start
            start_row(self.phases.rows, start)
        for grant in plan.grants:
            grant_pages(self.phases.rows, grant)
        step = QueuedStep(plan.chunks, self._starts)
        chunks = len(step.chunks)
        graphed = bool(self._graphs.sizes) and step.shape.longest == 1 and not step.prompt_logprobs
        size = self._graphs.size_for(chunks) if graphed else chunks
        upload(self.phases.plan[:size], step.table() + padding(chunks, size))
        self._queue.append(step)
        if graphed and not plan.masked and not step.logprobs:
            self._send_back(step, self._graphs.step(size))
            return
        with self._allocating():
            if graphed:
                self._graphs.forward(size)
            else:
                self._score_prompts(step, self.phases.forward(chunks, step.shape))
            if not plan.masked:
                self._finish(step)
        if not graphed:  # reading it takes long enough to show in a decode step
            self._peak = max(self._peak, self._measure_peak())

    def sample(self, masks: Mapping[int, bytes]) -> None:
        step = self._queue[-1]
        for row, mask in masks.items():
            set_mask(self.phases.rows, row, mask)
        upload(self.phases.plan[: len(step.chunks)], step.table(masks))
        with self._allocating():
            self._finish(step)

    def collect(self) -> StepResult:
        outputs = self._queue.popleft().outputs()
        return StepResult(outputs, len(self.watch.kernels) if self.watch else 0, self._peak)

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

    def _finish(self, step: QueuedStep) -> None:
        """Commit comes after the last allocation, so that a step that runs out of memory advances no row."""
        chunks = len(step.chunks)
        sampled = self.phases.sample(chunks)
        if step.logprobs:
            step.scored = Scored.measure(self.phases.logits[:chunks], sampled, max(step.logprobs.values()))
        self.phases.commit(chunks, sampled)
        self._send_back(step, sampled)

    def _send_back(self, step: QueuedStep, sampled: Tensor) -> None:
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
