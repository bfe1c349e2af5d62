// SPDX-License-Identifier: Apache-2.0
// A cluster on a CPU, whose thread blocks run one at a time. The grid runs twice, and the second run reads what the
// first has sent. So it suits only kernels that write none of their inputs.
#pragma once
#include <runtime/cuda/hopper.cuh>

namespace emulator {
[[gnu::visibility("default")]] void run_twice();
}

template <int COUNT, int CLUSTER> struct ClusterSums {
  struct Part { float value; int sends; };
  static inline Part parts[1024][COUNT][CLUSTER];

  void prepare() {
    emulator::faults += gridDim.x % CLUSTER || gridDim.x > 1024;
    emulator::run_twice();
    __syncthreads();
  }

  void send(int index, int receiver, float value) {
    emulator::faults += receiver >= CLUSTER;
    Part& part = parts[blockIdx.x / CLUSTER * CLUSTER + receiver][index][blockIdx.x % CLUSTER];
    part = {value, part.sends + 1};
  }

  // On a GPU, a part that is sent twice or never would end the wait too soon or never. Here it spoils the sum.
  float total(int index) {
    __syncwarp();
    const Part* own = parts[blockIdx.x][index];
    const int rank = blockIdx.x % CLUSTER;
    float sum = 0;
    for (int sender = 0; sender < CLUSTER; ++sender)
      sum += own[sender].sends + (sender > rank) == own[rank].sends ? own[sender].value : NAN;
    return sum;
  }
};
