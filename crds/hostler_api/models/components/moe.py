# SPDX-License-Identifier: Apache-2.0
"""A mixture of experts (MoE): a router, the routed experts, and perhaps a shared one. TP splits each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from hostler_api.models.components.base import FeedForwardSpec
from hostler_api.models.components.mlp import MLPModules
from hostler_api.models.rank_slices import RankSlices
from hostler_api.models.weight import INPUT_AXIS, OUTPUT_AXIS, CheckpointTensor, Scope, Weight, with_bias
from hostler_kernels.activation import SILU, Activation

# `transformers` holds a layer's experts in two tensors, and can save them so. The rename gives each a module.
STACKED_EXPERTS = ("experts.gate_up_proj.weight", "experts.down_proj.weight")
STACKED_RENAME = (r"(experts\.(?:gate_up|down)_proj)\Z", r"\1.weight")


@dataclass(frozen=True, kw_only=True)
class MoENames:
    """The checkpoint's names for an MoE layer. All lie inside `module`."""

    module: str = "mlp"
    router: str = "gate"
    correction_bias: str = "gate.e_score_correction_bias"
    expert_scales: str = "gate.per_expert_scale"
    shared_expert: str = "shared_experts"
    expert: MLPModules = field(default_factory=MLPModules)
    stacked: tuple[str, str] | None = None  # The gate-up and the down tensor that hold all experts.
    interleaves: bool = False  # There, gate and up rows alternate, and plain matrices are [inputs, outputs].


