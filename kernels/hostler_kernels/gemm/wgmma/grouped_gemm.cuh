// SPDX-License-Identifier: Apache-2.0
// The skeleton of the experts' grouped GEMMs. Needs the constants EXPERTS, K, TILE_M, N_TILES and CTAS_PER_SM.
//
// Thread blocks are persistent, so the next tile's weights arrive while this one's sums leave.
//   lists [EXPERTS, tokens]: each expert's assignments, from expert_lists.py
#pragma once
#include <gemm/wgmma/tile_product.cuh>
#include <runtime/cuda/warp.cuh>

struct Tile {
  int projection, expert, column, num_rows;
  const int* assignments;

  // FAN_OUT assignments read the same row of the inputs.
  template <int FAN_OUT> INLINE InputLoader inputs(int row_vecs = K / 8) const {
    return InputLoader(num_rows, [this](u32 row) { return u32(assignments[row]) / FAN_OUT; }, row_vecs);
  }
};

// Each expert has MATRICES matrices.
template <int MATRICES, int TILES_PER_MATRIX> struct TileScheduler {
  static constexpr int ALL_MATRICES = MATRICES * EXPERTS;
  static constexpr int UNIT = 16;
  Pipeline pipeline;
  int counts[ALL_MATRICES], ends[ALL_MATRICES];

  // `count_of` takes a projection and an expert.
  template <class Size> INLINE void count(Size count_of) {
#pragma unroll 1
    for (u32 matrix = threadIdx.x; matrix < ALL_MATRICES; matrix += THREADS)
      counts[matrix] = count_of(matrix / EXPERTS, matrix % EXPERTS);
    __syncthreads();
    for (int first = 0, before = 0; threadIdx.x < 32 && first < ALL_MATRICES; first += 32) {
      const int matrix = first + threadIdx.x;
      int total = matrix < ALL_MATRICES ? (counts[matrix] + TILE_M - 1) / TILE_M : 0;
      int end = total;
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2) {
        const int other = __shfl_xor_sync(0xFFFFFFFF, total, bit);
        total += other;
        end += threadIdx.x & bit ? other : 0;
      }
      if (matrix < ALL_MATRICES) ends[matrix] = before + end;
      before += total;
    }
    pipeline.prepare();
  }

  // `list_of` gives an expert's assignments.
  template <class Lists, class Produce, class Consume> INLINE void run(Lists list_of, Produce produce, Consume consume) {
    if (is_producer()) {
      if constexpr (CTAS_PER_SM == 1) keep_registers<56>();
      for_each_tile(list_of, produce);
      pipeline.finish();
    } else {
      if constexpr (CTAS_PER_SM == 1) keep_registers<CONSUMER_WARPS == 8 ? 224 : 104>();
      for_each_tile(list_of, consume);
    }
  }

  template <class Lists, class Work> INLINE void for_each_tile(Lists list_of, Work work) {
#pragma unroll 1
    for (u32 tile_id = blockIdx.x, iteration = 0; has(tile_id); tile_id += gridDim.x)
      work(pipeline, iteration, find(tile_id, list_of));
  }

  INLINE bool has(u32 tile_id) const { return tile_id < ends[ALL_MATRICES - 1] * TILES_PER_MATRIX; }

  // A whole warp calls it.
  template <class Lists> INLINE Tile find(u32 tile_id, Lists list_of) const {
    const int tile = tile_id / TILES_PER_MATRIX;
    const int matrix = warp_count(ALL_MATRICES, [&](int other) { return ends[other] <= tile; });
    // A matrix's tiles divide its assignments evenly, in whole units.
    const u32 size = counts[matrix];
    const u32 num_tiles = (size + TILE_M - 1) / TILE_M;
    const u32 index = num_tiles - (ends[matrix] - tile);
    const u32 units = (size + UNIT - 1) / UNIT;
    const u32 begin = units * index / num_tiles * UNIT;
    const int expert = matrix % EXPERTS;
    const int num_rows = min(units * (index + 1) / num_tiles * UNIT, size) - begin;
    return {matrix / EXPERTS, expert, int(tile_id % TILES_PER_MATRIX), num_rows, list_of(expert) + begin};
  }
};

// Multiplies with the narrowest instruction that holds the tile's assignments.
// `store` takes an assignment, and a lane's sums for it.
template <class Value, int PANELS, int WIDTH = TILE_M, class Reader, class Store>
INLINE void multiply_tile(Pipeline& pipeline, u32& iteration, const Tile& tile, const Reader& reader, Store store) {
  constexpr int NARROWER = WIDTH > (WGMMA ? 64 : 32) ? WIDTH - 16 : WIDTH / 2;
  if constexpr (NARROWER >= (TILE_M <= MAX_MMA_ROWS ? 8 : WGMMA ? 32 : 16))
    if (tile.num_rows <= NARROWER)
      return multiply_tile<Value, PANELS, NARROWER>(pipeline, iteration, tile, reader, store);
  float sums[N_TILES][64];
  multiply<Value, PANELS, WIDTH>(pipeline, iteration, K / (64 * PANELS), sums, reader);
  int assignments[WIDTH / 4];
#pragma unroll
  for (int j = 0; j < WIDTH / 4; ++j) assignments[j] = input_row(j) < tile.num_rows ? tile.assignments[input_row(j)] : -1;
#pragma unroll
  for (int j = 0; j < WIDTH / 4; ++j) {
    float column[2 * N_TILES];
    gather_sums(sums, j, column);
    if (assignments[j] >= 0) store(assignments[j], column);
  }
}
