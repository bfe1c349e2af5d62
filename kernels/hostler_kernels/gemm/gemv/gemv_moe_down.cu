// SPDX-License-Identifier: Apache-2.0
// The experts' down projection. A thread block takes ROWS outputs of one token, with K_WARPS warps for each of its
// experts, and adds them up by the router's weights. Bound by memory.
//   intermediate [assignments, K]    out [assignments / TOP_K, WIDTH], which the weights pad to OUTPUTS
// With NUM_EXPERTS it takes the router's `scores`, as gemv_moe_up does.
#include <gemm/bias.cuh>
#include <gemm/gemv/gemv.cuh>
#include <gemm/gemv/top_k.cuh>

GEMV_KERNEL gemv_moe_down(const Vec* intermediate, const Vec* codes, const u8* scales, const float* factors,
                          const volatile int* topk_ids, const volatile float* topk_weights, Value* out,
                          const Value* biases, const volatile float* scores, int score_bytes,
                          const float* correction_bias) {
  __shared__ CtaSums cta_sums;
  Lane lane;
  const int first = ROWS * blockIdx.y;
  const int assignment = blockIdx.x * TOP_K + threadIdx.x / 32 / K_WARPS;
  // The routing needs no wait: gemv_moe_up has waited for it before letting this kernel start.
  // What that kernel picks would need one, so this one picks again.
  __shared__ TopK top_k;
  if constexpr (NUM_EXPERTS > 0) {
    if (TopK::is_picker()) {
      top_k.pick(scores + blockIdx.x * (score_bytes / 4), correction_bias, TOP_K);
      top_k.weigh(scores + blockIdx.x * (score_bytes / 4));
    }
    __syncthreads();
  }
  const auto expert_of = [&](int index) { return NUM_EXPERTS ? top_k.ids[index % TOP_K] : +topk_ids[index]; };
  const auto weight_of = [&](int index) { return NUM_EXPERTS ? top_k.weights[index % TOP_K] : +topk_weights[index]; };
  const i64 row = i64(expert_of(assignment)) * OUTPUTS + first + lane.row;
  const float topk_weight = weight_of(assignment);
  Bias bias;
  if (HAS_BIAS && threadIdx.x < ROWS) {
#pragma unroll
    for (int choice = 0; choice < TOP_K; ++choice) {
      const int other = blockIdx.x * TOP_K + choice;
      bias.value += weight_of(other) * Bias::of(biases, i64(expert_of(other)) * OUTPUTS + first + threadIdx.x).value;
    }
  }
  lane.multiply({codes, scales, factors}, row, row + HALF,
                [=](int vec) { return intermediate[assignment * (K / 8) + vec]; });
  cta_sums.gather(lane, topk_weight);
  if (threadIdx.x < ROWS)
    round_to(out[blockIdx.x * WIDTH + first + threadIdx.x], bias.added_to(cta_sums.total(0, threadIdx.x)));
}
