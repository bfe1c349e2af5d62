// SPDX-License-Identifier: Apache-2.0
// Sparse MLA. A thread block takes ROWS heads of a token over one split of its entries.
// The splits take its tiles of KEYS entries in turn, so they are even however many of its slots are real.
//   queries [tokens, HEADS, 576 or 512], or BY_HEAD [HEADS, tokens, 576 or 512]    slots [tokens, TOP_K]
//   out [tokens, HEADS, splits, 512]    lse [tokens, HEADS, splits]
#include <ops/attention/mla/mla_wgmma.cuh>

struct ChosenTile {
  const int* slots;

  INLINE i64 first_row() const { return i64(blockIdx.x) * HEADS + ROWS * blockIdx.y; }
  INLINE bool has_row(int) const { return true; }
  INLINE i64 query_row(int row) const {
    return BY_HEAD ? i64(ROWS * blockIdx.y + row) * gridDim.x + blockIdx.x : first_row() + row;
  }
  static INLINE int place(u32 key) { return (key / KEYS * gridDim.z + blockIdx.z) * KEYS + key % KEYS; }
  INLINE u32 slot(int key) const { return slots[place(key)]; }
  INLINE bool is_real(int key) const { return place(key) < TOP_K && slots[place(key)] >= 0; }
  template <class Softmax> INLINE void mask(Softmax& softmax, int left) const {
    if (left < KEYS) softmax.mask_after(left, left);
  }
};

BOUNDED_KERNEL(THREADS) mla_wgmma(const Vec* queries, const Vec* cache, const int* slots, Output* out, float* lse,
                                  int page_vecs) {
  __shared__ Pipeline pipeline;
  const ChosenTile tile{slots + i64(blockIdx.x) * TOP_K};
  prepare(pipeline);
  pdl_wait();
  // The real slots come first.
  const int tiles = (TOP_K / KEYS + gridDim.z - 1) / gridDim.z;
  const int whole = KEYS * warp_count(tiles, [=](int part) { return tile.is_real(KEYS * part + KEYS - 1); });
  const int count = whole + warp_count(KEYS, [=](int key) { return tile.is_real(whole + key); });
  if (produces()) {
    keep_registers<120>();
    produce(pipeline, queries, cache, tile, page_vecs, count);
  } else {
    keep_registers<192>();
    consume(pipeline, queries, out, lse, tile, count);
  }
}
