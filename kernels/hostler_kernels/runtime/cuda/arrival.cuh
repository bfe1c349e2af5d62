// SPDX-License-Identifier: Apache-2.0
// Ways to hand results from one thread to another, beside the barriers. The tests replace this header too.
#pragma once
#include <runtime/cuda/hopper.cuh>

// Each of `warps` warps, from anywhere in the grid, calls it once it has stored its part. The last gets true, and may then
// read all parts. Nothing waits. The counter starts at zero, and the last warp leaves it so.
INLINE bool is_last_warp(u32* counter, u32 warps) {
  u32 earlier = warps;
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(warps - 1) : "memory");
  __syncwarp();
  return __ballot_sync(0xFFFFFFFF, earlier == warps - 1);
}

// Later loads get past what the SM's own cache holds now.
INLINE void drop_cached_lines() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// One arrival, which covers both the thread's stores and its copies. It does not wait for those to land.
INLINE void arrive_with_copies(MBarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
  barrier.arrive_if(true);
}
