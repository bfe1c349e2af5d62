// SPDX-License-Identifier: Apache-2.0
// Sums over a warp, in which every lane takes part.
#pragma once

template <class T> INLINE T sum_warp(T value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(0xFFFFFFFF, value, bit);
  return value;
}
