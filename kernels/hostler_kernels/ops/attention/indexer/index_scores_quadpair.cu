// SPDX-License-Identifier: Apache-2.0
// The indexer's scores on Volta, on a grid of [tiles of TOKENS tokens, splits]. One token is bound by reading its keys,
// and neighbours in a prompt, which share their keys, by reading their queries from shared memory.
//
// A lane holds one key in registers, and the tile's heads go by in eights. The warps of all splits take the keys by
// turns, 32 at a time.
//   queries [num_tokens, HEADS, DIM]    weights [num_tokens, weight_stride]    requests, visible [num_tokens]
//   cache [blocks, PAGE_SIZE, entry], with `block_bytes` between blocks    out [num_tokens, out_stride]
#include <formats/entries.cuh>
#include <gemm/volta/quadpair.cuh>

constexpr int VECS = DIM / 8;
constexpr int PADDED_HEADS = (HEADS + 7) / 8 * 8;
constexpr int ROWS = TOKENS * PADDED_HEADS;

// An odd number of vectors in each row spreads neighbouring rows over the banks.
struct Shared {
  Vec queries[ROWS][VECS | 1];
  float weights[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The score of the lane's key for the token whose heads start at that row.
INLINE float score(const Shared& shared, const Vec (&key)[VECS], int first_row) {
  float totals[2] = {};  // for the two keys that the lane has sums of
#pragma unroll 1
  for (int row = first_row; row < first_row + PADDED_HEADS; row += 8) {
    float chains[2][8] = {};
#pragma unroll
    for (int vec = 0; vec < VECS; ++vec) mma_vecs(chains[vec % 2], key[vec], Vec(shared.queries[row + lane_line()][vec]));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      totals[i / 2 % 2] += fmaxf(chains[0][i] + chains[1][i], 0) * shared.weights[row + column_of_sum(i)];
  }
  return split_sum(totals[0], totals[1], 2);
}

KERNEL index_scores_quadpair(const Vec* queries, const Half* weights, float* out, const u8* cache,
                             const int* block_table, const int* requests, const int* visible, int block_bytes,
                             int out_stride, int table_stride, int weight_stride, int num_tokens) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int first_token = blockIdx.x * TOKENS;
  const int count = min(TOKENS, num_tokens - first_token);
  pdl_wait();
  int longest = 0;
  for (int token = first_token; token < first_token + count; ++token) longest = max(longest, visible[token]);
  if (blockIdx.y * THREADS >= longest) return;

#pragma unroll 4
  for (int i = threadIdx.x; i < count * PADDED_HEADS * VECS; i += THREADS) {
    const int row = i / VECS;
    const bool is_head = row % PADDED_HEADS < HEADS;
    const i64 head = i64(first_token + row / PADDED_HEADS) * HEADS + row % PADDED_HEADS;
    shared.queries[row][i % VECS] = is_head ? queries[head * VECS + i % VECS] : Vec{};
    const Half* weight = weights + head / HEADS * weight_stride + head % HEADS;
    if (i % VECS == 0) shared.weights[row] = is_head ? to_float(*weight) : 0;
  }
  __syncthreads();

#pragma unroll 1
  for (int first = blockIdx.y * THREADS + threadIdx.x / 32 * 32; first < longest; first += gridDim.y * THREADS) {
    const int own = first + threadIdx.x % 32;
    Vec key[VECS];
    int held_request = -1;
    int held_end = 0;  // the lanes from here on hold the last key again
#pragma unroll 1
    for (int token = first_token; token < first_token + count; ++token) {
      const int request = requests[token];
      const int end = min(visible[token], first + 32);
      if (end <= first) continue;
      if (request != held_request || end > held_end) {
        const u32 place = min(own, end - 1);
        const i64 block = block_table[i64(request) * table_stride + place / PAGE_SIZE];
        const PageEntry<Format, DIM, PAGE_SIZE> entry{cache + block * block_bytes, int(place % PAGE_SIZE)};
#pragma unroll
        for (int vec = 0; vec < VECS; ++vec) key[vec] = entry.read(vec);
        held_request = request;
        held_end = end;
      }
      const float total = score(shared, key, (token - first_token) * PADDED_HEADS);
      if (own < end) out[i64(token) * out_stride + own] = total;
    }
  }
}
