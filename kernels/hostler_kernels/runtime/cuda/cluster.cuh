// SPDX-License-Identifier: Apache-2.0
// Sums over a cluster: CLUSTER neighbouring thread blocks that run at once, and can write each other's shared memory.
// That needs sm_90, and a `Program` with that `cluster`, of at least two. The tests replace this header too.
#pragma once
#include <runtime/cuda/hopper.cuh>

// Each thread block sends its part of COUNT sums to every other. A barrier counts the bytes that arrive, so no fence
// waits for global memory. The wait needs no deadline, since a cluster's thread blocks start together.
template <int COUNT, int CLUSTER> struct ClusterSums {
  MBarrier barrier;
  float parts[COUNT][CLUSTER];

  // Every thread of the cluster calls it first.
  INLINE void prepare() {
    if (threadIdx.x == 0) {
      barrier.prepare(1);
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;"
                   ::"r"(shared_address(&barrier)), "n"(4 * COUNT * CLUSTER) : "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }

  // Some one thread of each thread block calls it for each sum and each receiver.
  INLINE void send(int index, int receiver, float part) {
    asm volatile("{ .reg .b32 place, counter;"
                 " mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
                 " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %3, [counter]; }"
                 ::"r"(shared_address(&parts[index][blockIdx.x % CLUSTER])), "r"(shared_address(&barrier)),
                 "r"(receiver), "r"(__float_as_uint(part)) : "memory");
  }

  INLINE float total(int index) {
    barrier.wait(0);
    float sum = 0;
#pragma unroll
    for (int sender = 0; sender < CLUSTER; ++sender) sum += parts[index][sender];
    return sum;
  }
};
