// SPDX-License-Identifier: Apache-2.0
// The prologue of the experts: a thread block picks its token's experts from the router's scores, as `routing` does.
//
// One warp does that for the others. A lane holds neighbouring experts, so the lowest lane wins a tie.
// With no NUM_EXPERTS, the routing is given and none of this runs.
#pragma once
#include <runtime/cuda/warp.cuh>

struct TopK {
  static constexpr int LANE_EXPERTS = NUM_EXPERTS ? (NUM_EXPERTS + 31) / 32 : 1;
  static constexpr int TAKEN = -0x7FFFFFFF - 1;
  int ids[TOP_K];
  float weights[TOP_K];

  // Thread blocks choose different warps, so that those on one SM use different schedulers.
  static INLINE bool is_picker() { return threadIdx.x / 32 == blockIdx.y % (THREADS / 32); }

  // Both kernels must pick alike, so these sums may not be contracted with a product.
  static INLINE float sigmoid(float score) { return __fdividef(1, __fadd_rn(1, __expf(-score))); }

  // An integer that sorts as the float does. Even NaN's is above TAKEN.
  static INLINE int ordered(float key) {
    const int bits = key == 0 ? 0 : __float_as_uint(key > -3e38f ? key : -3e38f);
    return bits ^ (bits >> 31 & 0x7FFFFFFF);
  }

  // Fills the first `count` of `ids`. `biases` is [NUM_EXPERTS], and is read only with SIGMOID.
  template <class Score> INLINE void pick(const Score* scores, const float* biases, int count) {
    const int lane = threadIdx.x % 32;
    int keys[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      const int expert = min(lane * LANE_EXPERTS + i, NUM_EXPERTS - 1);
      const float score = scores[expert];
      const int key = ordered(SIGMOID ? __fadd_rn(sigmoid(score), biases[expert]) : score);
      keys[i] = lane * LANE_EXPERTS + i < NUM_EXPERTS ? key : TAKEN;
    }
#pragma unroll 1
    for (int choice = 0; choice < count; ++choice) {
      int best = keys[0], place = 0;
#pragma unroll
      for (int i = 1; i < LANE_EXPERTS; ++i) place = keys[i] > best ? i : place, best = max(best, keys[i]);
      const u32 leaders = __ballot_sync(0xFFFFFFFF, best == __reduce_max_sync(0xFFFFFFFF, best));
      const bool wins = leaders << (31 - lane) == 1u << 31;
      if (wins) ids[choice] = lane * LANE_EXPERTS + place;
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = wins && i == place ? TAKEN : keys[i];
    }
  }

  // Fills `weights`, once all of `ids` is picked.
  template <class Score> INLINE void weigh(const Score* scores) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    const float highest = scores[ids[0]];
    const auto affinity = [&](int expert) {
      const float score = scores[expert];
      return SIGMOID ? sigmoid(score) : __expf(score - highest);
    };
    const float own = lane < TOP_K ? affinity(ids[lane]) : 0;
    float total = 1;
    if (RENORMALIZE) {
      total = warp_sum(own) + 1e-20f;
    } else if (!SIGMOID) {
      total = 0;
      for (int expert = lane; expert < NUM_EXPERTS; expert += 32) total += affinity(expert);
      total = warp_sum(total);
    }
    if (lane < TOP_K) weights[lane] = own * __uint_as_float(ROUTED_SCALE_BITS) / total;
  }
};
