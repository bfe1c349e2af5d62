# SPDX-License-Identifier: Apache-2.0
"""The layers that every family shares. Each binds its kernels and claims its weights when it is built."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hostler_engine.models.context import Context
from hostler_engine.models.workshop import Workshop
from hostler_kernels.activation import ACTIVATION, ActivationProblem
from hostler_kernels.linear import LINEAR, LinearProblem
from hostler_kernels.norm import ADD_NORM, NormProblem
from hostler_kernels.norm_rotate import NORM_ROTATE, Norm, NormRotateProblem, Turn


class _Product:
    def __init__(
        self,
        shop: Workshop,
        parts: Sequence[str],
        result_dtype: torch.dtype,
        max_rows: int,
        summed: bool,
        groups: int,
    ) -> None:
        self._weight = shop.parameters.claim(*parts)
        self.outputs, inputs = self._weight.shape
        # Ranks that divide the inputs each hold a share of every output, and one of them adds the bias.
        is_share = self._weight.parts[0].split == -1
        self._parallel = shop.parallel if is_share and summed else None
        biases = [f"{part}.bias" for part in parts]
        biased = biases[0] in shop.parameters and not (is_share and shop.parallel.rank)
        self._bias = shop.parameters.claim(*biases) if biased else None
        problem = LinearProblem(
            shop.device,
            shop.dtype,
            self.outputs,
            inputs,
            biased,
            result_dtype,
            self._weight.format,
            shop.topology,
            groups,
        )
        self._multiply = shop.library.bind(LINEAR, problem, max_rows)
        self._weight.layout = self._multiply.problem.format

    def __call__(self, rows: Tensor) -> Tensor:
        product: Tensor = self._multiply(rows, self._weight.packed, self._bias and self._bias.value)
        return self._parallel.sum(product) if self._parallel else product


class Linear:
    """The products of one input with several named parts, side by side; as one where their formats allow.

    Unless it is `summed`, the result is this rank's share, for a caller that adds more before ranks sum.
    Parts that are `apart` each read their own stretch of the input.
    """

    def __init__(
        self,
        shop: Workshop,
        *parts: str,
        precise: bool = False,
        max_rows: int | None = None,
        summed: bool = True,
        apart: bool = False,
    ) -> None:
        groups = [parts] if shop.parameters.can_join(*parts) else [(part,) for part in parts]
        result_dtype = torch.float32 if precise else shop.dtype
        self._products = [
            _Product(
                shop, group, result_dtype, max_rows or shop.max_tokens, summed, len(group) if apart else 1
            )
            for group in groups
        ]
        self._apart = apart
        self.outputs = sum(product.outputs for product in self._products)

    def __call__(self, rows: Tensor) -> Tensor:
        if len(self._products) == 1:
            return self._products[0](rows)
        inputs = rows.chunk(len(self._products), 1) if self._apart else [rows] * len(self._products)
        return torch.cat(
            [each(own.contiguous()) for each, own in zip(self._products, inputs, strict=True)], 1
        )


class Embedding:
    """Rows of a table. Where ranks divide it, each looks up those that it holds."""

    def __init__(
        self,
        shop: Workshop,
        *parts: str,
        read: Callable[[Tensor, Tensor], Tensor] = lambda ids, table: table.index_select(0, ids),
    ) -> None:
        self._table, self._read = shop.parameters.claim(*parts), read
        weight = self._table.parts[0]
        self._parallel = (
            shop.parallel if shop.parallel.ranks > 1 and (weight.split or weight.one_of) else None
        )

    def __call__(self, ids: Tensor) -> Tensor:
        if not self._parallel:
            return self._read(ids, self._table.value)
        count = self._table.shape[0]
        rows = self._read(ids % count, self._table.value)
        return self._parallel.sum(rows.masked_fill_((ids // count != self._parallel.rank)[..., None], 0))


class Head:
    """Every rank gets the same bits for every token of the vocabulary, so all sample alike."""

    def __init__(self, shop: Workshop, name: str, vocab_size: int, max_rows: int) -> None:
        self._product = Linear(shop, name, precise=True, max_rows=max_rows)
        self._parallel, self._is_whole = shop.parallel, self._product.outputs == vocab_size

    def __call__(self, features: Tensor) -> Tensor:
        logits = self._product(features)
        if self._parallel.ranks == 1:
            return logits
        if self._is_whole:
            return self._parallel.sum(logits.zero_() if self._parallel.rank else logits)
        return self._parallel.gather(logits).transpose(0, 1).flatten(1)


class AddNorm:
    """Adds `scale` times an update to the residual stream, in place, and returns the stream's norm."""

    def __init__(self, shop: Workshop, name: str, epsilon: float, scale: float) -> None:
        self._weight = shop.parameters.claim(name)
        self._scale = scale
        problem = NormProblem(shop.device, shop.dtype, self._weight.shape[0], epsilon)
        self._add_norm = shop.library.bind(ADD_NORM, problem, shop.max_tokens)

    def __call__(self, residual: Tensor, update: Tensor) -> Tensor:
        normed: Tensor = self._add_norm(update, residual, self._weight.value, self._scale)
        return normed


class Heads:
    """Views each row as heads, and norms, turns and gates them, as far as it was asked to."""

    def __init__(
        self,
        shop: Workshop,
        heads: int,
        size: int,
        weight: str | None = None,
        norm: Norm | None = None,
        turn: Turn | None = None,
        angles: Tensor | None = None,
        *,
        gated: bool = False,
    ) -> None:
        self._weight = shop.parameters.claim(weight) if weight else None
        self._bias = shop.parameters.claim(f"{weight}.bias") if norm and norm.centered else None
        self._heads, self._angles = heads, angles
        problem = NormRotateProblem(shop.device, shop.dtype, heads, size, norm, turn, gated)
        self._run = shop.library.bind(NORM_ROTATE, problem, shop.max_tokens)

    def __call__(self, rows: Tensor, positions: Tensor | None = None, gates: Tensor | None = None) -> Tensor:
        heads = rows if rows.ndim == 3 else rows.unflatten(1, (self._heads, -1))
        weights = (each and each.value for each in (self._weight, self._bias))
        result: Tensor = self._run(heads, *weights, positions, self._angles, gates)
        return result


class FeedForward:
    def __init__(
        self, shop: Workshop, prefix: str, limit: float | None = None, *, summed: bool = True
    ) -> None:
        self._gate_up = Linear(shop, f"{prefix}gate", f"{prefix}up")
        self._down = Linear(shop, f"{prefix}down", summed=summed)
        problem = ActivationProblem(shop.device, shop.dtype, self._gate_up.outputs // 2, limit)
        self._activate = shop.library.bind(ACTIVATION, problem, shop.max_tokens)

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        return self._down(self._activate(self._gate_up(rows)))
