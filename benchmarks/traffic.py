# SPDX-License-Identifier: Apache-2.0
"""Counts the collectives of one rank of examples/glm52.yaml at full size, and the bytes that it receives.

The engine's own runner takes each step on torch's meta device, where no kernel runs, so this needs no GPU.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.glm_profile import GLM52, Profile
from hostler_api.cache_gather import GATHER_ROUTE
from hostler_api.cards import CARDS
from hostler_api.engine_config import EngineConfig
from hostler_api.models.registry import describe
from hostler_api.sizing import Sizing
from hostler_api.traffic import Collective, Traffic, received_bytes
from hostler_engine.distributed import push_screen
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.distributed.push_group import PushGroup
from hostler_engine.distributed.state import ParallelState
from hostler_engine.layers.forward_batch import SAVE_ENDS, region_views
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.protocol.step import Chunk, RequestStart, StepPlan
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.worker.build import build_model_runner, make_build_context
from hostler_engine.worker.request_state import RecurrentStates
from hostler_engine.worker.worker import StepQueue
from hostler_kernels.ops.collectives.op import MERGE, PUSH_ROUTES
from hostler_kernels.ops.collectives.push import PushCollectives, merge_bytes
from hostler_kernels.runtime.device import Device

_META = torch.device("meta")
# GLM-5.2's own default, under which the target's logits travel whole.
_SAMPLING = Sampling(temperature=1, top_p=0.95)


@dataclass(frozen=True)
class _CountingGroup(ProcessGroup):
    """Stands where NCCL would."""

    traffic: Traffic = field(default_factory=Counter)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.traffic[Collective("all-reduce", self.world_size, tensor.nbytes)] += 1
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.traffic[Collective("all-gather", self.world_size, tensor.nbytes)] += 1
        return tensor.new_empty(self.world_size, *tensor.shape)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        self.traffic[Collective("all-to-all", self.world_size, tensor.nbytes // self.world_size)] += 1
        return tensor


@dataclass(frozen=True, kw_only=True)
class _CountingPushGroup(PushGroup):
    pushed: list[int]  # the bytes that each push collective receives

    def push_for(self, route: str, message: Tensor) -> PushCollectives | None:
        if push := super().push_for(route, message):
            size = merge_bytes(message, self.world_size) if route == MERGE else message.nbytes
            self.pushed.append((self.world_size - 1) * size)
        return push


class CountedRank:
    """With `has_peer_access`, every push route serves up to its capacity, as if it had beaten NCCL."""

    def __init__(
        self, profile: Profile = GLM52, *, has_peer_access: bool = False, disable: Sequence[str] = ()
    ) -> None:
        engine = profile.settings["engine"]
        engine = engine | {"kernels": engine.get("kernels", {}) | {"disable": list(disable)}}
        document = {"version": 1, "model": {"source": "file:///", "names": ["bench"]}} | profile.settings
        config = EngineConfig.model_validate(document | {"engine": engine})
        model = describe(profile.model).speculating(config.engine.speculation)
        self.sizing = Sizing(config, model, on_gpu=True)
        device = Device(_META, num_sms=CARDS["sm_120"].num_sms).posing_as(CARDS["sm_120"])
        world_size = config.parallelism.tensor
        assert config.parallelism.decode_context in (1, world_size)

        self._reference = _CountingGroup(0, world_size)
        self._pushed: list[int] = []
        group: ProcessGroup = self._reference
        if has_peer_access:
            capacity = push_screen.MAX_ROWS * push_screen.ROW_BYTES
            group = _CountingPushGroup(
                0,
                world_size,
                reference=self._reference,
                push=PushCollectives(device, torch.bfloat16, 0, [0] * world_size, capacity),
                max_bytes=dict.fromkeys(PUSH_ROUTES, capacity),
                pushed=self._pushed,
            )
        state = ParallelState(group, group if config.parallelism.decode_context > 1 else ProcessGroup())
        ctx = make_build_context(self.sizing, DummyWeights(model), device, state)
        runner = build_model_runner(ctx, self.sizing, state)
        ctx.parameters.allocate()
        with _no_kernel_runs():
            for kernel in ctx.library.kernels:
                kernel.compile_and_screen()
        block_bytes = self.sizing.block_bytes(ctx.dtype.itemsize)
        blocks = torch.empty(1, block_bytes, dtype=torch.uint8, device=_META)
        states = RecurrentStates(
            self.sizing.sequences,
            num_spares=self.sizing.inner_saves,
            num_blocks=self.sizing.state_blocks(ctx.dtype.itemsize),
            block_bytes=block_bytes,
            device=_META,
        )
        caches = region_views(states.live.flatten(1), self.sizing.state_regions, ctx.dtype)
        for regions in self.sizing.page_regions_by_group:
            caches |= region_views(blocks, regions, ctx.dtype)
        runner.bind_caches(caches | {SAVE_ENDS: states.save_ends})
        self._steps = StepQueue(runner, blocks, states, [], lambda: 0, ctx.cache_gather)

    def decode(self, sequences: int, sampling: Sampling = _SAMPLING) -> tuple[Traffic, list[int]]:
        """Returns one step's NCCL calls, and the bytes that each of its push collectives receives."""
        depth = self.sizing.draft_depth
        chunks = [Chunk(slot, 1, 1 + depth, samples=True, num_drafts=depth) for slot in range(sequences)]
        return self._run(chunks, sampling)

    def prefill(self, position: int) -> tuple[Traffic, list[int]]:
        """Returns the same for a full chunk that starts there."""
        return self._run([Chunk(0, position, self.sizing.tokens, samples=False)], _SAMPLING)

    def _run(self, chunks: list[Chunk], sampling: Sampling) -> tuple[Traffic, list[int]]:
        self._reference.traffic.clear()
        self._pushed.clear()
        starts = [RequestStart(chunk.slot, [0], 1, 0, sampling) for chunk in chunks]
        with _no_kernel_runs():
            self._steps.submit(StepPlan(chunks, starts))
        self._steps.in_flight.clear()
        return self._reference.traffic.copy(), self._pushed.copy()


