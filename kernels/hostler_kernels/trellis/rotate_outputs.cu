// SPDX-License-Identifier: Apache-2.0
// Rotates and scales each pair's product, and adds up a token's by their shares. Bound by memory.
//   sums [SLICES, SPANS, tokens x TOP_K, padded SIZE]    scales [experts, SLICES, SIZE]    out [tokens, SIZE]
#include <trellis/stretch.cuh>

KERNEL rotate_outputs(const float* sums, const int* chosen, const float* shares, const Half* scales,
                      const Input* bias, Output* out, int tokens) {
  const Place<SIZE> at;
  await_inputs();
  if (at.row >= tokens) return;
  Stretch total = bias ? Stretch::load<SIZE>(bias, 0, at.column) : Stretch();
#pragma unroll 8
  for (int each = 0; each < TOP_K * SLICES; ++each) {
    const i64 pair = at.row * TOP_K + each / SLICES;
    const int slice = each % SLICES, matrix = chosen ? chosen[pair] * SLICES + slice : 0;
    const Stretch product = Stretch::gather<SIZE, SPANS>(sums, slice, tokens * TOP_K, pair, at.column);
    total.add(product.rotated() * Stretch::load<SIZE>(scales, matrix, at.column), shares ? shares[pair] : 1);
  }
  total.store<SIZE>(out, at.row, at.column);
}
