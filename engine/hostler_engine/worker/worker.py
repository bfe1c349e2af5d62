# SPDX-License-Identifier: Apache-2.0
"""Runs the scheduler's plans on one device, and never waits for that device except in `collect`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hostler_api.cache_gather import CacheGather
from hostler_api.reports import EngineReport
from hostler_engine.models.decoder import LOGIT_ROWS
from hostler_engine.protocol.step import (
    ChunkOutput,
    RequestAdvance,
    RequestStart,
    StepOutOfMemoryError,
    StepPlan,
    StepResult,
)
from hostler_engine.worker.graphs import GraphShape, StepGraphs
from hostler_engine.worker.model_runner import ForwardOutput, ModelRunner
from hostler_engine.worker.queued_step import LogprobsTensors, QueuedStep, Sampled
from hostler_engine.worker.request_state import RecurrentStates, plan_table, samples_among_best, start_request
from hostler_engine.worker.transfer import download, upload
from hostler_kernels.runtime.compilation import CompilationWatch
from hostler_kernels.runtime.device import is_out_of_memory


class StepQueue:
    """The steps in flight on one device, over one KV cache. The start makes several, to size that cache."""

    def __init__(
        self,
        runner: ModelRunner,
        kv_cache: Tensor,
        states: RecurrentStates,
        graph_shapes: Sequence[GraphShape],
        measure_peak_memory: Callable[[], int],
        cache_gather: CacheGather | None = None,
    ) -> None:
        self.runner = runner
        self.kv_cache = kv_cache  # [num_blocks, block_bytes]
        self.graphs = StepGraphs(runner, graph_shapes)
        self.in_flight: deque[QueuedStep] = deque()
        self.peak_memory = 0
        self.cache_gather = cache_gather
        self._states = states
        self._measure_peak_memory = measure_peak_memory
        self._starts: dict[int, RequestStart] = {}  # by slot
        self._awaiting_masks: ForwardOutput | None = None  # of the newest step, between `submit` and `sample`

    def prepare(self, plan: StepPlan) -> QueuedStep:
        """Writes a plan's starts, block tables and chunks to the device, ready for the runner."""
        for start in plan.starts:
            self._starts[start.slot] = start
            start_request(self.runner.requests, start)
            self._states.load(start.slot, self.kv_cache, start.state_blocks)
        for update in plan.block_table_updates:
            self.runner.update_block_table(update)
        self.runner.update_history(plan)
        step = QueuedStep(plan, self._starts, self.graphs.shapes, self.runner.draft_depths)
        if self.cache_gather is not None:
            prefills = ((chunk.position, chunk.num_tokens) for chunk in plan.chunks if not chunk.is_decode)
            if blocks := self.cache_gather.blocks(prefills, fits_graph=step.graph is not None):
                step = QueuedStep(plan, self._starts, (), self.runner.draft_depths)
                step.shape = step.shape._replace(gathered_blocks=blocks)
        upload(self.runner.plan[: len(step.chunks)], plan_table(step.chunks))
        self._states.prepare_saves(step.chunks)
        return step

    def submit(self, plan: StepPlan) -> None:
        runner = self.runner
        step = self.prepare(plan)
        self.in_flight.append(step)
        with self._dropping_step_if_out_of_memory():
            if runner.receiver is not None:
                runner.receiver.recv(step.num_tokens, step.shape.tokens)
            if step.graph is not None:
                output = self.graphs.forward(step.graph)
            else:
                output = runner.forward(
                    len(step.chunks), step.shape, all_features=bool(step.num_prompt_logprobs)
                )
            if (shard := output.logits_shard) is not None:
                samplings = (self._starts[chunk.slot].sampling for chunk in plan.chunks if chunk.samples)
                best_only = not plan.masked and all(map(samples_among_best, samplings))
                runner.model.end_logits(shard, runner.logits[: len(shard)], best_only=best_only)
            if output.features is not None:
                self._compute_prompt_logprobs(step, output.features)
                output = output._replace(features=None)

            if runner.sender is not None:
                runner.sender.send(output.for_next_stage, step.num_tokens)
                self._end_step(step, runner.finish(len(step.chunks), step.shape, output, step.next_depth))
            elif plan.masked:
                self._awaiting_masks = output
            else:
                self._sample(step, output, {})
        # Reading the allocator's figures takes long enough to show in a decode step.
        if step.graph is None or step.graph.num_prefills:
            self.peak_memory = max(self.peak_memory, self._measure_peak_memory())

    def sample(self, masks: Mapping[int, bytes]) -> None:
        output = self._awaiting_masks
        if output is None:  # a pipeline stage before the last has ended its step already
            return
        self._awaiting_masks = None
        step = self.in_flight[-1]
        upload(self.runner.plan[: len(step.chunks)], plan_table(step.chunks, masks))
        with self._dropping_step_if_out_of_memory():
            self._sample(step, output, masks)

    def collect(self) -> list[ChunkOutput]:
        return self.in_flight.popleft().outputs()

    def _compute_prompt_logprobs(self, step: QueuedStep, features: Tensor) -> None:
        """Takes the [num_tokens, hidden_size] features, and makes logits of only a few at a time."""
        by_chunk = features.split([chunk.num_tokens for chunk in step.chunks])
        for chunk, chunk_features in zip(step.chunks, by_chunk, strict=True):
            if (num_top := step.num_prompt_logprobs.get(chunk.slot)) is None:
                continue
            count = min(chunk.num_tokens, self._starts[chunk.slot].prompt_length - chunk.position - 1)
            next_tokens = self.runner.requests.tokens[chunk.slot, chunk.position + 1 :][:count]
            parts = zip(chunk_features[:count].split(LOGIT_ROWS), next_tokens.split(LOGIT_ROWS), strict=True)
            step.prompt_logprobs[chunk.slot] = [
                LogprobsTensors.compute(self.runner.model.logits(part), tokens, num_top)
                for part, tokens in parts
            ]

    def _sample(self, step: QueuedStep, output: ForwardOutput, masks: Mapping[int, bytes]) -> None:
        """Runs the step's second half, as a graph where it can."""
        runner = self.runner
        runner.set_masks(step.chunks, step.shape, masks)
        if step.graph is not None and step.graphed_next_depth is not None:
            sampled = self.graphs.finish(step.graph, step.graphed_next_depth)
        else:
            sampled = runner.finish(len(step.chunks), step.shape, output, step.next_depth)
        if step.num_logprobs:
            step.compute_logprobs(runner.logits, sampled)
        self._end_step(step, sampled)

    def _end_step(self, step: QueuedStep, sampled: Tensor) -> None:
        """Saves the recurrent states that the plan asks for, and starts the tokens' copy to the host."""
        self._states.save(step.chunks, self.kv_cache)
        tokens = download(sampled)
        copied = None if self.kv_cache.is_cpu else torch.accelerator.current_stream().record_event()
        step.sampled = Sampled(tokens, copied)

    @contextmanager
    def _dropping_step_if_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.in_flight.pop()
            raise StepOutOfMemoryError(str(error)) from None


class Worker:
    """A rank that has started: the step protocol's `RankExecutor`. `start_worker` makes one."""

    def __init__(
        self,
        steps: StepQueue,
        report: EngineReport,
        cache_abi: dict[str, str],
        watch: CompilationWatch,
        check_collectives: Callable[[], None],
    ) -> None:
        self.steps = steps
        self.model_runner = steps.runner
        self.kv_cache = steps.kv_cache
        self.device = steps.kv_cache.device
        self.is_async = self.device.type != "cpu"
        self.report = report
        self.cache_abi = cache_abi  # all that says what a block's bytes mean
        self.watch = watch
        self._check_collectives = check_collectives

    def advance(self, advances: Sequence[RequestAdvance]) -> None:
        self.model_runner.advance(advances)

    def submit(self, plan: StepPlan) -> None:
        self.steps.submit(plan)

    def sample(self, masks: Mapping[int, bytes]) -> None:
        self.steps.sample(masks)

    def collect(self) -> StepResult:
        outputs = self.steps.collect()
        self._check_collectives()
        return StepResult(outputs, compilations=len(self.watch.kernels), peak_memory=self.steps.peak_memory)
