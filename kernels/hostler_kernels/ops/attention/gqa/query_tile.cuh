// SPDX-License-Identifier: Apache-2.0
// Divides a step's prefill chunks into tiles of TOKENS tokens, as `count_tiles` counts them.
#pragma once
#include <runtime/cuda/warp.cuh>

struct QueryTile {
  int prompt;
  int first_token;  // among the step's
  int left;         // the chunk's tokens from that one on; none if the tile is a spare one

  // Each chunk's tiles start one later than its tokens alone would say, which leaves room for ragged ends.
  // `prompts` has the plan's rows for those chunks.
  static INLINE QueryTile find(const int* prompts, int num_prompts, int tile) {
    const auto first_tile = [=](int index) {
      return u32(prompts[index * PLAN_WIDTH + FIRST] - prompts[FIRST]) / TOKENS + index;
    };
    const int index = warp_count(num_prompts, [=](int other) { return first_tile(other) <= tile; }) - 1;
    const int* entry = prompts + index * PLAN_WIDTH;
    const int skipped = (tile - first_tile(index)) * TOKENS;
    return {index, entry[FIRST] + skipped, entry[COUNT] - skipped};
  }

  INLINE int tokens() const { return min(left, TOKENS); }
};
