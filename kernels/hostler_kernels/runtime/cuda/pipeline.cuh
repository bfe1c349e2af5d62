// SPDX-License-Identifier: Apache-2.0
// A warp-specialized pipeline of warpgroups: the producer fills a ring of stages in shared memory, and the consumers,
// mostly two, compute from it. Needs the constants STAGES, STAGE_VECS and WGMMA.
// Without WGMMA the consumers use mma, and every warp keeps the registers that it started with, so sm_80 will do.
//
// The tensor cores read panels: lines of eight 16-byte vectors, each line swizzled by its number to spread the banks.
#pragma once
#include <runtime/cuda/hopper.cuh>

constexpr int PRODUCER_THREADS = 128;
constexpr int CONSUMER_WARPS = (THREADS - PRODUCER_THREADS) / 32;
static_assert(THREADS % 128 == 0 && THREADS <= 640);

// These use a vote, so that the compiler knows that a warp's lanes agree.
INLINE bool is_producer() { return __ballot_sync(0xFFFFFFFF, threadIdx.x < PRODUCER_THREADS); }
INLINE int consumer_warpgroup() {
  const auto is_from = [](int group) { return __ballot_sync(0xFFFFFFFF, threadIdx.x >= 128 * (1 + group)) != 0; };
  return is_from(1) + (CONSUMER_WARPS > 8 && is_from(2)) + (CONSUMER_WARPS > 12 && is_from(3));
}

// The producers give up registers, and the consumers take them.
template <int COUNT> INLINE void keep_registers() {
  if constexpr (WGMMA && COUNT < 65536 / THREADS) setmaxnreg_dec<COUNT>();
  else if constexpr (WGMMA) setmaxnreg_inc<COUNT>();
}

template <int LINE_VECS = 8> INLINE int swizzled(u32 line, u32 vec) {
  return line * LINE_VECS + (vec ^ line * LINE_VECS / 8 % LINE_VECS);
}

// Every thread counts the stages that have gone by, as `iteration`. The launch gives 1,024 bytes more than they take.
struct Pipeline {
  static_assert(STAGE_VECS % 64 == 0);
  MBarrier full[STAGES], empty[STAGES];

  static INLINE Vec* stage(u32 iteration) {
    Vec* start = dynamic_shared();
    return start + -shared_address(start) % 1024 / 16 + iteration % STAGES * STAGE_VECS;
  }

  static INLINE Vec* after_stages() { return stage(0) + STAGES * STAGE_VECS; }

  INLINE void prepare(int consumer_warps = CONSUMER_WARPS) {
    if (threadIdx.x < STAGES) full[threadIdx.x].prepare(PRODUCER_THREADS), empty[threadIdx.x].prepare(consumer_warps);
    __syncthreads();
  }

  INLINE Vec* acquire(u32 iteration) {
    return empty[iteration % STAGES].wait(~(iteration / STAGES) % 2), stage(iteration);
  }
  // The barrier waits until the copies have landed, so they need no fence.
  INLINE void publish(u32 iteration) { full[iteration % STAGES].arrive_after_copies(); }
  INLINE void finish() { cp_async_commit(), cp_async_wait<0>(); }
  INLINE void publish_stores(u32 iteration) {
    finish();
    if constexpr (WGMMA) fence_proxy_async();
    full[iteration % STAGES].arrive_if(true);
  }

  INLINE const Vec* wait(u32 iteration) {
    return full[iteration % STAGES].wait(iteration / STAGES % 2), stage(iteration);
  }
  INLINE void release(u32 iteration) {
    __syncwarp();
    empty[iteration % STAGES].arrive_if(threadIdx.x % 32 == 0);
  }
};
