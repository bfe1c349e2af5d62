// SPDX-License-Identifier: Apache-2.0
// What the CUDA kernels share: the width of a token's inputs, and its decay.
#pragma once

constexpr int WIDTH = 2 * KEY_HEADS * KEY_DIM + HEADS * (VALUE_DIM + 1 + (BY_CHANNEL ? KEY_DIM : 1));

INLINE float softplus(float value) { return fmaxf(value, 0) + log1pf(__expf(-fabsf(value))); }

INLINE float log_decay(float rate, float logit) {
  if constexpr (LOWER_BOUND_BITS != 0) return __uint_as_float(LOWER_BOUND_BITS) / (1 + __expf(-rate * logit));
  return -rate * softplus(logit);
}