@contextlib.contextmanager
def _no_kernel_runs() -> Iterator[None]:
    def nothing(*_: Any, **__: Any) -> None:
        return None

    replacements: dict[str, Callable[..., object]] = {
        "triton.runtime.jit.JITFunction.run": nothing,
        "triton.runtime.interpreter.InterpretedFunction.run": nothing,
        "torch.cuda.is_current_stream_capturing": nothing,
        "hostler_engine.worker.worker.upload": nothing,
        "hostler_engine.worker.worker.start_request": nothing,
        "hostler_kernels.runtime.cuda.launcher.hooks.instead_of_launch": nothing,
        "hostler_kernels.runtime.kernel.screen": nothing,
        "hostler_engine.worker.worker.StepQueue._end_step": nothing,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


def main() -> None:
    def show(row: str, counted: tuple[Traffic, list[int]], tokens: int = 0) -> None:
        nccl, pushed = counted
        megabytes = (received_bytes(nccl) + sum(pushed)) / 1e6
        each = f"{megabytes / tokens:.2f} MB a token" if tokens else f"{megabytes:.1f} MB a step"
        print(f"{row:46}{nccl.total():4} NCCL calls {len(pushed):4} pushed   {each}", flush=True)

    rank = CountedRank()
    chunk = rank.sizing.tokens
    for length in (chunk, 32768, 131072):
        show(f"prefill, the chunk that ends at {length:,}", rank.prefill(length - chunk), chunk)
    show("prefill, exchanging queries", CountedRank(disable=[GATHER_ROUTE]).prefill(0), chunk)
    for name, each in (("no peer access", rank), ("peer access", CountedRank(has_peer_access=True))):
        for sequences in (1, rank.sizing.sequences):
            show(f"decode of {sequences}, {name}", each.decode(sequences))
        show(f"greedy decode of {sequences}, {name}", each.decode(sequences, Sampling()))


if __name__ == "__main__":
    main()
