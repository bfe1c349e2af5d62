// SPDX-License-Identifier: Apache-2.0
// Scales and transforms each assignment's token for each matrix that will read it. Bound by memory.
//   x [assignments / TOP_K, SIZE]    scales [experts, SLICES, SIZE]    out [MATRICES, SLICES, assignments, padded SIZE]
#include <gemm/exl3/hadamard.cuh>

KERNEL hadamard_inputs(const Input* x, const int* experts, const Half* first_scales, const Half* second_scales,
                       Half* out, int assignments) {
  const SegmentIndex<SIZE> index;
  pdl_wait();
  if (index.row >= assignments) return;
  const int expert = experts ? experts[index.row] : 0;
  const Segment token = Segment::load<SIZE>(x, u32(index.row) / TOP_K, index.column);
#pragma unroll
  for (int matrix = 0; matrix < MATRICES * SLICES; ++matrix) {
    const Half* scales = matrix < SLICES ? first_scales : second_scales;
    const Segment scaled = token * Segment::load<SIZE>(scales, expert * SLICES + matrix % SLICES, index.column);
    scaled.hadamard().store<padded(SIZE)>(out, i64(matrix) * assignments + index.row, index.column);
  }
}
