// SPDX-License-Identifier: Apache-2.0
// Lists the cache slots of a token's TOP_K best scores in order, by radix select. A thread block takes one token.
//
// Three histograms find the threshold, and two more passes count and list the entries that reach it. Nothing is
// gathered into a bucket, so no number of ties can overflow one. Bound by those passes.
//   all_scores [tokens, score_stride]    requests, visible [tokens]    slots [tokens, TOP_K]
#include <ops/attention/indexer/radix_select.cuh>

constexpr int BATCH = 8;

// Keys order as the scores do, with any NaN at the top. All lie above 0, which stands for none.
INLINE u32 key_of(float score) {
  const u32 bits = score == 0 ? 0 : __float_as_uint(score);
  return score != score ? ALL : bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

// Each warp has one run of the scores, and visits it in order.
template <class Visit> INLINE void for_each_key(const float* scores, int length, Visit visit) {
  const int run = (length + THREADS - 1) / THREADS * 32;
  const int begin = threadIdx.x / 32 * run;
  const int end = min(begin + run, length);
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * BATCH) {
    const int entry = first + threadIdx.x % 32;
    u32 keys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) keys[i] = entry + 32 * i < end ? key_of(scores[entry + 32 * i]) : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) visit(keys[i], entry + 32 * i);
  }
}

KERNEL radix_topk(const float* all_scores, const int* block_table, const int* requests, const int* visible, int* slots,
                  int score_stride, int table_stride) {
  pdl_wait();
  const float* scores = all_scores + i64(blockIdx.x) * score_stride;
  const int* blocks = block_table + i64(requests[blockIdx.x]) * table_stride;
  const int length = visible[blockIdx.x];
  int* out = slots + i64(blockIdx.x) * TOP_K;
  const auto slot_of = [=](int entry) { return blocks[entry / PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE; };
  if (length <= TOP_K) {
    for (int entry = threadIdx.x; entry < TOP_K; entry += THREADS) out[entry] = entry < length ? slot_of(entry) : -1;
    return;
  }

  u32 threshold = 0;  // the least key that is kept, as far as it is known
  int wanted = TOP_K;  // of the keys that agree with it
#pragma unroll 1
  for (int shift = 22; shift >= 0; shift -= 11) {
    const Digit digit = find_digit(wanted, [&](int* counts) {
      for_each_key(scores, length, [&](u32 key, int) {
        if (key && (key ^ threshold) >> shift < DIGITS) atomicAdd(&counts[(key >> shift) % DIGITS], 1);
      });
    });
    threshold |= u32(digit.value) << shift;
    wanted -= digit.above;
  }

  int better = 0;
  int tied = 0;
  for_each_key(scores, length, [&](u32 key, int) { better += key > threshold, tied += key == threshold; });
  warp_scan(better);
  warp_scan(tied);
  const bool is_last_lane = threadIdx.x % 32 == 31;  // so the whole warp gets the sums of the warps before it
  better = cta_scan(is_last_lane ? better : 0);
  tied = cta_scan(is_last_lane ? tied : 0);
  const u32 lanes_before = (1u << threadIdx.x % 32) - 1;
  for_each_key(scores, length, [&](u32 key, int entry) {
    const u32 betters = __ballot_sync(ALL, key > threshold);
    const u32 ties = __ballot_sync(ALL, key == threshold);
    const int earlier_ties = tied + __popc(ties & lanes_before);
    if (key > threshold || (key == threshold && earlier_ties < wanted))
      out[better + __popc(betters & lanes_before) + min(earlier_ties, wanted)] = slot_of(entry);
    better += __popc(betters);
    tied += __popc(ties);
  });
}
