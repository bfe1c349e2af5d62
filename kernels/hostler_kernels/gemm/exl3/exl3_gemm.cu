// SPDX-License-Identifier: Apache-2.0
// A GEMM of transformed inputs with EXL3 tiles, which are decoded in registers straight into the mma. Bound by the
// decoder's integer instructions, so each tile is decoded once for all of a thread block's rows.
//
// A thread block takes 128 columns of one matrix over one split of K. A strip is one row of 16 by 16 tiles, across
// the outputs, and each warp takes two tiles of every strip.
//   inputs [matrices, SLICES, rows, K]    sums [matrices, SLICES, SPLITS, rows, N]
// A launch serves the experts of one HALF_BITS, and the thread blocks of any other leave at once.
#include <gemm/align/row_tile.cuh>
#include <formats/exl3.cuh>

constexpr int STRIPS = 4;
constexpr int STEPS = K / (16 * STRIPS) / SPLITS;
constexpr int ROW_VECS = 2 * STRIPS + 1;  // one of padding spreads the rows over the banks
constexpr int STAGE_VECS = TILE_M * ROW_VECS + STRIPS * 8 * HALF_BITS;
constexpr int STAGES = 3072 / STAGE_VECS < 4 ? 3072 / STAGE_VECS : 4;  // within 48 KiB

// `inputs` and `matrix` point at the split's start, and `sums` at the thread block's first column.
INLINE void multiply(const RowTile& row_tile, const Vec* inputs, const Vec* matrix, float* sums, Vec* shared) {
  constexpr int STRIP_VECS = 8 * HALF_BITS;
  constexpr int ROWS_PER_THREAD = (TILE_M + 15) / 16;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const Vec* strip = matrix + (warp * (N / 16) + blockIdx.x * 8) * HALF_BITS + lane;
  const Vec* rows[ROWS_PER_THREAD];
#pragma unroll
  for (int j = 0; j < ROWS_PER_THREAD; ++j)
    rows[j] = inputs + row_tile.row(min(16 * j + int(threadIdx.x) / 8, row_tile.num_rows - 1)) * (K / 8) + lane % 8;

  const auto fetch = [&](int step) {
    Vec* stage = shared + step % STAGES * STAGE_VECS;
    if (step < STEPS) {
#pragma unroll
      for (int j = 0; j < ROWS_PER_THREAD; ++j) {
        const int tile_row = 16 * j + threadIdx.x / 8;
        if (tile_row < row_tile.num_rows) cp_async(stage + tile_row * ROW_VECS + lane % 8, rows[j] + step * 2 * STRIPS);
      }
#pragma unroll
      for (int first = 0; first < STRIP_VECS; first += 32)
        if (first + lane < STRIP_VECS)
          cp_async(stage + TILE_M * ROW_VECS + warp * STRIP_VECS + first + lane,
                     strip + i64(step) * (STRIPS * (N / 16) * HALF_BITS) + first);
    }
    cp_async_commit();
  };

  const TileReader<Codebook, HALF_BITS> reader(lane);
  float acc[TILE_M / 8][2][4] = {};
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    const Vec* stage = shared + step % STAGES * STAGE_VECS;
    const Vec* tiles = stage + TILE_M * ROW_VECS + 2 * warp * HALF_BITS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 weights[2][2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vec* tile = tiles + (2 * half + i / 2) * STRIP_VECS + i % 2 * HALF_BITS;
        reader.decode(reinterpret_cast<const u32*>(tile), weights[i / 2][i % 2]);
      }
      // Rows past the tile's last hold stale values, which reach only their own sums.
#pragma unroll
      for (int group = 0; group < TILE_M / 8; ++group) {
        if (group >= 2 && group / 2 * 16 >= row_tile.num_rows) continue;
        u32 values[4];
        ldmatrix_x4(values, stage + (8 * group + lane % 8) * ROW_VECS + 4 * half + lane / 8);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma_m16n8k16(acc[group][i % 2], weights[i / 2][i % 2], values[i & 2], values[i | 1]);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < TILE_M / 4; ++j) {
    const int tile_row = j / 2 * 8 + lane % 4 * 2 + j % 2;
    if (tile_row >= row_tile.num_rows) continue;
    float* out = sums + row_tile.row(tile_row) * N + 32 * warp + lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) out[8 * i] = acc[j / 2][i / 2][i % 2 * 2 + j % 2];
  }
}

KERNEL exl3_gemm(const Vec* inputs, const Vec* first_words, const int* first_table, const Vec* second_words,
                 const int* second_table, const int* tile_table, float* sums, int rows) {
  __shared__ Vec shared[STAGES * STAGE_VECS];
  constexpr i64 TILES = i64(K / 16) * (N / 16);
  const int split = blockIdx.z % SPLITS;
  const int slice = blockIdx.z / SPLITS % SLICES;
  const bool second = blockIdx.z >= SLICES * SPLITS;
  const RowTile row_tile(tile_table, blockIdx.y, rows);  // needs no wait: a Hadamard pass has waited for the sort
  const int* table = second ? second_table : first_table;
  const int earlier = TILING == IN_ORDER ? 0 : table[2 * row_tile.expert];
  const int half_bits = TILING == IN_ORDER ? HALF_BITS : table[2 * row_tile.expert + 1];
  pdl_wait();
  if (!row_tile.num_rows || half_bits != HALF_BITS) return;
  const Vec* matrix = (second ? second_words : first_words) + TILES * (earlier * SLICES + slice * HALF_BITS);
  multiply(row_tile, inputs + i64(blockIdx.z / SPLITS) * rows * (K / 8) + split * (K / 8 / SPLITS),
           matrix + TILES / SPLITS * split * HALF_BITS, sums + i64(blockIdx.z) * rows * N + 128 * blockIdx.x, shared);
}
