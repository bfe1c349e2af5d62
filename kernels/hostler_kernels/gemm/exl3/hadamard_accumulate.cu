// SPDX-License-Identifier: Apache-2.0
// Does what hadamard_outputs.cu does, for the packed sums of one slice of the sorted assignments. A warp takes eight
// segments of one token. Bound by memory.
// A token's assignments are added in their experts' order, which the slices follow too, so their size changes no bit.
//   sums [SLICES, assignments, padded SIZE], of K products each    experts [assignments]
//   indices, topk_weights [tokens, TOP_K]    earlier, total_out, out [tokens, SIZE]    biases [experts, SIZE]
#include <gemm/exl3/hadamard.cuh>
#include <gemm/exl3/hadamard_mma.cuh>

constexpr int SEGMENTS = padded(SIZE) / 128;
constexpr int TOKEN_WARPS = (SEGMENTS + 7) / 8;

// The first slice has no `earlier` total, and the last one has an `out`.
BOUNDED_KERNEL(512) hadamard_accumulate(const Half* sums, const int* experts, const int* indices, const float* topk_weights,
                                        const Half* scales, const float* earlier, float* total_out, Output* out,
                                        int tokens, int assignments, const Output* biases) {
  const int lane = threadIdx.x % 32;
  const u32 warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const i64 token = warp / TOKEN_WARPS;
  const int first = warp % TOKEN_WARPS * 8;
  // A lane ends up with eight runs of four values, and this is where one starts.
  const auto column = [=](int run) {
    return 128 * (first + lane % 4 * 2 + run / 4) + (run & 2) * 32 + lane / 4 * 8 + run % 2 * 4;
  };
  const Rotation rotation = Rotation::of_packed();
  pdl_wait();
  if (token >= tokens) return;
  int token_indices[(TOP_K + 31) / 32];  // The lanes share them out.
#pragma unroll
  for (int i = 0; 32 * i < TOP_K; ++i) token_indices[i] = 32 * i + lane < TOP_K ? indices[token * TOP_K + 32 * i + lane] : -1;
  Segment totals[8];
#pragma unroll
  for (int run = 0; earlier && run < 8; ++run) totals[run] = Segment::load<SIZE>(earlier, token, column(run));
  for (int done = -1;;) {
    int next = assignments;
    int choice = 0;
#pragma unroll
    for (int i = 0; 32 * i < TOP_K; ++i)
      if (token_indices[i] > done && token_indices[i] < next) next = token_indices[i], choice = 32 * i + lane;
    done = -__reduce_max_sync(0xFFFFFFFF, -next);
    if (done == assignments) break;
    const float weight = topk_weights[token * TOP_K + __reduce_max_sync(0xFFFFFFFF, next == done ? choice : 0)];
    const i64 expert = experts[done];
#pragma unroll
    for (int run = 0; HAS_BIAS && run < 8; ++run) totals[run].add(Segment::load<SIZE>(biases, expert, column(run)), weight);
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
      const Half* row = sums + (i64(slice) * assignments + done) * padded(SIZE);
      const Half* segment = row + 128 * min(first + lane / 4, SEGMENTS - 1);
      Vec vecs[4], factors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vecs[i] = *reinterpret_cast<const Vec*>(segment + Rotation::packed_start(i));
        const Half* from = scales + (expert * SLICES + slice) * SIZE + column(2 * i);
        factors[i] = SIZE % 1024 == 0 || column(2 * i) < SIZE ? load_eight<SIZE>(from, column(2 * i)) : Vec();
      }
      Eights products;
      rotation.packed(vecs, products);
      const float factor = weight * (Rotation::REMAINING_FACTOR * packed_divisor(K));
#pragma unroll
      for (int i = 0; i < 32; ++i)
        totals[i / 4].values[i % 4] += factor * (products[i / 16][i / 8 % 2][i % 8] * value_at<Half>(factors[i / 8], i % 8));
    }
  }
#pragma unroll
  for (int run = 0; run < 8; ++run) {
    if (out) totals[run].store<SIZE>(out, token, column(run));
    else totals[run].store<SIZE>(total_out, token, column(run));
  }
}
