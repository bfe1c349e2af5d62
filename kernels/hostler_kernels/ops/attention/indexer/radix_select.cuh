// SPDX-License-Identifier: Apache-2.0
// One pass of a thread block's radix select, which finds the least key of a top-k, 11 bits at a time.
#pragma once

constexpr int WARPS = THREADS / 32;
constexpr int DIGITS = 2048;
constexpr int DIGITS_PER_THREAD = DIGITS / THREADS;
constexpr u32 ALL = 0xFFFFFFFF;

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

// The digit of the key that is number `wanted` from the top. With fewer keys than that, all three are 0.
struct Digit {
  int value;
  int above, equal;  // the keys with a higher digit, and with this one
};

// `count_digits` adds the digit of each of the thread's keys to the histogram that it gets.
template <class CountDigits> INLINE Digit find_digit(int wanted, CountDigits count_digits) {
  __shared__ int counts[DIGITS];
  __shared__ Digit found;
  int* bins = counts + DIGITS_PER_THREAD * (THREADS - 1 - threadIdx.x);  // the highest digits come first
  for (int i = 0; i < DIGITS_PER_THREAD; ++i) bins[i] = 0;
  __syncthreads();
  count_digits(counts);
  __syncthreads();
  int sum = 0;
  for (int i = 0; i < DIGITS_PER_THREAD; ++i) sum += bins[i];
  int above = cta_scan(sum);
  for (int i = DIGITS_PER_THREAD - 1; i >= 0; above += bins[i--])
    if (above < wanted && above + bins[i] >= wanted) found = {int(bins + i - counts), above, bins[i]};
  if (threadIdx.x == THREADS - 1 && above < wanted) found = {};
  __syncthreads();
  return found;
}
