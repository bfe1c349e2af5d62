// SPDX-License-Identifier: Apache-2.0
// Dense MLA. A thread block takes ROWS rows over one split of their sequence. Those are ROWS heads of a token,
// or all heads of TILE_TOKENS neighbours in a chunk. The first of those does the work, and the others' blocks leave.
//   queries [tokens, HEADS, 576 or 512]    requests, lengths, before, after [tokens]
//   out [tokens, HEADS, splits, 512]    lse [tokens, HEADS, splits]
#include <ops/attention/mla/mla_wgmma.cuh>

constexpr int TILE_TOKENS = HEADS < ROWS ? ROWS / HEADS : 1;

// Late tokens see the most entries, so they start first.
INLINE int first_token() { return gridDim.x - 1 - blockIdx.x; }

struct PagedTile {
  const int* blocks;
  int begin, rows;
  int unseen[2];  // for each of a consumer's rows, the split's last entries that lie after its token

  INLINE i64 first_row() const { return i64(first_token()) * HEADS + ROWS * blockIdx.y; }
  INLINE bool has_row(int row) const { return row < rows; }
  static INLINE int query_vecs() { return LINE_VECS; }
  INLINE u32 slot(int key) const {
    return u32(blocks[u32(begin + key) / PAGE_SIZE]) * PAGE_SIZE + u32(begin + key) % PAGE_SIZE;
  }
  template <class Softmax> INLINE void mask(Softmax& softmax, int left) const {
    if (left - max(unseen[0], unseen[1]) < KEYS) softmax.mask_after(left - unseen[0], left - unseen[1]);
  }
};

BOUNDED_KERNEL(THREADS) dense_mla_wgmma(const Vec* queries, const Vec* cache, const int* block_table,
                                        const int* requests, const int* lengths, const int* before, const int* after,
                                        Output* out, float* lse, int page_vecs, int table_stride) {
  __shared__ Pipeline pipeline;
  const int token = first_token();
  prepare(pipeline);
  pdl_wait();
  if (before[token] % TILE_TOKENS && after[token] >= 0) return;  // a token past its chunk's end is a tile by itself
  const int tokens = max(1, min(TILE_TOKENS, after[token] + 1));
  int longest = 0;
#pragma unroll 1
  for (int i = 0; i < tokens; ++i) longest = max(longest, lengths[token + i]);
  const int split_keys = (longest + KEYS * gridDim.z - 1) / (KEYS * gridDim.z) * KEYS;
  const int begin = split_keys * blockIdx.z;
  const int count = max(0, min(split_keys, longest - begin));
  PagedTile tile{block_table + i64(requests[token]) * table_stride, begin,
                 min(ROWS, tokens * HEADS - ROWS * int(blockIdx.y)), {0, 0}};
  if (produces()) {
    keep_registers<120>();
    produce(pipeline, queries + tile.first_row() * LINE_VECS, cache, tile, page_vecs, count);
  } else {
    keep_registers<192>();
    if (TILE_TOKENS > 1) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        tile.unseen[row] = max(0, begin + count - lengths[token + min(lane_row(row) / HEADS, tokens - 1)]);
    }
    consume(pipeline, queries + tile.first_row() * LINE_VECS, out, lse, tile, count);
  }
}
