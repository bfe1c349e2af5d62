// SPDX-License-Identifier: Apache-2.0
// One tile's product in a pipelined GEMM. Needs the constants K, TILE_M, N_TILES and CTAS_PER_SM.
//
// Weights are decoded in registers and take wgmma's fixed M side, so a tile may have any multiple of 16 rows of inputs, up
// to TILE_M. Each consumer warpgroup takes N_TILES times 64 rows of weights, and decodes while the other multiplies.
// Without WGMMA each warp multiplies its own rows with mma, which takes the same fragments and gives the same sums.
// A stage starts with panels of 64 inputs for each row of the tile.
#pragma once
#include <runtime/cuda/mma.cuh>
#include <runtime/cuda/pipeline.cuh>

constexpr int MAX_MMA_ROWS = 16;

// The inputs that one producer thread copies.
struct InputLoader {
  static constexpr int ROWS_PER_THREAD = TILE_M / 16;
  u32 starts[ROWS_PER_THREAD];
  int remaining;

  // `source` gives the row of the inputs for each row of the tile.
  template <class Source> INLINE InputLoader(int num_rows, Source source) : remaining(num_rows - threadIdx.x / 8) {
#pragma unroll
    for (int j = 0; j < ROWS_PER_THREAD; ++j)
      starts[j] = 16 * j < remaining ? source(threadIdx.x / 8 + 16 * j) * (K / 8) + threadIdx.x % 8 : 0;
  }

  // Rows past the tile's last hold stale values, which reach only their own sums.
  template <int PANELS> INLINE void copy(Vec* stage, const Vec* inputs) const {
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD * PANELS; ++i)
      if (i / PANELS * 16 < remaining)
        cp_async(stage + (i % PANELS * TILE_M + i / PANELS * 16) * 8 + swizzled(threadIdx.x / 8, threadIdx.x % 8),
                 inputs + starts[i / PANELS] + i % PANELS * 8);
  }
};

// A wgmma takes as long for 8 assignments as for 32, so each warp multiplies a few by itself, with mma.
template <class Value, int WIDTH>
INLINE void multiply_by_warp(float (&sums)[64], const u32 (&fragments)[4][4], const Vec* panel) {
#pragma unroll
  for (int i = 0; i < WIDTH / 4; ++i) {
    u32 values[4];
    ldmatrix_x4(values, panel + swizzled(i / 2 * 8 + threadIdx.x % 8, i % 2 * 4 + threadIdx.x % 32 / 8));
#pragma unroll
    for (int step = 0; step < 2; ++step)
      add_mma<Value>(sums + i / 2 * 4, fragments[i % 2 * 2 + step], values[2 * step], values[2 * step + 1]);
  }
}

// While the wgmmas of 64 rows run, the next 64 are decoded, from codes that were read before those began.
template <class Value, int PANELS, int WIDTH, class Reader>
INLINE void multiply_steps(Pipeline& pipeline, u32& iteration, int steps, float (&sums)[N_TILES][64],
                           const Reader& reader) {
  constexpr int PRODUCTS_PER_STEP = PANELS * N_TILES;
  constexpr bool OVERLAPS = CTAS_PER_SM == 1;  // a second thread block leaves no registers for it
  u32 fragments[2][4][4];
#pragma unroll
  for (int i = 0; i < N_TILES * 64; ++i) sums[i / 64][i % 64] = 0;
  fence_registers(sums);
  const Vec* stage;
  if (OVERLAPS) reader.decode(reader.read(stage = pipeline.wait(iteration), 0, 0), fragments[0]);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++iteration) {
    if (!OVERLAPS) stage = pipeline.wait(iteration);
#pragma unroll
    for (int i = 0; i < PRODUCTS_PER_STEP; ++i) {
      const Vec* panel = stage + i / N_TILES * 8 * TILE_M;
      const int next = (i + OVERLAPS) % PRODUCTS_PER_STEP;
      // The last step stands in for its own next, since a branch would make the compiler wait for every wgmma.
      if (OVERLAPS && !next) stage = pipeline.wait(iteration + (step + 1 < steps));
      const auto codes = reader.read(stage, next / N_TILES, next % N_TILES);
      if (!OVERLAPS) reader.decode(codes, fragments[i % 2]);
      if constexpr (TILE_M <= MAX_MMA_ROWS) {
        multiply_by_warp<Value, WIDTH>(sums[i % N_TILES], fragments[i % 2], panel);
      } else {
        const i64 descriptor = smem_descriptor<1>(panel);
        wgmma_fence();
#pragma unroll
        for (int k_step = 0; k_step < 4; ++k_step)
          wgmma_rs<Value, WIDTH>(sums[i % N_TILES], fragments[i % 2][k_step], descriptor + 2 * k_step);
        wgmma_commit();
        wgmma_wait<OVERLAPS>();
      }
      if (OVERLAPS) reader.decode(codes, fragments[next % 2]);
    }
    // A wgmma that outlasted a step would keep its registers through every other width's loop.
    if (OVERLAPS) fence_registers(fragments[0]), wgmma_wait<0>();
    pipeline.release(iteration);
  }
  fence_registers(sums);
}

