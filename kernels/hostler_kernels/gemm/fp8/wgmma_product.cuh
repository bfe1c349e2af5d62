// SPDX-License-Identifier: Apache-2.0
// One tile's product of FP8 inputs and FP8 weights in a pipeline. fp8_weights.py defines the result.
// Needs the constants FP8_INPUTS and BY_GROUP. The second says that a row of inputs has a scale for each step.
//
// A step is 128 inputs, which as codes fill one panel. The rows' scales follow it. The tensor cores add up a step, and
// while one consumer scales that and adds it in float32, they serve the other.
#pragma once
#include <gemm/wgmma/grouped_gemm.cuh>
#include <gemm/wgmma/packed_weights.cuh>

constexpr int INPUT_SCALES = 8 * TILE_M;

// The inputs and the scale that one producer thread copies, a step at a time.
template <int FAN_OUT> struct Fp8Loader {
  InputLoader rows;
  const Vec* codes;
  int padded_rows;
  const float* scale;

  INLINE Fp8Loader(const Tile& tile, const Vec* codes, const float* scales, int padded_rows)
      : rows(tile.inputs<FAN_OUT>(K / 16)), codes(codes), padded_rows(padded_rows),
        scale(threadIdx.x < tile.num_rows ? scales + u32(tile.assignments[threadIdx.x]) / FAN_OUT : nullptr) {}

  INLINE void copy_next(Vec* stage, int step) {
    rows.copy<1>(stage, codes);
    codes += 8;
    if (scale)
      cp_async_prefetch<4>(reinterpret_cast<float*>(stage + INPUT_SCALES) + threadIdx.x,
                           scale + (BY_GROUP ? step * padded_rows : 0));
  }
};

// A warp's weights of one step. They need no decoding: the words that a Reader reads are wgmma's left side.
struct Fp8Reader {
  int first_line;

  struct Step {
    u32 fragments[4][4];  // for each 32 inputs
    float scales[2];      // of a lane's two lines
  };

  INLINE void read(const Vec* stage, int n_tile, Step& step) const {
    const Reader reader{first_line};
    const Reader::Codes panels[] = {reader.read(stage, 0, n_tile), reader.read(stage, 1, n_tile)};
#pragma unroll
    for (int i = 0; i < 16; ++i) step.fragments[i / 4][i % 4] = panels[i / 8].words[i / 4 % (PANEL_CODES / 2)][i % 4];
#pragma unroll
    for (int half = 0; half < 2; ++half) step.scales[half] = __uint_as_float(panels[0].scales[half][0]);
  }
};

// It stands in for the `multiply` of tile_product.cuh. While the wgmmas of 64 rows run, the next 64 are read.
template <class Value, int PANELS, int WIDTH>
INLINE void multiply(Pipeline& pipeline, u32& iteration, int steps, float (&sums)[N_TILES][64], const Fp8Reader& reader) {
  static_assert(!FP8_INPUTS || N_TILES == 2);
  struct alignas(8) Pair { float values[2]; };
  float own[64] = {};
#pragma unroll
  for (int i = 0; i < N_TILES * 64; ++i) sums[i / 64][i % 64] = 0;
  Fp8Reader::Step weights[2];
  reader.read(pipeline.wait(iteration), 0, weights[0]);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++iteration) {
    const Vec* stage = Pipeline::stage(iteration);
    const i64 descriptor = smem_descriptor<1>(stage);
    const Pair* input_scales = reinterpret_cast<const Pair*>(stage + INPUT_SCALES) + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < N_TILES; ++n) {
      // The last step stands in for its own next, as in `multiply_steps`.
      const Vec* next = n ? pipeline.wait(iteration + (step + 1 < steps)) : stage;
      fence_registers(weights[n].fragments), fence_registers(own);
      wgmma_fence();
      wgmma_e4m3<WIDTH, false>(own, weights[n].fragments[0], descriptor);
#pragma unroll
      for (int i = 1; i < 4; ++i) wgmma_e4m3<WIDTH, true>(own, weights[n].fragments[i], descriptor + 2 * i);
      wgmma_commit();
      reader.read(next, 1 - n, weights[1 - n]);
      fence_registers(weights[1 - n].fragments);
      wgmma_wait<0>();
      fence_registers(own);
#pragma unroll
      for (int first = 0; first < WIDTH / 2; first += 4) {
        const Pair pair = input_scales[first];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[n][first + i] += own[first + i] * (pair.values[i % 2] * weights[n].scales[i / 2]);
      }
    }
    pipeline.release(iteration);
  }
}
