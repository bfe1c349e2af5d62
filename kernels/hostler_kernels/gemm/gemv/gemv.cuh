// SPDX-License-Identifier: Apache-2.0
// The skeleton of a GEMV: a few rows of weights times up to eight tokens, with no pass through shared memory.
// Bound by memory.
//
// An mma does not care in which order it adds its inputs, so a lane keeps the 16-byte vectors of its two rows as it
// loaded them, and meets them with the same inputs of a token. A step is a vector for each lane of a row. K_WARPS warps
// share the K axis, and each loads STEPS steps at once, the first of them while the previous kernel still runs.
//
// Few TOKENS leave columns of the mma spare. They serve K_PARTS parts of the K axis, so that a thread block takes fewer
// rows and a small matrix still fills the device. The remaining columns take turns, so that a lane loads fewer inputs.
//
// On VOLTA, the four lanes of a row lie in four quadpairs, whose sums are added at the end. One token would leave most of
// that mma idle, so its products are SCALAR.
#pragma once
#include <formats/scaled.cuh>
#include <gemm/volta/quadpair.cuh>

using Weights = Matrix<Format, K>;
constexpr int WARPS = THREADS / 32;
constexpr int HALF = 8 / K_PARTS;
constexpr int ROWS = 2 * HALF;
constexpr bool SCALAR = VOLTA && TOKENS == 1;
constexpr int TURNS = SCALAR ? 1 : HALF / TOKENS;
constexpr int STEP_VECS = 4 * K_PARTS;
constexpr int ROUND_VECS = STEP_VECS * STEPS * K_WARPS;
constexpr int ROUND_RUNS = STEPS * Weights::RUNS;
constexpr int LANE_VECS = (ROUND_RUNS + TURNS - 1) / TURNS;  // of inputs, in a round
constexpr int ROUNDS = (Weights::VECS + ROUND_VECS - 1) / ROUND_VECS;

// Loads overlap arithmetic only between thread blocks, so several must fit.
// Decoding for many inputs needs more registers.
#define GEMV_KERNEL BOUNDED_KERNEL((Weights::RUNS == 1 || Weights::RUNS * TOKENS < 4 ? 1024 : TOKENS == 1 ? 896 : 768))

// Between a thread's index and the one that mma.m16n8k16 would give its work, in either direction.
INLINE u32 as_m16n8(u32 index) { return VOLTA && !SCALAR ? (index & ~15) | index % 4 * 4 | index / 4 % 4 : index; }
INLINE u32 thread_id() { return as_m16n8(threadIdx.x); }

// A lane holds rows `row` and HALF + `row` of its thread block, and the inputs of token `row` % TOKENS.
struct Lane {
  const int row = thread_id() % 32 / 4 % HALF;
  const int part = thread_id() % 32 / 4 / HALF;
  float sums[4] = {};
  float quadpair_sums[2][8] = {};

  static INLINE bool exists(int vec) { return Weights::VECS % ROUND_VECS == 0 || vec < Weights::VECS; }
  INLINE int first_vec() const { return threadIdx.x / 32 % K_WARPS * STEP_VECS * STEPS + 4 * part + thread_id() % 4; }
  INLINE int own_turn() const { return SCALAR ? 0 : row / TOKENS; }

  // Tells `visit` of each of the lane's LANE_VECS: its index, whether it exists, and which eight inputs it is.
  template <class Visit> INLINE void for_each_input(int round, Visit visit) const {
#pragma unroll
    for (int i = 0; i < ROUND_RUNS; i += TURNS) {
      const u32 run = i + own_turn();
      const u32 vec = round * ROUND_VECS + first_vec() + run / Weights::RUNS * STEP_VECS;
      visit(i / TURNS, run < ROUND_RUNS && exists(vec), Weights::inputs_of(vec, run % Weights::RUNS));
    }
  }

  // `inputs` gives each eight of the token's inputs.
  template <class Inputs> INLINE void multiply(const Weights& weights, i64 first_row, i64 second_row, Inputs inputs) {
    multiply(weights, first_row, second_row, inputs, [](Vec (&)[LANE_VECS]) {});
  }

