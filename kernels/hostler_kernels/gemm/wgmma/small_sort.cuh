// SPDX-License-Identifier: Apache-2.0
// Lists each expert's assignments in shared memory, as expert_lists.py does. For a few tokens, every thread block can do
// that for itself sooner than one more kernel would start. Needs the constant EXPERTS.
#pragma once

template <int TOKENS, int CHOICES> struct SmallSort {
  static constexpr int WORDS = (TOKENS + 31) / 32;
  static constexpr int ROUNDS = (TOKENS * CHOICES + THREADS - 1) / THREADS;
  u32 tokens_of[EXPERTS][WORDS];  // a bit for each
  int starts[EXPERTS], lists[TOKENS * CHOICES], used;

  INLINE void clear() {
    for (int i = threadIdx.x; i < EXPERTS * WORDS; i += THREADS) tokens_of[i / WORDS][i % WORDS] = 0;
    if (threadIdx.x == 0) used = 0;
    __syncthreads();
  }

  // How many of the tokens before `end` chose the expert.
  INLINE int count(int expert, int end = 32 * WORDS) const {
    int total = 0;
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      total += __popc(tokens_of[expert][word] & u32((1ll << min(max(end - 32 * word, 0), 32)) - 1));
    return total;
  }

  INLINE const int* list(int expert) const { return lists + starts[expert]; }

  // Where a list lies differs between thread blocks, but its order does not. The lists are whole after the next barrier.
  INLINE void sort(const volatile int* topk_ids, int tokens) {
    u32 experts[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int assignment = round * THREADS + threadIdx.x;
      experts[round] = assignment < tokens * CHOICES ? topk_ids[assignment] : -1;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const u32 token = (round * THREADS + threadIdx.x) / CHOICES;
      if (experts[round] < EXPERTS) atomicOr(&tokens_of[experts[round]][token / 32], 1u << token % 32);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) starts[expert] = atomicAdd(&used, count(expert));
    __syncthreads();
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const u32 assignment = round * THREADS + threadIdx.x;
      if (experts[round] < EXPERTS) lists[starts[experts[round]] + count(experts[round], assignment / CHOICES)] = assignment;
    }
  }
};
