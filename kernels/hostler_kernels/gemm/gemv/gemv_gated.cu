// SPDX-License-Identifier: Apache-2.0
// An MLP's gate and up projections, and its activation. A thread block takes HALF gates of every token, with their up
// values. Bound by memory.
//   the weights and bias have OUTPUTS gates, and then as many up values    out [num_tokens, OUTPUTS]
#include <gemm/activation.cuh>
#include <gemm/bias.cuh>
#include <gemm/gemv/input_norm.cuh>

static_assert(THREADS >= HALF * TOKENS);

STAGE_KERNEL(16)
gemv_gated(const Vec* x, const Vec* residual, const Vec* norm_weight, Vec* summed, const Vec* codes, const u8* scales,
           const float* factors, const Value* bias, int num_tokens, Value* out) {
  __shared__ CtaSums cta_sums;
  Lane lane;
  StageInputs inputs(lane, x, residual, norm_weight, summed, nullptr, num_tokens);
  const int first = HALF * blockIdx.x;
  const int gate = min(first + lane.row, OUTPUTS - 1);
  inputs.multiply(lane, {codes, scales, factors}, gate, gate + OUTPUTS);
  cta_sums.gather(lane);
  const int token = threadIdx.x / HALF;
  const int row = threadIdx.x % HALF;
  if (token >= num_tokens || first + row >= OUTPUTS) return;
  const auto projected = [&](int is_up) {
    return rounded(Bias::of(bias, is_up * OUTPUTS + first + row).added_to(cta_sums.total(token, is_up * HALF + row)));
  };
  round_to(out[token * OUTPUTS + first + row], activate(projected(0), projected(1)));
}
