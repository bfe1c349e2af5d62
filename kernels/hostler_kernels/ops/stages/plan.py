# SPDX-License-Identifier: Apache-2.0
"""How a stage's thread blocks divide its product. The contracts ask this too, so it imports no kernel."""

from hostler_kernels.gemm.gemv.plan import Limits, Tile, choose_tile, limits_for
from hostler_kernels.ops.stages.reference import RotaryProblem, StageProblem

_MAX_CLUSTER = 8  # thread blocks, on every card that has clusters
_MAX_NORMED_VECS = 4  # of inputs, that one lane's registers can hold for their norm


def stage_tile(problem: StageProblem, tokens: int) -> Tile | None:
    """Returns None if a thread block cannot hold that many tokens' inputs for their norm."""
    format = problem.linear.format
    if not problem.norm:
        return _tile(problem, tokens, limits_for(problem, format, tokens))
    # More warps, with fewer steps each, share the norm's work.
    for steps in (4, 2, 1):
        tile = _tile(problem, tokens, Limits(warp_steps=steps))
        if tile.lane_vecs(format) <= _MAX_NORMED_VECS:
            return tile if tile.rounds == 1 else None
    return None


def _tile(problem: StageProblem, tokens: int, limits: Limits) -> Tile:
    linear = problem.linear
    if tokens == 1:  # A fifth step's registers would halve the thread blocks that an SM holds.
        limits = limits._replace(max_steps=min(4, limits.max_steps))
    min_rows = 2
    if isinstance(problem, RotaryProblem) and problem.rope.norm_epsilon is not None:
        min_rows = max(2, problem.rope.head_dim // _MAX_CLUSTER)
    tile = choose_tile(
        problem,
        linear.format,
        limits,
        n=linear.out_features,
        k=linear.in_features,
        tokens=tokens,
        min_rows=min_rows,
    )
    # An epilogue has a thread for each token and pair of rows.
    return tile._replace(warps=max(tile.warps, tokens // 4))
