// SPDX-License-Identifier: Apache-2.0
// FP8, FP4 and integer weights on their way through a pipeline's stages. Needs the constants PANELS, INPUT_BYTES, OUTPUTS
// and UP, which says that the matrix has OUTPUTS gates and then as many up values.
#pragma once
#include <formats/scaled.cuh>
#include <gemm/wgmma/tile_product.cuh>

using Weights = Matrix<Format, K>;
constexpr int LINES = 16 * CONSUMER_WARPS * N_TILES;
constexpr int LANE_LINES = 2 * N_TILES;
constexpr int LANE_OUTPUTS = UP ? N_TILES : LANE_LINES;
constexpr int TILE_OUTPUTS = 8 * CONSUMER_WARPS * LANE_OUTPUTS;
// A stage holds PANELS times 64 inputs of each row of the tile in INPUT_BYTES, then a line of codes for each row,
// and then the lines' scales.
constexpr int STEPS = K / (64 * PANELS);
constexpr int PANEL_CODES = 8 / Weights::RUNS;
constexpr int LINE_VECS = PANELS * PANEL_CODES;
constexpr int GROUP_SIZE = Weights::Groups::SIZE;
constexpr int LINE_GROUPS = GROUP_SIZE ? (64 * PANELS + GROUP_SIZE - 1) / GROUP_SIZE : Weights::FOUR_BITS ? LINE_VECS : 1;
constexpr int LINE_SCALES = Weights::SCALE_BYTES * LINE_GROUPS;
constexpr int CODES = TILE_M * INPUT_BYTES / 16;
constexpr int SCALES = CODES + LINES * LINE_VECS;
static_assert(SCALES + LINES * LINE_SCALES / 16 <= STAGE_VECS);

// A lane's lines are 8 apart. They hold neighbouring outputs, which it stores at once; with UP, gates and up values.
INLINE int row_of(u32 line) {
  const int lane = line / (8 * LANE_LINES) * 8 + line % 8;
  const int j = line / 8 % LANE_LINES;
  return lane * LANE_OUTPUTS + (UP ? j / 2 + j % 2 * OUTPUTS : j);
}

// Where a producer thread's codes start, in a tile from `first_row` on. Each step moves that by LINE_VECS.
INLINE const Vec* first_codes(const Weights& weights, i64 first_row) {
  return weights.codes + (first_row + row_of(threadIdx.x / LINE_VECS)) * Weights::VECS + threadIdx.x % LINE_VECS;
}

INLINE void copy_weights(Vec* stage, const Vec* codes, const Weights& weights, i64 first_row, int step) {
  const int line = threadIdx.x / LINE_VECS;
  const int vec = threadIdx.x % LINE_VECS;
#pragma unroll
  for (int first = 0; first < LINES; first += PRODUCER_THREADS / LINE_VECS)
    cp_async_prefetch<16>(stage + CODES + first * LINE_VECS + swizzled<LINE_VECS>(line, vec),
                          codes + row_of(first) * Weights::VECS);
#pragma unroll
  for (int first = 0; first < LINES; first += PRODUCER_THREADS)
    cp_async_prefetch<LINE_SCALES>(reinterpret_cast<u8*>(stage + SCALES) + (first + threadIdx.x) * LINE_SCALES,
                                   weights.scales_of(first_row + row_of(first + threadIdx.x), step * LINE_VECS));
}

// A word of each vector is just what a lane holds of an mma's left side.
struct Reader {
  int first_line;

  struct Codes {
    u32 words[PANEL_CODES / 2][4], scales[2][2];  // for each of a lane's two lines, and each 32 inputs
  };

  INLINE Codes read(const Vec* stage, int panel, int n_tile) const {
    const int lane = threadIdx.x % 32;
    const int line = first_line + 16 * n_tile;
    Codes codes;
#pragma unroll
    for (int i = 0; i < PANEL_CODES / 2; ++i)
      ldmatrix_x4(codes.words[i],
                  stage + CODES + swizzled<LINE_VECS>(line + lane % 16, panel * PANEL_CODES + 2 * i + lane / 16));
#pragma unroll
    for (int i = 0; i < (GROUP_SIZE ? 4 : 2); ++i) {
      const int half = i % 2;
      const int byte = GROUP_SIZE ? (2 * panel + i / 2) * LINE_GROUPS / (2 * PANELS) * Weights::SCALE_BYTES
                                  : Weights::FOUR_BITS * panel * PANEL_CODES * Weights::SCALE_BYTES;
      const u32 scales = reinterpret_cast<const u32*>(stage + SCALES)
                             [(line + 8 * half + lane / 4) * (LINE_SCALES / 4) + byte / 4] >> byte % 4 * 8;
      codes.scales[half][i / 2] = is_same<Format, MxFp8> ? scales & 0xFF : scales;
    }
    return codes;
  }

  INLINE void decode(const Codes& codes, u32 (&fragments)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * PANEL_CODES; ++i) {
      const int vec = i / 2;
      const int half = i % 2;
      const Piece piece = {{codes.words[i / 4][i % 4]}, codes.scales[half][GROUP_SIZE ? vec * Weights::RUNS / 4 : 0]};
#pragma unroll
      for (int run = 0; run < Weights::RUNS; ++run) {
        const int eighth = Weights::inputs_of(vec, run);
        fragments[eighth / 2][eighth % 2 * 2 + half] = Weights::pair(piece, run, 0, vec);
      }
    }
  }
};
template <> constexpr bool HOLDS_BACK_READS<Reader> = true;
