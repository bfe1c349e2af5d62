// SPDX-License-Identifier: Apache-2.0
// GQA's QKV projection, and then what `qkv_rope` does: the heads' norms, RoPE and the cache write. Bound by memory.
//
// A thread block takes HALF pairs of one head, where a pair is two values that rotate together. Under partial RoPE, the
// values past the ROTATED pairs are paired likewise. With HEAD_NORMS, a head's thread blocks are a cluster.
//   queries [num_tokens, HEADS, DIM]    cache [blocks, 2 x KV_HEADS, PAGE_SIZE, DIM]    cos_sin [positions, 2, ROTATED]
#include <gemm/bias.cuh>
#include <gemm/gemv/input_norm.cuh>
#include <runtime/cuda/cluster.cuh>

constexpr int HEAD_CTAS = DIM / ROWS;
static_assert(THREADS >= HALF * TOKENS);

// Where a pair's first or second value lies in its head.
INLINE int dim_of(int pair, int second) {
  return pair < ROTATED ? pair + second * ROTATED : pair + ROTATED + second * (DIM / 2 - ROTATED);
}

STAGE_KERNEL(24)
gemv_rotary(const Vec* x, const Vec* residual, const Vec* norm_weight, Vec* summed, const Vec* codes, const u8* scales,
            const float* factors, const Value* bias, int num_tokens, Value* queries, Value* cache, const int* positions,
            const int* slots, const float* cos_sin, const Value* q_norm, const Value* k_norm, const Vec* upcoming,
            int upcoming_vecs, int page_vecs) {
  __shared__ CtaSums cta_sums;
  __shared__ ClusterSums<TOKENS, HEAD_CTAS> squares;
  if constexpr (HEAD_NORMS) squares.prepare();
  Lane lane;
  StageInputs inputs(lane, x, residual, norm_weight, summed, nullptr, num_tokens);
  const int head = blockIdx.x / HEAD_CTAS;
  const int first = blockIdx.x % HEAD_CTAS * HALF;
  const bool is_value = head >= HEADS + KV_HEADS;

  // The first threads each finish one pair of one token. What they need for that is loaded beside the inputs.
  const int token = threadIdx.x / HALF % TOKENS;
  const int pair = first + threadIdx.x % HALF;
  const bool finishes = threadIdx.x < HALF * num_tokens;
  const Value* head_weight = head < HEADS ? q_norm : k_norm;
  Value gains[2] = {};
  if (HEAD_NORMS && finishes) gains[0] = head_weight[dim_of(pair, 0)], gains[1] = head_weight[dim_of(pair, 1)];
  float cos = 1, sin = 0;
  int slot = -1;
  inputs.multiply(lane, {codes, scales, factors}, head * DIM + dim_of(first + lane.row, 0),
                  head * DIM + dim_of(first + lane.row, 1), [&] {
                    if (!finishes) return;
                    slot = slots[token];
                    if (is_value || pair >= ROTATED) return;
                    const float* angle = cos_sin + i64(positions[token]) * 2 * ROTATED + pair;
                    cos = angle[0], sin = angle[ROTATED];
                  });
  cta_sums.gather(lane);
  // Attention leaves memory idle, so the L2 cache can fill with the weights that follow it.
  if (threadIdx.x == THREADS - 1 && upcoming_vecs) prefetch_to_l2(upcoming + blockIdx.x * upcoming_vecs, upcoming_vecs);
  if (threadIdx.x / 32 * 32 >= HALF * TOKENS) return;

  float values[2];
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const float sum = cta_sums.total(token, second * HALF + pair - first);
    values[second] = rounded(Bias::of(bias, head * DIM + dim_of(pair, second)).added_to(sum));
  }
  if (HEAD_NORMS && !is_value) {
    float part = values[0] * values[0] + values[1] * values[1];
#pragma unroll
    for (int bit = 1; bit < HALF; bit *= 2) part += __shfl_xor_sync(0xFFFFFFFF, part, bit);
    if (threadIdx.x < HALF * TOKENS)
      for (int receiver = pair - first; receiver < HEAD_CTAS; receiver += HALF) squares.send(token, receiver, part);
    const float factor = rsqrtf(squares.total(token) * (1.0f / DIM) + __uint_as_float(HEAD_EPSILON_BITS));
#pragma unroll
    for (int i = 0; i < 2; ++i) values[i] *= factor * (to_float(gains[i]) + __uint_as_float(HEAD_OFFSET_BITS));
  }
  if (!finishes || (head >= HEADS && slot < 0)) return;
  // Values follow keys both in the weights and in a cache block.
  Value* out = head < HEADS ? queries + (token * HEADS + head) * DIM
                            : cache + i64(slot / PAGE_SIZE) * page_vecs * 8 +
                                  ((head - HEADS) * PAGE_SIZE + slot % PAGE_SIZE) * DIM;
  round_to(out[dim_of(pair, 0)], values[0] * cos - values[1] * sin);
  round_to(out[dim_of(pair, 1)], values[1] * cos + values[0] * sin);
}
