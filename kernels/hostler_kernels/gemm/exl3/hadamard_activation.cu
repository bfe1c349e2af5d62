// SPDX-License-Identifier: Apache-2.0
// The pass between the GEMMs of a prefill; intermediate.cuh has its shapes. A warp takes one segment. Bound by memory.
#include <gemm/exl3/intermediate.cuh>

KERNEL hadamard_activation(const float* sums, const volatile int* experts, const Half* gate_scales,
                           const Half* up_scales, const Half* down_scales, Half* out, int assignments,
                           const Input* biases) {
  const SegmentIndex<SIZE> index;
  const int expert = experts[min(int(index.row), assignments - 1)];
  const Intermediate intermediate(expert, blockIdx.y, index.column, gate_scales, up_scales, down_scales);
  pdl_wait();
  if (index.row < assignments) intermediate.write<1>(sums, biases, out, assignments, index.row);
}
