// SPDX-License-Identifier: Apache-2.0
// The arrivals on a CPU, where thread blocks run one after another.
#pragma once
#include <runtime/cuda/hopper.cuh>

inline bool is_last_warp(u32* counter, u32 warps) {
  __syncwarp();
  return __ballot_sync(0, threadIdx.x % 32 == 0 && (*counter = (*counter + 1) % warps) == 0);
}

inline void drop_cached_lines() {}
inline void arrive_with_copies(MBarrier& barrier) { barrier.arrive_after_copies(); }
