# SPDX-License-Identifier: Apache-2.0
"""RMSNorm: alone, around a residual add, and fused with RoPE and an output gate."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.fp8_readers import FP8Reader, FP8Readers
from hostler_engine.layers.rope import RotaryEmbedding
from hostler_engine.layers.stage import PendingNorm, Stage
from hostler_kernels.ops.add_norm.op import ADD_NORM
from hostler_kernels.ops.add_norm.reference import AddNormProblem
from hostler_kernels.ops.collectives.op import ALL_REDUCE_NORM
from hostler_kernels.ops.norm_rope.op import NORM_ROPE
from hostler_kernels.ops.norm_rope.reference import Norm, NormRopeProblem
from hostler_kernels.ops.sandwich_norm.op import SANDWICH_NORM
from hostler_kernels.ops.sandwich_norm.reference import SandwichNormProblem
from hostler_kernels.ops.stages.reference import InputNorm, NormTensors


class AddRMSNorm:
    """residual += scale * update, in place; returns RMSNorm(residual). All are [tokens, hidden_size].

    With `all_reduce`, the update is the sum of the TP ranks' arguments.
    """

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        *,
        eps: float,
        scale: float,
        zero_centered: bool = False,
        all_reduce: bool = False,
    ) -> None:
        self._reduce_group = ctx.tp_group if all_reduce else ProcessGroup()
        self._weight = ctx.parameters.register(name)
        self._scale = scale
        problem = AddNormProblem(
            ctx.device, ctx.dtype, hidden_size=self._weight.shape[0], epsilon=eps, offset=float(zero_centered)
        )
        self._add_norm = ctx.library.bind(ADD_NORM, problem, ctx.max_tokens)
        self.feed(ctx, ())

    def feed(self, ctx: BuildContext, readers: Sequence[FP8Reader]) -> None:
        """Makes it write its result in FP8 too, in the steps in which one of these products reads that."""
        problem = self._add_norm.problem
        self._readers = FP8Readers(readers, problem.hidden_size)
        self._fp8_add_norm = ctx.library.bind(
            ADD_NORM, replace(problem, fp8=self._readers.scheme), ctx.max_tokens
        )

    def offer_to(self, stage: Stage) -> None:
        """Lets the stage that reads its result do its work, unless that starts with a collective."""
        if self._reduce_group.world_size == 1:
            stage.take_over(InputNorm(self._add_norm.problem, self._scale))

    def pending(self, residual: Tensor, update: Tensor) -> PendingNorm:
        """Leaves the call to that stage, which puts the new residual in a tensor of its own."""
        return PendingNorm(
            update, NormTensors(residual, self._weight.value, residual.new_empty(residual.shape))
        )

    def __call__(self, residual: Tensor, update: Tensor) -> Tensor:
        weight = self._weight.value
        if push := self._reduce_group.push_for(ALL_REDUCE_NORM, update):
            return push.all_reduce_norm(self._add_norm.problem, update, residual, weight, self._scale)
        add_norm = self._fp8_add_norm if self._readers.read_fp8(update.shape[0]) else self._add_norm
        return add_norm(self._reduce_group.all_reduce(update), residual, weight, self._scale)


class SandwichNorm:
    """residual = scale * (residual + RMSNorm(update)), in place; returns RMSNorm(residual) by each weight.

    The result is [tokens, hidden_size] for one name in `weights`, and otherwise [names, tokens, hidden_size].
    """

    def __init__(
        self,
        ctx: BuildContext,
        update_weight: str,
        weights: Sequence[str] = (),
        *,
        scale: str | None = None,
        eps: float,
        zero_centered: bool = False,
    ) -> None:
        self._update_weight = ctx.parameters.register(update_weight)
        self._scale = ctx.parameters.register(scale) if scale else None
        self._weights = ctx.parameters.register(*weights) if weights else None
        problem = SandwichNormProblem(
            ctx.device,
            ctx.dtype,
            hidden_size=self._update_weight.shape[0],
            epsilon=eps,
            offset=float(zero_centered),
            num_outputs=len(weights),
            scales_sum=scale is not None,
        )
        self._sandwich_norm = ctx.library.bind(SANDWICH_NORM, problem, ctx.max_tokens)

    def __call__(self, residual: Tensor, update: Tensor) -> Tensor:
        scale = self._scale.value if self._scale else None
        weights = self._weights.value if self._weights else None
        return self._sandwich_norm(update, residual, self._update_weight.value, scale, weights).squeeze(0)


class NormRope:
    """For each head: a norm, then RoPE, then a sigmoid or SiLU gate, in one operator. Each is optional."""

    def __init__(
        self,
        ctx: BuildContext,
        *,
        num_heads: int,
        head_dim: int,
        norm: Norm | None = None,
        weight: str | None = None,
        rope: RotaryEmbedding | None = None,
        gated: bool = False,
        silu_gate: bool = False,
    ) -> None:
        self._weight = ctx.parameters.register(weight) if weight else None
        self._bias = ctx.parameters.register(f"{weight}.bias") if norm and norm.centered else None
        self._num_heads = num_heads
        self.cos_sin_cache = rope.cos_sin_cache if rope else None
        self.problem = NormRopeProblem(
            ctx.device,
            ctx.dtype,
            heads=num_heads,
            head_dim=head_dim,
            norm=norm,
            rope=rope.layout if rope else None,
            gated=gated,
            silu_gate=silu_gate,
        )
        self._norm_rope = ctx.library.bind(NORM_ROPE, self.problem, ctx.max_tokens)

    @property
    def weight(self) -> Tensor:
        """The norm's weight, for a stage that does its work."""
        assert self._weight
        return self._weight.value

    @property
    def bias(self) -> Tensor | None:
        return self._bias.value if self._bias else None

    def __call__(self, x: Tensor, positions: Tensor | None = None, gates: Tensor | None = None) -> Tensor:
        """[tokens, num_heads, head_dim], or that flattened to two axes -> [tokens, num_heads, head_dim]"""
        heads = x if x.ndim == 3 else x.unflatten(1, (self._num_heads, -1))
        weight = self._weight.value if self._weight else None
        return self._norm_rope(heads, weight, self.bias, positions, self.cos_sin_cache, gates)


class RMSNorm:
    """A plain norm over [tokens, size]. A zero-centered one multiplies by 1 + weight."""

    def __init__(
        self, ctx: BuildContext, name: str, *, size: int, eps: float, zero_centered: bool = False
    ) -> None:
        norm = Norm(size, eps, offset=1) if zero_centered else Norm(size, eps)
        self._norm = NormRope(ctx, num_heads=1, head_dim=size, norm=norm, weight=name)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(x)[:, 0]


def stream_norm(ctx: BuildContext, name: str, *, num_streams: int, hidden_size: int, eps: float) -> NormRope:
    """Returns a zero-centered RMSNorm over each of [tokens, streams, hidden_size], with its own weights."""
    norm = Norm(hidden_size, eps, offset=1, by_head=True)
    return NormRope(ctx, num_heads=num_streams, head_dim=hidden_size, norm=norm, weight=name)
