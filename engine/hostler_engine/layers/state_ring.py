# SPDX-License-Identifier: Apache-2.0
"""Layers that read a token's last few predecessors. A ring buffer in the request's state keeps those."""

from collections.abc import Sequence

from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.norm import NormRope
from hostler_kernels.ops.state_ring.op import CAUSAL_CONV1D, POOL, RING_UPDATE
from hostler_kernels.ops.state_ring.reference import ConvolutionProblem, PoolProblem, RingProblem
from hostler_kernels.ops.token_places.op import GROUP_PLACES
from hostler_kernels.ops.token_places.reference import GroupsProblem


class StateRing:
    """A state region of [requests, length, width], in which position p lies at p mod length."""

    def __init__(self, ctx: BuildContext, name: str) -> None:
        self._name = name
        region = ctx.state_regions[name]
        self.length, self.width = region.shape
        problem = RingProblem(
            ctx.device, ctx.dtype, width=self.width, length=self.length, holds_bytes=region.itemsize == 1
        )
        self._ring_update = ctx.library.bind(RING_UPDATE, problem, ctx.max_tokens)

    def view(self, batch: ForwardBatch) -> Tensor:
        return batch.caches[self._name]

    def update(self, values: Tensor, batch: ForwardBatch) -> None:
        """Stores [tokens, width]. It overwrites older values, so it must follow the step's last read."""
        save_ends = batch.save_ends if batch.has_prefills else None
        self._ring_update(values, self.view(batch), batch.token_metadata, save_ends)


class CausalConv1d:
    """A depthwise causal convolution and then SiLU. The last `passthrough` channels are only copied.

    Each of `weights` covers some channels. The copied ones may come in tensors of the widths in `appends`.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *,
        weights: Sequence[str],
        region: str,
        dilation: int = 1,
        passthrough: int = 0,
        appends: tuple[int, ...] = (),
    ) -> None:
        self._weight = ctx.parameters.register(*weights)
        self._ring = StateRing(ctx, region)
        problem = ConvolutionProblem(
            ctx.device,
            ctx.dtype,
            width=self._ring.width,
            length=self._ring.length,
            kernel_size=self._weight.shape[-1],
            dilation=dilation,
            passthrough=passthrough,
            appends=appends,
        )
        self._conv1d = ctx.library.bind(CAUSAL_CONV1D, problem, ctx.max_tokens)

    def __call__(self, x: Tensor, batch: ForwardBatch, appended: tuple[Tensor, ...] = ()) -> Tensor:
        """Returns [tokens, channels + passthrough], which is the shape of `x` and `appended` together."""
        out = self._conv1d(x, self._ring.view(batch), batch.token_metadata, self._weight.value, appended)
        self._ring.update(x[:, : self._ring.width], batch)
        return out


class Compressor:
    """Pools each group of `ratio` tokens into one cache entry. `norm_rope` gets the group's start.

    With a `gate_bias`, the input holds gates after the values, and a softmax over the group weighs them.
    Otherwise the entry is the group's mean. One that `overlaps` also pools the group before.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *,
        region: str,
        head_dim: int,
        ratio: int,
        norm_rope: NormRope | None = None,
        gate_bias: str | None = None,
        overlaps: bool = False,
    ) -> None:
        self._ring = StateRing(ctx, region)
        self._ratio = ratio
        self._norm_rope = norm_rope
        self._gate_bias = ctx.parameters.register(gate_bias) if gate_bias else None
        problem = PoolProblem(
            ctx.device,
            ctx.dtype,
            size=head_dim,
            length=self._ring.length,
            ratio=ratio,
            gated=gate_bias is not None,
            overlaps=overlaps,
        )
        self._pool = ctx.library.bind(POOL, problem, ctx.max_tokens)
        groups = GroupsProblem(ctx.device, ctx.dtype, ratio)
        self._place_in_groups = ctx.library.bind(GROUP_PLACES, groups, ctx.max_tokens)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Returns entries, [tokens, 1, head_dim], and their slots: -1 unless the token completes a group."""
        gate_bias = self._gate_bias.value if self._gate_bias else None
        pooled = self._pool(x, self._ring.view(batch), batch.token_metadata, gate_bias)
        self._ring.update(x, batch)
        starts, slots = batch.memoized(
            ("groups", self._ratio), lambda: self._place_in_groups(batch.positions, batch.slots)
        )
        return self._norm_rope(pooled, starts) if self._norm_rope else pooled[:, None], slots
