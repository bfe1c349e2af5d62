// SPDX-License-Identifier: Apache-2.0
// The experts' gate and up projections. A thread block takes HALF gates of one assignment's expert, with their up
// values, and activates them. Thread blocks of the same rows start together, so assignments that share an expert
// share its reads too. Bound by memory.
//   x [assignments / TOP_K, WIDTH], which the weights pad to K    out [assignments, OUTPUTS]
// With NUM_EXPERTS it takes the router's `scores`, whose rows lie `score_bytes` apart, in place of `topk_ids`.
#include <gemm/activation.cuh>
#include <gemm/bias.cuh>
#include <gemm/gemv/gemv.cuh>
#include <gemm/gemv/top_k.cuh>

GEMV_KERNEL gemv_moe_up(const Vec* x, const Vec* codes, const u8* scales, const float* factors, const int* topk_ids,
                        Value* out, const Value* biases, const float* scores, int score_bytes,
                        const float* correction_bias) {
  __shared__ CtaSums cta_sums;
  Lane lane;
  const int first = HALF * blockIdx.y;
  const int assignment = blockIdx.x;
  const int index = threadIdx.x;
  pdl_wait();
  __shared__ TopK top_k;
  if constexpr (NUM_EXPERTS > 0) {
    if (TopK::is_picker())
      top_k.pick(scores + assignment / TOP_K * (score_bytes / 4), correction_bias, assignment % TOP_K + 1);
    __syncthreads();
  }
  const int expert = NUM_EXPERTS ? top_k.ids[assignment % TOP_K] : topk_ids[assignment];
  const i64 gate = i64(expert) * 2 * OUTPUTS + first + lane.row;
  const Bias gate_bias = Bias::of(biases, gate - lane.row + index % HALF);
  const Bias up_bias = Bias::of(biases, gate - lane.row + index % HALF + OUTPUTS);
  lane.multiply({codes, scales, factors}, gate, gate + OUTPUTS,
                [=](int vec) {
                  return WIDTH == K || vec < WIDTH / 8 ? x[assignment / TOP_K * (WIDTH / 8) + vec] : Vec{};
                });
  cta_sums.gather(lane);
  if (index < HALF)
    round_to(out[assignment * OUTPUTS + first + index],
             activate(gate_bias.added_to(cta_sums.total(0, index)), up_bias.added_to(cta_sums.total(0, HALF + index))));
}
