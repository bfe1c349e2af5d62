// SPDX-License-Identifier: Apache-2.0
// The online softmax with mma in place of wgmma. A warp takes 16 rows by itself, and keeps their queries in registers.
// Keys and values lie in panels of KEYS lines.
#pragma once
#include <ops/attention/online_softmax.cuh>
#include <runtime/cuda/mma.cuh>
#include <runtime/cuda/pipeline.cuh>

// The warp multiplies STEPS times 16 of a key's values: PANEL_STEPS of each panel, from vector `first_vec` on.
template <int KEYS, int STEPS, int PANEL_STEPS> struct WarpSoftmax : OnlineSoftmax<KEYS, false> {
  const int first_vec;
  u32 queries[STEPS][4];

  INLINE explicit WarpSoftmax(int first_vec) : first_vec(first_vec) {}

  // Loads one of the lane's two rows, or zeros if that does not exist.
  INLINE void load_query(int row, const Vec* query, bool exists) {
    const u32* words = reinterpret_cast<const u32*>(query + first_vec) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int step = i / 2;
      const int vec = step / PANEL_STEPS * 8 + step % PANEL_STEPS * 2 + i % 2;
      queries[step][i % 2 * 2 + row] = exists ? words[4 * vec] : 0;
    }
  }

  INLINE void score(const Vec* keys) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) this->scores[i] = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Vec* lines = keys + step / PANEL_STEPS * 8 * KEYS +
                         swizzled(lane / 16 * 8 + lane % 8, first_vec + step % PANEL_STEPS * 2 + lane / 8 % 2);
#pragma unroll
      for (int first = 0; first < KEYS; first += 16) {
        u32 b[4];
        ldmatrix_x4(b, lines + 8 * first);
        add_mma<Value>(this->scores + first / 2, queries[step], b[0], b[1]);
        add_mma<Value>(this->scores + first / 2 + 4, queries[step], b[2], b[3]);
      }
    }
  }

  // Adds WIDTH values of each key, which are one or two panels, by their probabilities.
  template <int WIDTH = 128> INLINE void add_values(float (&acc)[64], const Vec* values) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < KEYS; first += 16) {
#pragma unroll
      for (int vec = 0; vec < WIDTH / 8; vec += 2) {
        u32 b[4];
        ldmatrix_x4_transposed(b, values + vec / 8 * 8 * KEYS + 8 * first + swizzled(lane % 16, vec % 8 + lane / 16));
        add_mma<Value>(acc + 4 * vec, this->probs[first / 16], b[0], b[1]);
        add_mma<Value>(acc + 4 * vec + 4, this->probs[first / 16], b[2], b[3]);
      }
    }
  }
};
