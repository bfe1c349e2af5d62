// SPDX-License-Identifier: Apache-2.0
// The down projection of a decode step, and the sum of each token's experts. Its first weights load while the kernel
// before it still runs. The warp that stores the last of a segment's parts adds them all in their order.
//   inputs [SLICES, assignments, K]    scales [experts, SLICES, SIZE]    biases [experts, SIZE]
//   parts [assignments, SLICES x SPLITS, N]    counters [tokens, N / 128]    out [tokens, SIZE]
#include <ops/moe/exl3/thin_product.cuh>

constexpr int PARTS = TOP_K * SLICES * SPLITS;  // of one token

BOUNDED_KERNEL(CTAS_PER_SM * THREADS)
exl3_thin_down(const Half* inputs, const int* routing, const float* topk_weights, const Vec* words, const Half* scales,
               const int* table, const Input* biases, float* parts, u32* counters, Input* out, int assignments) {
  __shared__ WarpMemory memory[WARPS];
  const ThinProduct product(memory, routing, assignments);  // needs no wait: exl3_thin_up has waited for the routing
  if (!product.num_rows) return;
  const Segment factors = Segment::load<SIZE>(scales, product.expert * SLICES + product.slice, product.column);
  const auto set_inputs = [&](int column) {
#pragma unroll 1
    for (int row = 0; row < product.num_rows; ++row)
      product.set_input(row, Segment::load<K>(inputs, product.slice * assignments + product.own.assignments[row], column));
  };
  const auto finish = [&](int assignment, const Segment& sums) {
    const float weight = topk_weights[assignment];
    const int token = u32(assignment) / TOP_K;
    Segment part;
    if (HAS_BIAS && blockIdx.y == 0) part.add(Segment::load<SIZE>(biases, product.expert, product.column), weight);
    part.add(sums.hadamard() * factors, weight);
    part.store<N>(parts, assignment * SLICES * SPLITS + blockIdx.y, product.column);
    if (is_last_warp(counters + token * (N / 128) + blockIdx.x, PARTS))
      Segment::sum_splits<SIZE, PARTS>(parts, token, 1, 0, product.column).store<SIZE>(out, token, product.column);
  };
  product.run(words, table, [] { pdl_wait(); }, set_inputs, finish);
}
