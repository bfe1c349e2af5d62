// SPDX-License-Identifier: Apache-2.0
// Lists the slots of this rank's candidates that are among the TOP_K of all ranks', by radix select. A thread block
// takes one token. No two candidates are equal, so a few histograms mostly settle it. Bound by their latency.
//   candidates [WORLD_SIZE, tokens, TOP_K], with `rank_stride` between ranks    requests [tokens]    slots [tokens, TOP_K]
#include <ops/attention/indexer/radix_select.cuh>

constexpr int OWN = (TOP_K + THREADS - 1) / THREADS;  // of a rank's candidates, for each thread
constexpr int BATCH = 8;

KERNEL global_topk(const int* requests, const i64* candidates, const int* block_table, int* slots, int rank_stride,
                   int table_stride) {
  const auto candidate = [=](int rank, int i) {
    const int index = OWN * threadIdx.x + i;
    const i64* of_rank = candidates + i64(rank) * rank_stride + i64(blockIdx.x) * TOP_K;
    return rank < WORLD_SIZE && index < TOP_K ? of_rank[index] : 0;
  };
  pdl_wait();
  const int* blocks = block_table + i64(requests[blockIdx.x]) * table_stride;
  i64 own[OWN];
  int own_slots[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    own[i] = candidate(RANK, i);
    const u32 entry = u32(~own[i] & ((1 << POSITION_BITS) - 1)) / WORLD_SIZE;
    own_slots[i] = own[i] ? blocks[entry / PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE : -1;
  }

  i64 threshold = 0;   // the least candidate that is kept, but for its last `unknown` bits
  int wanted = TOP_K;  // of the candidates that agree with it
#pragma unroll 1
  for (int unknown = 32 + POSITION_BITS; unknown && wanted;) {
    const int shift = max(unknown - 11, 0);
    const Digit digit = find_digit(wanted, [&](int* counts) {
#pragma unroll 1
      for (int first = 0; first < WORLD_SIZE * OWN; first += BATCH) {
        i64 keys[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) keys[i] = candidate((first + i) / OWN, (first + i) % OWN);
#pragma unroll
        for (const i64 key : keys)
          if (key && !((key ^ threshold) >> unknown)) atomicAdd(&counts[u32(key >> shift) % DIGITS], 1);
      }
    });
    threshold |= i64(digit.value) << shift;
    wanted = digit.above + digit.equal > wanted ? wanted - digit.above : 0;
    unknown = shift;
  }

  const auto is_kept = [&](int i) { return own[i] && own[i] >= threshold; };
  int kept = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) kept += is_kept(i);
  kept = cta_scan(kept);
  // The others fill the list from its end.
  int* out = slots + i64(blockIdx.x) * TOP_K;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int index = OWN * threadIdx.x + i;
    if (is_kept(i)) out[kept++] = own_slots[i];
    else if (index < TOP_K) out[TOP_K - 1 - (index - kept)] = -1;
  }
}
