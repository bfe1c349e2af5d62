// SPDX-License-Identifier: Apache-2.0
// The grouped GEMM of quantized experts. Bound by memory, or with many assignments by the tensor cores.
//   with UP, the gate and up projections and activation:  inputs [tokens, INPUTS]    out [assignments, OUTPUTS]
//   without, the down projection:                    inputs [assignments, INPUTS]    out [assignments, OUTPUTS]
// Zeros pad the inputs to K.
// With FP8_INPUTS the inputs are codes, and `input_scales` is [groups, padded_rows], as in fp8_activations.py.
#include <gemm/activation.cuh>
#include <gemm/bias.cuh>
#include <gemm/fp8/wgmma_product.cuh>
#include <gemm/wgmma/grouped_gemm.cuh>
#include <gemm/wgmma/packed_weights.cuh>
#include <gemm/wgmma/small_sort.cuh>

constexpr int FAN_OUT = UP ? TOP_K : 1;
constexpr int TILES_PER_MATRIX = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;

// A ragged last tile overlaps the one before it, and both store the same bits there.
INLINE int first_output(const Tile& tile) {
  return OUTPUTS % TILE_OUTPUTS ? min(tile.column * TILE_OUTPUTS, OUTPUTS - TILE_OUTPUTS) : tile.column * TILE_OUTPUTS;
}

INLINE i64 first_row(const Tile& tile) {
  return i64(tile.expert) * (UP ? 2 : 1) * OUTPUTS + first_output(tile);
}

// The 16-bit inputs that one producer thread copies, a step at a time.
struct PlainLoader {
  InputLoader rows;
  const Vec* inputs;

  INLINE void copy_next(Vec* stage, int step) {
    rows.copy<PANELS, (INPUTS < K)>(stage, inputs, INPUTS / 8 - 8 * PANELS * step);
    inputs += 8 * PANELS;
  }
};

template <class Loader>
INLINE void produce(Pipeline& pipeline, u32& iteration, const Tile& tile, const Weights& weights, Loader inputs) {
  const Vec* codes = first_codes(weights, first_row(tile));
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step, ++iteration, codes += LINE_VECS) {
    Vec* stage = pipeline.acquire(iteration);
    copy_weights(stage, codes, weights, first_row(tile), step);
    inputs.copy_next(stage, step);
    pipeline.publish(iteration);
  }
}

template <class OwnReader>
INLINE void consume(Pipeline& pipeline, u32& iteration, const Tile& tile, const Weights& weights, const Value* biases,
                    Value* out) {
  const int first_line = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 * N_TILES;
  const int lane_line = first_line + threadIdx.x % 32 / 4;
  float factors[LANE_LINES];
#pragma unroll
  for (int j = 0; j < LANE_LINES; ++j)
    factors[j] = weights.factor(first_row(tile) + row_of(lane_line + 8 * j));
  Bias lane_biases[LANE_LINES];
#pragma unroll
  for (int j = 0; j < LANE_LINES; ++j) lane_biases[j] = Bias::of(biases, first_row(tile) + row_of(lane_line + 8 * j));
  struct alignas(2 * LANE_OUTPUTS) Outputs { Value values[LANE_OUTPUTS]; };
  out += first_output(tile) + row_of(lane_line);
  const OwnReader reader{first_line};
  multiply_tile<Value, PANELS>(pipeline, iteration, tile, reader, [&](i64 assignment, const float (&sums)[LANE_LINES]) {
    const auto sum = [&](int j) {
      return lane_biases[j % LANE_LINES].added_to(sums[j % LANE_LINES] * factors[j % LANE_LINES]);
    };
    Outputs outputs;
#pragma unroll
    for (int j = 0; j < LANE_OUTPUTS; ++j)
      round_to(outputs.values[j], UP ? activate(sum(2 * j), sum(2 * j + 1)) : sum(j));
    *reinterpret_cast<Outputs*>(out + assignment * OUTPUTS) = outputs;
  });
}

// Starts to bring a tile's codes, and the scales that its rows have to themselves, into the L2 cache.
INLINE void prefetch(const Tile& tile, const Weights& weights) {
  constexpr int ROWS = LINES / 8;  // The scales of this many are whole vectors.
  if (threadIdx.x % 32 >= 8) return;
  const i64 row = first_row(tile) + threadIdx.x % 32 * ROWS;
  prefetch_to_l2(weights.codes + row * Weights::VECS, ROWS * Weights::VECS);
  if constexpr (Weights::FOUR_BITS || GROUP_SIZE > 0)
    prefetch_to_l2(reinterpret_cast<const Vec*>(weights.scales_of(row, 0)),
                   (weights.scales_of(ROWS, 0) - weights.scales) / 16);
}

// With SORTED_TOKENS, a thread block sorts `topk_ids` by itself, and gets no `lists` and `counts`.
BOUNDED_KERNEL(CTAS_PER_SM * THREADS) moe_wgmma(const Vec* inputs, const Vec* codes, const u8* scales,
                                                const float* factors, Value* out, const int* lists,
                                                const volatile int* counts, int tokens, const Value* biases,
                                                const volatile int* topk_ids, const float* input_scales,
                                                int padded_rows) {
  __shared__ TileScheduler<1, TILES_PER_MATRIX> tiles;
  __shared__ SmallSort<SORTED_TOKENS ? SORTED_TOKENS : 1, CHOICES> own;
  const Weights weights = {codes, scales, factors};
  const auto list_of = [=](i64 expert) { return SORTED_TOKENS ? own.list(expert) : lists + expert * tokens; };
  if constexpr (SORTED_TOKENS) own.clear();
  // The up projection has waited for the routing. So as its thread blocks end, the down projection's can find their
  // first tiles and ask for those weights, which keeps memory busy through its last wave.
  if constexpr (UP) pdl_wait();
  if constexpr (SORTED_TOKENS) own.sort(topk_ids, tokens);
  tiles.count([=](int, int expert) { return SORTED_TOKENS ? own.count(expert) : counts[expert]; });
  if constexpr (!UP) {
    const u32 tile_id = blockIdx.x + threadIdx.x / 32 * gridDim.x;
    if (int(threadIdx.x / 32) < EARLY_TILES && tiles.has(tile_id)) prefetch(tiles.find(tile_id, list_of), weights);
    pdl_wait();
  }
  tiles.run(
      list_of,
      [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
        if constexpr (FP8_INPUTS)
          produce(pipeline, iteration, tile, weights, Fp8Loader<FAN_OUT>(tile, inputs, input_scales, padded_rows));
        else produce(pipeline, iteration, tile, weights, PlainLoader{tile.inputs<FAN_OUT>(INPUTS / 8), inputs});
      },
      [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
        if constexpr (FP8_INPUTS) consume<Fp8Reader>(pipeline, iteration, tile, weights, biases, out);
        else consume<Reader>(pipeline, iteration, tile, weights, biases, out);
      });
}