// Beside a short decoder, the compiler would read a whole panel's inputs at once, and spill.
template <class Reader> constexpr bool HOLDS_BACK_READS = false;

// The same with mma. A warp reads each input once for all of its rows, since shared memory would otherwise bound it.
template <class Value, int PANELS, int WIDTH, class Reader>
INLINE void multiply_steps_by_warp(Pipeline& pipeline, u32& iteration, int steps, float (&sums)[N_TILES][64],
                                   const Reader& reader) {
  constexpr int UNITS = (WIDTH + 15) / 16;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < N_TILES * 64; ++i) sums[i / 64][i % 64] = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++iteration) {
    const Vec* stage = pipeline.wait(iteration);
#pragma unroll 1  // or else the compiler decodes so far ahead that it spills
    for (int panel = 0; panel < PANELS; ++panel) {
      u32 fragments[N_TILES][4][4];
#pragma unroll
      for (int n = 0; n < N_TILES; ++n) reader.decode(reader.read(stage, panel, n), fragments[n]);
      // With 16 inputs of 16 assignments at a time, no product waits for its neighbour.
#pragma unroll
      for (int i = 0; i < 4 * UNITS; ++i) {
        const int k_step = i / UNITS;
        const int first = i % UNITS * 16;
        if (HOLDS_BACK_READS<Reader> && WIDTH > 32 && i > 0 && !first) __syncwarp();
        u32 values[4];
        const int place = swizzled(lane / 16 * 8 + lane % 8, 2 * k_step + lane / 8 % 2);
        if constexpr (HOLDS_BACK_READS<Reader>) ldmatrix_x4_at(values, stage + panel * TILE_M * 8 + place, 8 * first);
        else ldmatrix_x4(values, stage + (panel * TILE_M + first) * 8 + place);
#pragma unroll
        for (int n = 0; n < N_TILES; ++n) {
          add_mma<Value>(sums[n] + first / 2, fragments[n][k_step], values[0], values[1]);
          if (WIDTH > 8) add_mma<Value>(sums[n] + first / 2 + 4, fragments[n][k_step], values[2], values[3]);
        }
      }
    }
    pipeline.release(iteration);
  }
}

// Multiplies WIDTH rows of inputs over `steps` stages.
// `reader` reads and decodes a warp's 16 rows of each 64, for one panel.
template <class Value, int PANELS, int WIDTH, class Reader>
INLINE void multiply(Pipeline& pipeline, u32& iteration, int steps, float (&sums)[N_TILES][64], const Reader& reader) {
  if constexpr (WGMMA) multiply_steps<Value, PANELS, WIDTH>(pipeline, iteration, steps, sums, reader);
  else multiply_steps_by_warp<Value, PANELS, WIDTH>(pipeline, iteration, steps, sums, reader);
}

// A lane has sums for a quarter of the rows of inputs. This is its j-th.
INLINE int input_row(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

// Gathers its sums for that row: two of each 64 rows of weights, 8 rows apart.
INLINE void gather_sums(const float (&sums)[N_TILES][64], int j, float (&column)[2 * N_TILES]) {
#pragma unroll
  for (int row = 0; row < 2 * N_TILES; ++row) column[row] = sums[row / 2][j / 2 * 4 + row % 2 * 2 + j % 2];
}
