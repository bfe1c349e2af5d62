// SPDX-License-Identifier: Apache-2.0
// Between an expert's products: rotates gates and values back, applies SwiGLU, and rotates for the way down.
//   sums [2, SLICES, SPANS, pairs, padded SIZE]    scales [experts, SLICES, SIZE]    out [SLICES, pairs, padded SIZE]
#include <activation/swiglu.cuh>
#include <trellis/stretch.cuh>

KERNEL rotate_inner(const float* sums, const int* chosen, const Half* gate_scales, const Half* up_scales,
                    const Half* down_scales, Half* out, int pairs) {
  const Place<SIZE> at;
  const int slice = blockIdx.y;
  await_inputs();
  if (at.row >= pairs) return;
  const int matrix = chosen[at.row] * SLICES + slice;
  const auto finished = [&](int part, const Half* scales) {
    return Stretch::gather<SIZE, SPANS>(sums, part * SLICES + slice, pairs, at.row, at.column).rotated() *
           Stretch::load<SIZE>(scales, matrix, at.column);
  };
  const Stretch gates = finished(0, gate_scales), values = finished(1, up_scales);
  Stretch inner = Stretch::load<SIZE>(down_scales, matrix, at.column);
#pragma unroll
  for (int each = 0; each < 4; ++each) inner.values[each] *= swiglu(gates.values[each], values.values[each]);
  inner.rotated().store<padded(SIZE)>(out, i64(slice) * pairs + at.row, at.column);
}
