// SPDX-License-Identifier: Apache-2.0
// The prologue of a stage: with NORMS, the product's inputs are RMSNorm(residual + SCALE x), rounded as in `add_norm`.
//
// Every thread block repeats that for itself. It loads each input once, and all in one round, so the values stay in the
// lanes that multiply them and only the sums of squares pass through shared memory. Other thread blocks may still be
// reading the residual, so the first one stores the sum in another tensor.
#pragma once
#include <gemm/gemv/gemv.cuh>
#include <runtime/cuda/hopper.cuh>

static_assert(!NORMS || ROUNDS == 1);

// A lane holds its weights. For a norm it holds three vectors for each of its inputs, and otherwise a few at a time,
// beside what decoding takes.
constexpr int INPUT_REGISTERS = NORMS ? 12 * LANE_VECS : 4 * (LANE_VECS < 6 ? LANE_VECS : 6) + Weights::RUNS / 4 * 24;
constexpr int HELD_REGISTERS = STEPS * (Weights::SCALE_BYTES ? 10 : 8) + INPUT_REGISTERS;
// The threads that an SM holds, if each has that many more registers.
template <int OTHERS> constexpr int FITTING_THREADS = 65536 / ((HELD_REGISTERS + OTHERS + 7) / 8 * 8) / 128 * 128;
#define STAGE_KERNEL(OTHERS) \
  BOUNDED_KERNEL((FITTING_THREADS<OTHERS> > 1024 ? 1024 : FITTING_THREADS<OTHERS> < THREADS ? THREADS : FITTING_THREADS<OTHERS>))

INLINE float value_of(u32 pair, int high) { return to_float(Value{u16(pair >> 16 * high)}); }

// What the next kernel would have read, had the product stored its result.
INLINE float rounded(float sum) { return value_of(round_pair<Value>(sum, 0), 0); }

//   x, residual, summed, normed [num_tokens, K]    weight [K]
struct StageInputs {
  const Vec *x, *residual;
  Vec *summed, *normed;  // `normed` may be null
  int first;             // of the lane's token
  bool stores;
  Vec gains[LANE_VECS];

  INLINE StageInputs(const Lane& lane, const Vec* x, const Vec* residual, const Vec* weight, Vec* summed, Vec* normed,
                     int num_tokens)
      : x(x), residual(residual), summed(summed), normed(normed), first(min(lane.row % TOKENS, num_tokens - 1) * (K / 8)),
        stores(blockIdx.x == 0 && lane.row % TOKENS < num_tokens) {
    if (NORMS) lane.for_each_input(0, [&](int i, bool exists, int vec) { gains[i] = exists ? weight[vec] : Vec{}; });
  }

  // `Lane::multiply` on these inputs. `on_load` may load more while they are on their way.
  template <class OnLoad>
  INLINE void multiply(Lane& lane, const Weights& weights, i64 first_row, i64 second_row, OnLoad on_load) {
    lane.multiply(weights, first_row, second_row, [&](int vec) { return x[first + vec]; }, [&](Vec (&values)[LANE_VECS]) {
      Vec stream[LANE_VECS];
      if (NORMS)
        lane.for_each_input(0, [&](int i, bool exists, int vec) { stream[i] = exists ? residual[first + vec] : Vec{}; });
      on_load();
      if (NORMS) add_and_norm(lane, values, stream);
    });
  }

  INLINE void multiply(Lane& lane, const Weights& weights, i64 first_row, i64 second_row) {
    multiply(lane, weights, first_row, second_row, [] {});
  }

  INLINE void add_and_norm(const Lane& lane, Vec (&values)[LANE_VECS], const Vec (&stream)[LANE_VECS]) const {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * LANE_VECS; ++i) {
      u32& pair = values[i / 4].words[i % 4];
      pair = add_scaled(stream[i / 4].words[i % 4], pair);
#pragma unroll
      for (int high = 0; high < 2; ++high) squares[high] += value_of(pair, high) * value_of(pair, high);
    }
    store(lane, values, summed);
    const float mean = token_sum(lane, squares[0] + squares[1]) * (1.0f / K);
    const float factor = rsqrtf(mean + __uint_as_float(EPSILON_BITS));
#pragma unroll
    for (int i = 0; i < 4 * LANE_VECS; ++i) {
      u32& pair = values[i / 4].words[i % 4];
      const auto scaled = [&](int high) {
        const float gain = value_of(gains[i / 4].words[i % 4], high);
        return value_of(pair, high) * factor * (OFFSET_BITS ? gain + __uint_as_float(OFFSET_BITS) : gain);
      };
      pair = round_pair<Value>(scaled(0), scaled(1));
    }
    if (normed) store(lane, values, normed);
  }

  // A sum of two 16-bit numbers rounds alike with and without a stop in float32.
  static INLINE u32 add_scaled(u32 stream, u32 update) {
    const float scale = __uint_as_float(SCALE_BITS);
    if (scale == 1) return is_same<Value, Half> ? add_halves(stream, update) : add_bfloats(stream, update);
    return round_pair<Value>(value_of(stream, 0) + scale * value_of(update, 0),
                             value_of(stream, 1) + scale * value_of(update, 1));
  }

  // Adds up the parts of all the thread block's lanes that have this lane's token, in a fixed order.
  static INLINE float token_sum(const Lane& lane, float part) {
    __shared__ float of_warp[TOKENS][WARPS];
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2)
      if (bit < 4 || bit >= 4 * TOKENS) part += __shfl_xor_sync(0xFFFFFFFF, part, bit);
    if (threadIdx.x % 32 == lane.row % TOKENS * 4) of_warp[lane.row % TOKENS][threadIdx.x / 32] = part;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += of_warp[lane.row % TOKENS][warp];
    return sum;
  }

  INLINE void store(const Lane& lane, const Vec (&values)[LANE_VECS], Vec* out) const {
    if (stores)
      lane.for_each_input(0, [&](int i, bool exists, int vec) {
        if (exists) out[first + vec] = values[i];
      });
  }
};
