// SPDX-License-Identifier: Apache-2.0
// What gated_delta_solve.cu leaves for gated_delta_scan.cu: a record for each head of each tile of 64 tokens.
// As in chunked.py, a prompt is divided into segments where its state is to be saved, and each starts a new tile.
#pragma once
#include <ops/gated_delta/gates.cuh>
#include <runtime/cuda/pipeline.cuh>

constexpr int TILE = 64;
constexpr int PANEL_VECS = 8 * TILE;
static_assert(KEY_DIM == 128 && VALUE_DIM == 128 && WIDTH % 8 == 0 && !BY_CHANNEL);

// A token's factors. They scale the state at its key, its error, the state at its query, its update at the tile's end,
// and the state at the tile's end.
enum { AT_KEY, BETA, AT_QUERY, UPDATE_AT_END, STATE_AT_END, FACTORS };

// In global memory a matrix lies as [vector, line], and in shared memory as a panel.
struct TileRecord {
  Vec inverse[PANEL_VECS];    // A line has the weights of one token's error in every token's update.
  Vec attention[PANEL_VECS];  // A line has the weights of every token's update in one token's result.
  float factors[FACTORS][TILE];
};
static_assert(sizeof(TileRecord) == RECORD_BYTES);

// Walks a prompt's tiles. `save` counts the step's saves up to `start`.
struct TileWalk {
  const int* save_ends;
  int start, end, prompt_end, save;

  INLINE TileWalk(const int* chunk, const int* save_ends)
      : save_ends(save_ends), start(chunk[FIRST]), prompt_end(chunk[FIRST] + chunk[COUNT]), save(0) {
    while (save_ends[save] <= start) ++save;
    end = min(save_ends[save], prompt_end);
  }

  INLINE bool has_segment() const { return start < prompt_end; }
  INLINE void next_segment() {
    start = end;
    if (has_segment()) end = min(save_ends[++save], prompt_end);
  }

  // No two tiles of a step have the same. The last axis of the grid is the prompt.
  INLINE i64 record(int head) const { return i64(start / TILE + blockIdx.z + save) * HEADS + head; }
};

// A warpgroup copies 128 values of each of a tile's tokens into two panels, with zeros past the segment's end.
INLINE void copy_tokens(Vec* panels, const Value* inputs, int column, const TileWalk& walk) {
  const u32 line = threadIdx.x / 16;
  const Vec* source = reinterpret_cast<const Vec*>(inputs + i64(walk.start + line) * WIDTH + column) + threadIdx.x % 16;
  Vec* target = panels + threadIdx.x / 8 % 2 * PANEL_VECS + swizzled(line, threadIdx.x % 8);
#pragma unroll
  for (int token = 0; token < TILE; token += 8)
    cp_async_or_zero(target + 8 * token, source + token * (WIDTH / 8), token < walk.end - walk.start - int(line));
}
