# SPDX-License-Identifier: Apache-2.0
"""How a stage's thread blocks divide its product. The contracts ask this too, so it imports no kernel."""

from hostler_kernels.gemm.gemv.plan import MAX_STEPS, WARP_STEPS, Tile, choose_tile
from hostler_kernels.ops.stages.reference import RotaryProblem, StageProblem

MAX_CLUSTER = 8  # thread blocks, on every card that has clusters
# The vectors of inputs that one lane norms: as many as it should, and as many as its registers can hold.
NORMED_VECS = 2
_MAX_NORMED_VECS = 4


def stage_tile(problem: StageProblem, tokens: int) -> Tile | None:
    """Returns None if a thread block cannot hold that many tokens' inputs for their norm."""
    linear = problem.linear
    # One token's product lives on its occupancy, which a fifth step's registers would halve.
    max_steps = WARP_STEPS if tokens == 1 else MAX_STEPS
    min_rows = 2
    if isinstance(problem, RotaryProblem) and problem.rope.norm_epsilon is not None:
        min_rows = max(2, problem.rope.head_dim // MAX_CLUSTER)

    def with_steps(warp_steps: int) -> Tile:
        tile = choose_tile(
            problem,
            linear.format,
            n=linear.out_features,
            k=linear.in_features,
            tokens=tokens,
            min_rows=min_rows,
            warp_steps=warp_steps,
            max_steps=max_steps,
        )
        # An epilogue has a thread for each token and pair of rows.
        return tile._replace(warps=max(tile.warps, tokens // 4))

    if not problem.norm:
        return with_steps(WARP_STEPS)
    # More warps, with fewer steps each, share the norm's work.
    tiles = [with_steps(steps) for steps in (4, 2, 1)]
    tile = next((tile for tile in tiles if tile.lane_vecs(linear.format) <= NORMED_VECS), tiles[-1])
    return tile if tile.rounds == 1 and tile.lane_vecs(linear.format) <= _MAX_NORMED_VECS else None
