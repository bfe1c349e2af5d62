# SPDX-License-Identifier: Apache-2.0
"""Copies between the device's pages and host slots, beside the steps."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hostler_engine.cache.tiers.library import Slot

Wait = Callable[[], None]  # returns once the copies have ended


class Copier:
    """One thread's copies, on a stream of their own. It allocates nothing on the device.

    It needs no event from the steps' stream: the scheduler names only blocks that no step in flight writes,
    and lets a step read a restored block only after its copy was waited for.
    """

    def __init__(self, pages: Sequence[torch.Tensor]) -> None:
        self._pages = pages
        device = pages[0].device
        self._stream = None if device.type == "cpu" else torch.Stream(device)

    def to_host(self, blocks: Sequence[int], slots: Sequence[Slot]) -> Wait:
        with self._on_stream():
            for page, host in self._pairs(blocks, slots):
                host.copy_(page, non_blocking=True)
        return self._mark()

    def to_device(self, blocks: Sequence[int], slots: Sequence[Slot]) -> Wait:
        with self._on_stream():
            for page, host in self._pairs(blocks, slots):
                page.copy_(host, non_blocking=True)
        return self._mark()

    def _mark(self) -> Wait:
        return self._stream.record_event().synchronize if self._stream is not None else lambda: None

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        stream: Any = self._stream if self._stream is not None else contextlib.nullcontext()
        with (
            torch.inference_mode(),
            stream,
        ):  # the cache may be an inference tensor, and the mode is per thread
            yield

    def _pairs(
        self, blocks: Sequence[int], slots: Sequence[Slot]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for block, slot in zip(blocks, slots, strict=True):
            offset = 0
            for group in self._pages:
                yield group[block], slot.data[offset : offset + group.shape[1]]
                offset += group.shape[1]
