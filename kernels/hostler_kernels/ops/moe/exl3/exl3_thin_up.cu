// SPDX-License-Identifier: Apache-2.0
// The gate and up projections of a decode step, from the tokens to the transformed inputs of the down projection.
// The warp that stores the last of a segment's splits adds them all in their order, and activates them.
//   x [tokens, HIDDEN_SIZE]    input scales [experts, SLICES, HIDDEN_SIZE]    counters [assignments, SLICES, N / 128]
// intermediate.cuh has the other shapes.
#include <gemm/exl3/intermediate.cuh>
#include <ops/moe/exl3/thin_product.cuh>

BOUNDED_KERNEL(CTAS_PER_SM * THREADS)
exl3_thin_up(const Input* x, const int* routing, const Vec* gate_words, const Half* gate_input_scales,
             const Half* gate_scales, const int* gate_table, const Vec* up_words, const Half* up_input_scales,
             const Half* up_scales, const int* up_table, const Half* down_scales, const Input* biases, float* sums,
             u32* counters, Half* out, int assignments) {
  __shared__ WarpMemory memory[WARPS];
  const bool is_up = blockIdx.y >= SLICES * SPLITS;
  const int* table = is_up ? up_table : gate_table;
  if (EXPERTS > 1 && blockIdx.x + blockIdx.z + threadIdx.x == 0)
    prefetch_to_l2(reinterpret_cast<const Vec*>(table), EXPERTS / 2);
  pdl_wait();
  const ThinProduct product(memory, routing, assignments);
  if (!product.num_rows) return;
  const auto set_inputs = [&](int column) {
    const Half* scales = is_up ? up_input_scales : gate_input_scales;
    const Segment factors = Segment::load<HIDDEN_SIZE>(scales, product.expert * SLICES + product.slice, column);
#pragma unroll 1
    for (int row = 0; row < product.num_rows; ++row) {
      const Segment token = Segment::load<HIDDEN_SIZE>(x, u32(product.own.assignments[row]) / TOP_K, column);
      product.set_input(row, (token * factors).hadamard());
    }
  };
  const auto finish = [&](int assignment, const Segment& part) {
    part.store<N>(sums, i64(blockIdx.y) * assignments + assignment, product.column);
    if (!is_last_warp(counters + (assignment * SLICES + product.slice) * (N / 128) + blockIdx.x, 2 * SPLITS)) return;
    const Intermediate intermediate(product.expert, product.slice, product.column, gate_scales, up_scales, down_scales);
    intermediate.write<SPLITS>(sums, biases, out, assignments, assignment);
  };
  product.run(is_up ? up_words : gate_words, table, [] {}, set_inputs, finish);
}
