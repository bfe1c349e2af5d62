// SPDX-License-Identifier: Apache-2.0
// The online softmax of a warpgroup's scores, KEYS at a time, in base 2. Needs the constant SCALE_BITS.
// A lane has two rows, and of each a quarter of the columns.
#pragma once
#include <runtime/cuda/hopper.cuh>

// Unless IN_BACKGROUND, no wgmma owns its registers, and the compiler is free to drop those that are unused.
template <int KEYS, bool IN_BACKGROUND = true> struct OnlineSoftmax {
  static constexpr float LOWEST_SCORE = -1e30f;  // finite, so that a row that sees no key yields no NaN
  u32 probs[KEYS / 16][4];
  float scores[64], row_max[2], row_sum[2], rescale[2];

  INLINE OnlineSoftmax() { row_max[0] = row_max[1] = LOWEST_SCORE, row_sum[0] = row_sum[1] = 0; }

  template <class Values> static INLINE void fence(Values& values) {
    if constexpr (IN_BACKGROUND) fence_registers(values);
  }

  // Each of the two rows has then seen its sink, of which a lane counts a quarter.
  INLINE void start_from_sinks(float first, float second) {
    constexpr float LOG2_E = 1.44269504f;
    row_max[0] = first * LOG2_E, row_max[1] = second * LOG2_E, row_sum[0] = row_sum[1] = 0.25f;
  }

  // Masks each of the two rows' scores after that many keys.
  INLINE void mask_after(int first_count, int second_count) {
    const int first_column = threadIdx.x % 4 * 2;
    const int counts[] = {first_count - first_column, second_count - first_column};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (i / 4 * 8 + i % 2 >= counts[i / 2 % 2]) scores[i] = __uint_as_float(0xFF800000);
  }

  // The same, and also those before the last `window` of them.
  INLINE void keep_last(u32 window, int first_count, int second_count) {
    const int first_column = threadIdx.x % 4 * 2;
    const int lasts[] = {first_count - 1 - first_column, second_count - 1 - first_column};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (u32(lasts[i / 2 % 2] - (i / 4 * 8 + i % 2)) >= window) scores[i] = __uint_as_float(0xFF800000);
  }

  // Masks the scores whose bit is clear in their row's words.
  INLINE void keep_bits(const u32* first, const u32* second) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      const u32 own = (i / 2 % 2 ? second : first)[i / 16] >> threadIdx.x % 4 * 2;
      if (!(own >> (i % 16 / 4 * 8 + i % 2) & 1)) scores[i] = __uint_as_float(0xFF800000);
    }
  }

  INLINE void update() {
    const float scale = __uint_as_float(SCALE_BITS);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float both[] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < KEYS / 4; ++i) both[i % 2] = fmaxf(both[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      float new_max = fmaxf(both[0], both[1]);
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(0xFFFFFFFF, new_max, bit));
      new_max = fmaxf(new_max * scale, row_max[row]);
      rescale[row] = exp2_approx(row_max[row] - new_max);
      row_max[row] = new_max;
      row_sum[row] *= rescale[row];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      row_sum[i / 2 % 2] += scores[i] = exp2_approx(scores[i] * scale - row_max[i / 2 % 2]);
    fence(scores);
  }

  // Rescales `acc`, and rounds the probabilities for the next wgmma. No wgmma may be running.
  template <int WIDTH = 128, int PARTS> INLINE void rescale_and_round(float (&acc)[PARTS][64]) {
    fence(scores);
    fence(acc);
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) probs[i / 4][i % 4] = round_pair<Value>(scores[2 * i], scores[2 * i + 1]);
    // Far into a sequence, few tiles raise the maximum.
    if (__ballot_sync(0xFFFFFFFF, rescale[0] < 1 || rescale[1] < 1)) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2 * PARTS; ++i) acc[i / 64][i % 64] *= rescale[i / 2 % 2];
    }
    fence(probs);
    fence(acc);
  }

  // Each part is 128 values wide, which is two panels. A single part may have a WIDTH of 64.
  template <int WIDTH = 128, int PARTS> INLINE void multiply_values(float (&acc)[PARTS][64], const Vec* values) {
    const i64 descriptor = smem_descriptor<8 * KEYS>(values);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < KEYS / 16 * PARTS; ++i)
      wgmma_rs<Value, WIDTH, true>(acc[i % PARTS], probs[i / PARTS],
                                   descriptor + i % PARTS * 16 * KEYS + i / PARTS * 16 * 8);
    wgmma_commit();
  }

  // The softmax's denominator, which is 1 for a row with no key.
  INLINE float denominator(int row) const {
    float sum = row_sum[row];
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(0xFFFFFFFF, sum, bit);
    return sum == 0 ? 1 : sum;
  }

  // The warpgroup's 64 queries times the keys. The queries' panels have QUERY_LINES lines.
  template <int PANELS, int QUERY_LINES> INLINE void multiply_keys(const Vec* queries, const Vec* keys) {
    const i64 left = smem_descriptor<1>(queries);
    const i64 right = smem_descriptor<1>(keys);
    fence_registers(scores);
    wgmma_fence();
    wgmma_ss<Value, KEYS, false>(scores, left, right);
#pragma unroll
    for (int step = 1; step < 4 * PANELS; ++step)
      wgmma_ss<Value, KEYS, true>(scores, left + step / 4 * 8 * QUERY_LINES + step % 4 * 2,
                                  right + step / 4 * 8 * KEYS + step % 4 * 2);
    wgmma_commit();
  }
};
