// SPDX-License-Identifier: Apache-2.0
// A linear layer. A thread block takes ROWS outputs of every token. Bound by memory.
//   x [num_tokens, GROUPS, K]    out [num_tokens, OUTPUTS]
#include <gemm/gemv/gemv.cuh>

GEMV_KERNEL gemv_linear(const Vec* x, const Vec* codes, const u8* scales, const float* factors, const Value* bias,
                        Output* out, int num_tokens) {
  __shared__ CtaSums cta_sums;
  Lane lane;
  const int first = ROWS * blockIdx.x;
  const int row = first + lane.row;
  const int group = first / (OUTPUTS / GROUPS);
  const Vec* token = x + (min(lane.row % TOKENS, num_tokens - 1) * GROUPS + group) * (K / 8);
  lane.multiply({codes, scales, factors}, min(row, OUTPUTS - 1), min(row + HALF, OUTPUTS - 1),
                [=](int vec) { return token[vec]; });
  cta_sums.gather(lane);
  cta_sums.store<OUTPUTS>(out, bias, first, num_tokens);
}