@dataclass(frozen=True, kw_only=True)
class MoESpec(FeedForwardSpec):
    num_experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool  # A token's `topk_weights` add up to 1, before `routed_scale`.
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    routed_scale: float = 1.0
    score_scale: float = 1.0  # It multiplies the router's scores before a softmax.
    scales_experts: bool = False  # After a softmax, a learned factor multiplies each expert's weight.
    num_groups: int = 1  # Groups of neighbouring experts, of which a token picks from its `top_groups` best.
    top_groups: int = 1
    hash_vocab_size: int | None = None  # If set, a table of this many token ids gives the experts.
    activation: Activation = SILU
    bias: bool = False  # The router and the routed experts' matrices have biases.
    shared_intermediate_size: int = 0  # The size of the expert that every token runs, or 0.
    gates_shared_expert: bool = False

    names: MoENames = field(default_factory=MoENames)
    is_stacked: bool = False  # The checkpoint has `names.stacked`, rather than three tensors an expert.
    is_transposed: bool = False  # Those are plain matrices of `names.interleaves`.
    has_stacked_biases: bool = False
    is_padded: bool = False  # Zeros fill each rank's experts up to the sizes that the fastest routes need.
    is_block_fp8: bool = False  # The routes need whole blocks, so `is_padded` pads the hidden size too.
    rank_slices: RankSlices | None = None

    @property
    def has_correction_bias(self) -> bool:
        """Whether a bias on the scores takes part in choosing the experts."""
        return self.scoring != "softmax" and not self.hash_vocab_size

    def weights(self, scope: Scope) -> Iterator[Weight]:
        scope = scope.inside(self.names.module)
        router = scope.replicated("router", self.names.router, self.num_experts, scope.hidden_size)
        yield from with_bias(router, self.bias)
        if self.hash_vocab_size:
            shape = (self.hash_vocab_size, self.top_k)
            table = scope.weight("experts_by_token", "gate.tid2eid", shape, "integers", held_as="int64")
            yield replace(table, distinct_below=self.num_experts)
        if self.has_correction_bias:
            yield scope.float32("expert_bias", self.names.correction_bias, (self.num_experts,))
        if self.scales_experts:
            tensor = self.names.expert_scales
            yield scope.weight("expert_scales", tensor, (self.num_experts,), "norm", held_as="float32")
        if self.gates_shared_expert:
            gate = scope.replicated("shared_share", "shared_expert_gate", 1, scope.hidden_size)
            yield gate.fused_after(self.num_experts)
        if self.shared_intermediate_size:
            shared = scope.inside(self.names.shared_expert, prefix="shared_")
            yield from self.names.expert.matrices(shared, self.shared_intermediate_size)
        yield from self._routed_experts(scope)

    def as_stored(self, scope: Scope, names: Collection[str]) -> Self:
        if self.names.stacked is None:
            return self
        down = scope.inside(self.names.module).stored_name(self.names.stacked[1])
        first = scope.inside(self.names.module).stored_name("experts.0.down_proj")
        if any(f"{first}.{codes}" in names for codes in ("weight", "weight_packed", "qweight")):
            return replace(self, is_stacked=False, is_transposed=False, has_stacked_biases=False)
        if not self.names.interleaves:
            return replace(self, is_stacked=True) if down in names or f"{down}_packed" in names else self
        module = down.removesuffix(".weight")
        return replace(
            self,
            is_stacked=down in names or f"{module}.blocks" in names,
            is_transposed=down in names,
            has_stacked_biases=f"{module}.bias" in names,
        )

    def shard(self, tp_size: int) -> Self:
        return replace(
            self,
            intermediate_size=self.intermediate_size // tp_size,
            shared_intermediate_size=self.shared_intermediate_size // tp_size,
        )

    def activations_per_token(self, hidden_size: int) -> int:
        return self.top_k * (self.intermediate_size + hidden_size)

    def _routed_experts(self, scope: Scope) -> Iterator[Weight]:
        """Yields the gate, up and down weights, each [experts, outputs, inputs], and any biases."""
        matrices = self.names.expert.matrices(scope.inside("experts.{expert}"), self.intermediate_size)
        if self.is_stacked:
            tensors = self._stacked_tensors(scope)
        else:
            slices = self.rank_slices.count_in(scope.layer) if self.rank_slices else 0
            tensors = [replace(matrix.stored, slices=slices) for matrix in matrices]
        for matrix, stored, stacked in zip(matrices, tensors, self._stacked_biases(scope), strict=True):
            padded_axes = self._padded_axes(matrix)
            yield replace(
                matrix, shape=(self.num_experts, *matrix.shape), stored=stored, padded_axes=padded_axes
            )
            for bias in with_bias(matrix, self.bias)[1:]:
                yield replace(
                    bias,
                    shape=(self.num_experts, *bias.shape),
                    stored=stacked or bias.stored,
                    padded_axes=(-1,) if OUTPUT_AXIS in padded_axes else (),
                )

    def _padded_axes(self, matrix: Weight) -> tuple[int, ...]:
        """The hidden size is padded only in MXFP4 and block-FP8. No route for plain weights gains by it."""
        if not self.is_padded or matrix.split_axis is None:
            return ()
        has_blocks = self.names.interleaves and self.is_stacked and not self.is_transposed
        return (OUTPUT_AXIS, INPUT_AXIS) if has_blocks or self.is_block_fp8 else (matrix.split_axis,)

    def _stacked_tensors(self, scope: Scope) -> list[CheckpointTensor]:
        assert self.names.stacked is not None
        gate_up, down = map(scope.stored_name, self.names.stacked)
        gate_up_shape = (self.num_experts, 2 * self.intermediate_size, scope.hidden_size)
        row_step, first_up = (2, 1) if self.names.interleaves else (1, self.intermediate_size)
        tensors = [
            CheckpointTensor(gate_up, gate_up_shape, row_step=row_step),
            CheckpointTensor(gate_up, gate_up_shape, row_step=row_step, first_row=first_up),
            CheckpointTensor(down, (self.num_experts, scope.hidden_size, self.intermediate_size)),
        ]
        return [replace(tensor, is_transposed=self.is_transposed) for tensor in tensors]

    def _stacked_biases(self, scope: Scope) -> Sequence[CheckpointTensor | None]:
        if not self.has_stacked_biases:
            return [None] * 3
        return [
            replace(matrix, name=f"{matrix.modules()[0]}.bias", shape=matrix.shape[:-1], is_transposed=False)
            for matrix in self._stacked_tensors(scope)
        ]
