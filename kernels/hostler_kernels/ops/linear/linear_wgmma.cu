// SPDX-License-Identifier: Apache-2.0
// A linear layer with packed weights. Bound by memory, or from 128 tokens on by the tensor cores.
//
// By stream-K: the steps of all tiles form one line, of which each thread block takes SPAN. So every SM reads as many
// weights, whatever the matrix's shape. A block that has all of a tile's steps stores the result. Otherwise it leaves its
// sums in `partials` for a second kernel to add: those of its first tile, and then those of its last.
//
// The grid has ROW_TILES such sets of blocks, which divide the tokens evenly. They keep pace with each other, so only one
// reads a weight from memory, and the others from the L2 cache.
//   x [num_tokens, GROUPS, K]    out [num_tokens, OUTPUTS]    partials [blocks, 2, num_tokens, LINES]
constexpr bool UP = false;
#include <gemm/wgmma/packed_weights.cuh>

constexpr int ALL_STEPS = OUTPUTS / LINES * STEPS;
static_assert(EARLY_STAGES <= STAGES);

// The first weights load while the previous kernel still runs.
INLINE void produce(Pipeline& pipeline, u32 first, u32 count, const Vec* x, const Weights& weights, int num_tokens) {
  const Vec* codes = first_codes(weights, 0);
  const auto load_weights = [&](Vec* stage, u32 place) {
    const i64 first_row = place / STEPS * LINES;
    copy_weights(stage, codes + first_row * Weights::VECS + place % STEPS * LINE_VECS, weights, first_row, place % STEPS);
  };
#pragma unroll 1
  for (u32 iteration = 0; iteration < EARLY_STAGES && iteration < count; ++iteration)
    load_weights(Pipeline::stage(iteration), first + iteration);
  const InputLoader sources(num_tokens, [](u32 token) { return token * GROUPS; });
  pdl_wait();
#pragma unroll 1
  for (u32 iteration = 0; iteration < count; ++iteration) {
    const u32 place = first + iteration;
    const u32 group = place / (ALL_STEPS / GROUPS);
    Vec* stage = pipeline.acquire(iteration);
    if (iteration >= EARLY_STAGES) load_weights(stage, place);
    sources.copy<PANELS>(stage, x + (group * STEPS + place % STEPS) * 8 * PANELS);
    pipeline.publish(iteration);
  }
  pipeline.finish();
}

// `rows` points at the lane's outputs of the first token, and `value` takes a sum and its index among those.
template <int WIDTH, class Type, class Finish>
INLINE void store(const float (&sums)[N_TILES][64], Type* rows, int stride, int num_tokens, Finish value) {
  struct alignas(sizeof(Type) * LANE_LINES) Outputs { Type values[LANE_LINES]; };
#pragma unroll
  for (int j = 0; j < WIDTH / 4; ++j) {
    float column[LANE_LINES];
    gather_sums(sums, j, column);
    Outputs outputs;
#pragma unroll
    for (int i = 0; i < LANE_LINES; ++i) round_to(outputs.values[i], value(column[i], i));
    if (input_row(j) < num_tokens) *reinterpret_cast<Outputs*>(rows + input_row(j) * stride) = outputs;
  }
}

// Multiplies with the narrowest instruction that holds the block's `own_tokens`. Several tiles of rows are over half full.
template <int WIDTH = TILE_M>
INLINE void consume(Pipeline& pipeline, u32 first, u32 count, const Weights& weights, const Value* bias, Output* out,
                    float* partials, int num_tokens, int own_tokens) {
  if constexpr (ROW_TILES > 1 && WIDTH - 16 > TILE_M / 2)
    if (own_tokens <= WIDTH - 16)
      return consume<WIDTH - 16>(pipeline, first, count, weights, bias, out, partials, num_tokens, own_tokens);
  const Reader reader{int(threadIdx.x - PRODUCER_THREADS) / 32 * 16 * N_TILES};
  const int lane_row = row_of(reader.first_line + threadIdx.x % 32 / 4);
  pdl_wait();
#pragma unroll 1
  for (u32 iteration = 0; iteration < count;) {
    const u32 tile = (first + iteration) / STEPS;
    const int steps = min((tile + 1) * STEPS - first, count) - iteration;
    const int row = tile * LINES + lane_row;
    const u32 part = 2 * blockIdx.x + (iteration > 0);
    float factors[LANE_LINES], sums[N_TILES][64];
#pragma unroll
    for (int i = 0; i < LANE_LINES; ++i) factors[i] = weights.factor(row + i);
    multiply<Value, PANELS, WIDTH>(pipeline, iteration, steps, sums, reader);
    if (SPAN >= STEPS && steps == STEPS) {
      float biases[LANE_LINES];
#pragma unroll
      for (int i = 0; i < LANE_LINES; ++i) biases[i] = bias ? to_float(bias[row + i]) : 0;
      store<WIDTH>(sums, out + row, OUTPUTS, own_tokens, [&](float sum, int i) { return sum * factors[i] + biases[i]; });
    } else if (SPAN % STEPS) {
      store<WIDTH>(sums, partials + part * num_tokens * LINES + lane_row, LINES, own_tokens,
                   [&](float sum, int i) { return sum * factors[i]; });
    }
  }
}

BOUNDED_KERNEL(CTAS_PER_SM * THREADS) linear_wgmma(const Vec* x, const Vec* codes, const u8* scales, const float* factors,
                                                   const Value* bias, Output* out, float* partials, int num_tokens) {
  __shared__ Pipeline pipeline;
  const Weights weights = {codes, scales, factors};
  const u32 first = blockIdx.x * SPAN;
  const u32 count = min(u32(SPAN), ALL_STEPS - first);
  const int share = (num_tokens + ROW_TILES - 1) / ROW_TILES;
  const int first_token = ROW_TILES > 1 ? blockIdx.y * share : 0;
  const int own_tokens = min(share, num_tokens - first_token);
  pipeline.prepare();
  if (is_producer()) {
    if constexpr (CTAS_PER_SM == 1) keep_registers<56>();
    produce(pipeline, first, count, x + first_token * (GROUPS * K / 8), weights, own_tokens);
  } else {
    if constexpr (CTAS_PER_SM == 1) keep_registers<224>();
    consume(pipeline, first, count, weights, bias, out + i64(first_token) * OUTPUTS, partials + first_token * LINES,
            num_tokens, own_tokens);
  }
}