  // `prologue` may change each round's inputs, once they are loaded.
  template <class Inputs, class Prologue>
  INLINE void multiply(const Weights& weights, i64 first_row, i64 second_row, Inputs inputs, Prologue prologue) {
    const int first = first_vec();
    const int turn = own_turn();
    Piece pieces[STEPS][2];
    const auto fetch = [&](int round) {
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        const int vec = round * ROUND_VECS + first + i / 2 * STEP_VECS;
        pieces[i / 2][i % 2] = exists(vec) ? weights.read(i % 2 ? second_row : first_row, vec) : Piece{};
      }
    };

    fetch(0);
    const float factors[] = {weights.factor(first_row), weights.factor(second_row)};
    pdl_wait();
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      Vec values[LANE_VECS];
      for_each_input(round, [&](int i, bool exists, int vec) { values[i] = exists ? inputs(vec) : Vec{}; });
      prologue(values);
#pragma unroll
      for (int i = 0; i < ROUND_RUNS; ++i)
        accumulate(pieces[i / Weights::RUNS], i % Weights::RUNS, values[i / TURNS], i % TURNS == turn);
      if (round + 1 < ROUNDS) fetch(round + 1);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (VOLTA && !SCALAR) sums[i] = sum_quadpairs(quadpair_sums[i / 2], i % 2);
      sums[i] *= factors[i / 2];
    }
  }

  INLINE void accumulate(const Piece (&pieces)[2], int run, const Vec& values, bool has_turn) {
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      const u32 fragment[] = {Weights::pair(pieces[0], run, word), Weights::pair(pieces[1], run, word),
                              Weights::pair(pieces[0], run, word + 1), Weights::pair(pieces[1], run, word + 1)};
      const u32 early = has_turn ? values.words[word] : 0;
      const u32 late = has_turn ? values.words[word + 1] : 0;
      if constexpr (SCALAR) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums[i % 4] += half_to_float(fragment[i / 2], i % 2) * half_to_float(i < 4 ? early : late, i % 2);
      } else if constexpr (VOLTA) {
        mma_m8n8k4(quadpair_sums[0], fragment[0], fragment[2], early, late);
        mma_m8n8k4(quadpair_sums[1], fragment[1], fragment[3], early, late);
      } else if constexpr (is_same<Value, Half>) {
        mma_m16n8k16(sums, fragment, early, late);
      } else {
        mma_m16n8k16_bfloat(sums, fragment, early, late);
      }
    }
  }

  // Only where a row and a column have the same part does their sum count.
  INLINE float valid_sum(int i) const { return SCALAR || (thread_id() % 4 * 2 + i % 2) / HALF == part ? sums[i] : 0; }
};

// Every warp's sums, which `total` adds up in a fixed order.
struct CtaSums {
  float sums[WARPS][TOKENS][ROWS];

  INLINE void gather(const Lane& lane, float weight = 1) {
#pragma unroll
    for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
      const int token = thread_id() % 4 * 2 + i % 2;
      float sum = lane.valid_sum(i) + (TOKENS == 1 ? lane.valid_sum(i | 1) : 0);
#pragma unroll
      for (int bit = (TOKENS + 1) / 2; bit < 32; bit *= 2)
        if (bit < 4 || bit >= 4 * HALF) sum += __shfl_xor_sync(0xFFFFFFFF, sum, as_m16n8(bit));
      if (token < TOKENS && !lane.part) sums[threadIdx.x / 32][token][lane.row + i / 2 * HALF] = weight * sum;
    }
    __syncthreads();
  }

  INLINE float total(int token, int row) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp][token][row];
    return sum;
  }

  // The epilogue of a linear layer, whose `out` is [num_tokens, COLUMNS]. `bias` may be null.
  template <int COLUMNS, class Out> INLINE void store(Out* out, const Value* bias, int first, int num_tokens) const {
#pragma unroll 1
    for (int output = threadIdx.x; output < ROWS * num_tokens; output += THREADS) {
      const int token = output / ROWS;
      const int column = first + output % ROWS;
      if (column < COLUMNS)
        round_to(out[token * COLUMNS + column], total(token, output % ROWS) + (bias ? to_float(bias[column]) : 0));
    }
  }
};
