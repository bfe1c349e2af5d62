// SPDX-License-Identifier: Apache-2.0
// Lists the cache slots of a token's TOP_K best scores in order, by radix select. A thread block takes one token.
//
// Three histograms find the threshold, and two more passes count and list the entries that reach it. Nothing is
// gathered into a bucket, so no number of ties can overflow one. Bound by those passes.
//   all_scores [tokens, score_stride]    requests, visible [tokens]    slots [tokens, TOP_K]

constexpr int WARPS = THREADS / 32;
constexpr int DIGITS = 2048;
constexpr int DIGITS_PER_THREAD = DIGITS / THREADS;
constexpr int BATCH = 8;
constexpr u32 ALL = 0xFFFFFFFF;

// Keys order as the scores do, with any NaN at the top. All lie above 0, which stands for none.
INLINE u32 key_of(float score) {
  const u32 bits = score == 0 ? 0 : __float_as_uint(score);
  return score != score ? ALL : bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

// The sum of `value` over the lanes before this one. `value` becomes the sum over all.
INLINE int warp_scan(int& value) {
  int before = 0;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const int other = __shfl_xor_sync(ALL, value, bit);
    before += threadIdx.x & bit ? other : 0;
    value += other;
  }
  return before;
}

// The same sum over the thread block.
INLINE int cta_scan(int value) {
  __shared__ int totals[WARPS];
  const int before = warp_scan(value);
  const int lane = threadIdx.x % 32;
  __syncthreads();
  if (lane == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  int earlier = lane < threadIdx.x / 32 ? totals[lane] : 0;
  warp_scan(earlier);
  return before + earlier;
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
  __shared__ int counts[DIGITS], found_digit, found_above;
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
    int* bins = counts + DIGITS_PER_THREAD * (THREADS - 1 - threadIdx.x);  // the highest digits come first
    for (int i = 0; i < DIGITS_PER_THREAD; ++i) bins[i] = 0;
    __syncthreads();
    for_each_key(scores, length, [&](u32 key, int) {
      if (key && (key ^ threshold) >> shift < DIGITS) atomicAdd(&counts[(key >> shift) % DIGITS], 1);
    });
    __syncthreads();
    int sum = 0;
    for (int i = 0; i < DIGITS_PER_THREAD; ++i) sum += bins[i];
    int above = cta_scan(sum);
    for (int i = DIGITS_PER_THREAD - 1; i >= 0; above += bins[i--])
      if (above < wanted && above + bins[i] >= wanted) found_digit = bins + i - counts, found_above = above;
    __syncthreads();
    threshold |= u32(found_digit) << shift;
    wanted -= found_above;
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
