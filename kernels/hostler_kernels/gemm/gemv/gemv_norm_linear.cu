// SPDX-License-Identifier: Apache-2.0
// The residual sum, its RMSNorm and a linear layer. A thread block takes ROWS outputs of every token. Bound by memory.
//   out [num_tokens, OUTPUTS]
#include <gemm/gemv/input_norm.cuh>

STAGE_KERNEL(16)
gemv_norm_linear(const Vec* x, const Vec* residual, const Vec* norm_weight, Vec* summed, const Vec* codes,
                 const u8* scales, const float* factors, const Value* bias, int num_tokens, Output* out, Vec* normed) {
  __shared__ CtaSums cta_sums;
  Lane lane;
  StageInputs inputs(lane, x, residual, norm_weight, summed, normed, num_tokens);
  const int first = ROWS * blockIdx.x;
  const int row = first + lane.row;
  inputs.multiply(lane, {codes, scales, factors}, min(row, OUTPUTS - 1), min(row + HALF, OUTPUTS - 1));
  cta_sums.gather(lane);
  cta_sums.store<OUTPUTS>(out, bias, first, num_tokens);
}
