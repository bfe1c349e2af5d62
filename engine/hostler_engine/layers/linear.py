# SPDX-License-Identifier: Apache-2.0
"""Linear layers under tensor parallelism (TP), in any weight format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hostler_api.models.weight import INPUT_AXIS
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.fp8_readers import FP8Reader
from hostler_kernels.formats.base import Packed, Plain
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem

_PACKED_TILE_ROWS = 128


class Linear:
    """Multiplies [rows, inputs] by each named weight, and concatenates the results along the outputs.

    It is one GEMM where the weights' formats and biases allow. Each weight's spec says whether it is
    replicated, column-parallel or row-parallel. A row-parallel result is all-reduced, unless `all_reduce` is
    off because the caller has more to add first. With `grouped`, each weight reads its own equal part of the
    inputs.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *names: str,
        out_dtype: torch.dtype | None = None,
        max_rows: int | None = None,
        all_reduce: bool = True,
        grouped: bool = False,
    ) -> None:
        fused = [names] if _is_one_gemm(ctx, names) else [(name,) for name in names]
        self._gemms = [
            _GEMM(
                ctx,
                parts,
                out_dtype=out_dtype or ctx.dtype,
                max_rows=max_rows or ctx.max_tokens,
                all_reduce=all_reduce,
                groups=len(parts) if grouped else 1,
            )
            for parts in fused
        ]
        self._grouped = grouped
        self.out_features = sum(gemm.out_features for gemm in self._gemms)
        self.fp8_readers = [gemm.fp8_reader for gemm in self._gemms]
        # A stage can stand in for one GEMM whose result needs no collective.
        self.problem = self._gemms[0].local_problem if len(self._gemms) == 1 else None

    @property
    def operands(self) -> tuple[Packed, Tensor | None]:
        """The weight and the bias of its first GEMM."""
        return self._gemms[0].operands

    def __call__(self, x: Tensor) -> Tensor:
        if len(self._gemms) == 1:
            return self._gemms[0](x)
        inputs = x.chunk(len(self._gemms), 1) if self._grouped else [x] * len(self._gemms)
        return torch.cat([gemm(part.contiguous()) for gemm, part in zip(self._gemms, inputs, strict=True)], 1)


class JoinedLinears:
    """Several `Linear`s of one input, none of them row-parallel. Neighbours share a GEMM where they can."""

    def __init__(self, ctx: BuildContext, *each: Sequence[str]) -> None:
        runs: list[list[Sequence[str]]] = []
        for names in each:
            if runs and _can_join(ctx, [name for part in runs[-1] for name in part], names):
                runs[-1].append(names)
            else:
                runs.append([names])
        self._linears = [Linear(ctx, *(name for names in run for name in names)) for run in runs]
        self._sizes = [[ctx.parameters.rows_of(*names) for names in run] for run in runs]

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Returns each one's [rows, outputs], whose rows may lie apart."""
        products = zip(self._linears, self._sizes, strict=True)
        return [part for linear, sizes in products for part in linear(x).split(sizes, 1)]


def _is_one_gemm(ctx: BuildContext, names: Sequence[str]) -> bool:
    biases_agree = len({f"{name}.bias" in ctx.parameters for name in names}) == 1
    return biases_agree and ctx.parameters.can_fuse(*names)


def _can_join(ctx: BuildContext, first: Sequence[str], second: Sequence[str]) -> bool:
    """A packed matrix would lose its fastest routes if a ragged one joined it."""
    is_plain = isinstance(ctx.parameters.format_of(first[0]), Plain)
    keeps_routes = is_plain or ctx.parameters.rows_of(*second) % _PACKED_TILE_ROWS == 0
    return keeps_routes and _is_one_gemm(ctx, [*first, *second])


class _GEMM:
    """One call of the linear operator, on weights that were fused along their outputs."""

    def __init__(
        self,
        ctx: BuildContext,
        names: Sequence[str],
        *,
        out_dtype: torch.dtype,
        max_rows: int,
        all_reduce: bool,
        groups: int,
    ) -> None:
        self._weight = ctx.parameters.register(*names)
        self.out_features, in_features = self._weight.shape
        is_row_parallel = self._weight.parts[0].split_axis == INPUT_AXIS
        self._reduce_group = ctx.tp_group if is_row_parallel and all_reduce else None
        # Each rank of a row-parallel layer holds a partial sum of every output, so only one adds the bias.
        biases = [f"{name}.bias" for name in names]
        has_bias = biases[0] in ctx.parameters and not (is_row_parallel and ctx.tp_group.rank > 0)
        self._bias = ctx.parameters.register(*biases) if has_bias else None
        problem = LinearProblem(
            ctx.device,
            ctx.dtype,
            out_features=self.out_features,
            in_features=in_features,
            has_bias=has_bias,
            out_dtype=out_dtype,
            format=self._weight.format,
            groups=groups,
            activations=ctx.parameters.activations_of(self._weight),
        )
        self._linear = ctx.library.bind(LINEAR, problem, max_rows)
        self._weight.layout = self._linear.problem.format
        self.local_problem = None if self._reduce_group else self._linear.problem
        self.fp8_reader = FP8Reader(self._linear, in_features, problem.scheme)
        if not is_row_parallel and groups == 1:
            ctx.fp8_readers.append(self.fp8_reader)

    @property
    def operands(self) -> tuple[Packed, Tensor | None]:
        return self._weight.packed, self._bias.value if self._bias else None

    def __call__(self, x: Tensor) -> Tensor:
        out = self._linear(x, *self.operands)
        return self._reduce_group.all_reduce(out) if self._reduce_group else out
