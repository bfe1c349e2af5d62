// SPDX-License-Identifier: Apache-2.0
// A grouped GEMM of transformed inputs with the EXL3 experts of one HALF_BITS.
// Bound by the decoder's integer instructions. A strip is one row of 16 by 16 tiles, across the outputs.
//   inputs [MATRICES, SLICES, assignments, K]    sums [MATRICES, SLICES, assignments, N]
#include <gemm/wgmma/grouped_gemm.cuh>
#include <formats/exl3.cuh>

constexpr int TILE_COLUMNS = 128 * N_TILES;
constexpr int SLICE_TILES = N / TILE_COLUMNS;
// After the inputs, a stage holds the tile's part of four strips for each of its PANELS.
constexpr int CODES = 8 * TILE_M * PANELS;
constexpr int STRIP_VECS = 8 * N_TILES * HALF_BITS;
constexpr int STRIPS = 4 * PANELS;
constexpr int WHOLE_STRIP = N / 16 * HALF_BITS;
static_assert(CODES + STRIPS * STRIP_VECS <= STAGE_VECS);

// `inputs` and `matrix` point at the slice's start.
INLINE void produce(Pipeline& pipeline, u32& iteration, const Tile& tile, const Vec* inputs, const Vec* matrix) {
  constexpr int THREADS_PER_STRIP = PRODUCER_THREADS / STRIPS;
  const InputLoader sources = tile.inputs<1>();
  const int strip = threadIdx.x / THREADS_PER_STRIP;
  const int vec = threadIdx.x % THREADS_PER_STRIP;
  matrix += strip * WHOLE_STRIP + tile.column % SLICE_TILES * STRIP_VECS + vec;
#pragma unroll 1
  for (int step = 0; step < K / (64 * PANELS);
       ++step, ++iteration, matrix += STRIPS * WHOLE_STRIP, inputs += 8 * PANELS) {
    Vec* stage = pipeline.acquire(iteration);
#pragma unroll
    for (int first = 0; first < STRIP_VECS; first += THREADS_PER_STRIP)
      if (first + vec < STRIP_VECS) cp_async(stage + CODES + strip * STRIP_VECS + first + vec, matrix + first);
    sources.copy<PANELS>(stage, inputs);
    pipeline.publish(iteration);
  }
}

struct Reader {
  const int first = (threadIdx.x - PRODUCER_THREADS) / 32 * N_TILES;  // of the warp's tiles in a strip
  const TileReader<Codebook, HALF_BITS> tiles{int(threadIdx.x % 32)};

  struct Codes { TileReader<Codebook, HALF_BITS>::Window strips[4]; };

  INLINE Codes read(const Vec* stage, int panel, int n_tile) const {
    const Vec* tile = stage + CODES + 4 * panel * STRIP_VECS + (first + n_tile) * HALF_BITS;
    Codes codes;
#pragma unroll
    for (int strip = 0; strip < 4; ++strip)
      codes.strips[strip] = tiles.read(reinterpret_cast<const u32*>(tile + strip * STRIP_VECS));
    return codes;
  }

  INLINE void decode(const Codes& codes, u32 (&fragments)[4][4]) const {
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) tiles.decode(codes.strips[strip], fragments[strip]);
  }
};

INLINE void consume(Pipeline& pipeline, u32& iteration, const Tile& tile, float* out) {
  const Reader reader;
  out += tile.column % SLICE_TILES * TILE_COLUMNS + 16 * reader.first + threadIdx.x % 32 / 4;
  multiply_tile<Half, PANELS>(pipeline, iteration, tile, reader, [&](i64 assignment, const float (&sums)[2 * N_TILES]) {
#pragma unroll
    for (int j = 0; j < 2 * N_TILES; ++j) out[assignment * N + 8 * j] = sums[j];
  });
}

BOUNDED_KERNEL(CTAS_PER_SM * THREADS) exl3_wgmma(const Vec* inputs, const Vec* first_words, const int* first_table,
                                                 const Vec* second_words, const int* second_table, const int* lists,
                                                 const int* counts, float* sums, int tokens, int assignments) {
  __shared__ TileScheduler<MATRICES, SLICES * SLICE_TILES> tiles;
  const auto entry = [=](int projection, int expert) { return (projection ? second_table : first_table) + 2 * expert; };
  const auto rows_before = [=](const Tile& tile) {
    return i64(tile.projection * SLICES + tile.column / SLICE_TILES) * assignments;
  };
  pdl_wait();
  tiles.count([=](int projection, int expert) {
    return entry(projection, expert)[1] == HALF_BITS ? counts[expert] : 0;
  });
  tiles.run(
      [=](i64 expert) { return lists + expert * tokens; },
      [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
        const i64 earlier = *entry(tile.projection, tile.expert) * SLICES + tile.column / SLICE_TILES * HALF_BITS;
        const Vec* matrix = (tile.projection ? second_words : first_words) + earlier * (K / 16) * (N / 16);
        produce(pipeline, iteration, tile, inputs + rows_before(tile) * (K / 8), matrix);
      },
      [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
        consume(pipeline, iteration, tile, sums + rows_before(tile) * N);
      });
}
