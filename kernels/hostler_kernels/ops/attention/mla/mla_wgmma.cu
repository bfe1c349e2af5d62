// SPDX-License-Identifier: Apache-2.0
// Sparse MLA. A thread block takes ROWS heads of a token over one split of its entries.
// The splits divide its real slots, of which a DCP rank has only a part.
//   queries [tokens, HEADS, 576 or 512], or BY_HEAD [HEADS, tokens, 576 or 512]    slots [tokens, TOP_K]
//   out [tokens, HEADS, splits, 512]    lse [tokens, HEADS, splits]
#include <ops/attention/mla/mla_wgmma.cuh>

struct ChosenTile {
  const int* slots;

  INLINE i64 first_row() const { return i64(blockIdx.x) * HEADS + ROWS * blockIdx.y; }
  INLINE bool has_row(int) const { return true; }
  INLINE i64 first_query() const { return BY_HEAD ? i64(ROWS * blockIdx.y) * gridDim.x + blockIdx.x : first_row(); }
  static INLINE int query_vecs() { return BY_HEAD ? gridDim.x * LINE_VECS : LINE_VECS; }
  INLINE u32 slot(int key) const { return slots[key]; }
  template <class Softmax> INLINE void mask(Softmax& softmax, int left) const {
    if (left < KEYS) softmax.mask_after(left, left);
  }
};

BOUNDED_KERNEL(THREADS) mla_wgmma(const Vec* queries, const Vec* cache, const int* slots, Output* out, float* lse,
                                  int page_vecs) {
  __shared__ Pipeline pipeline;
  slots += i64(blockIdx.x) * TOP_K;
  prepare(pipeline);
  pdl_wait();
  // The real slots come first.
  const int whole = KEYS * warp_count(TOP_K / KEYS, [=](int part) { return slots[KEYS * part + KEYS - 1] >= 0; });
  const int real = whole + warp_count(min(KEYS, TOP_K - whole), [=](int key) { return slots[whole + key] >= 0; });
  const int split_keys = (real + KEYS * gridDim.z - 1) / (KEYS * gridDim.z) * KEYS;
  const int count = max(0, min(split_keys, real - split_keys * int(blockIdx.z)));
  const ChosenTile tile{slots + split_keys * blockIdx.z};
  if (produces()) {
    keep_registers<88>();
    produce(pipeline, queries + tile.first_query() * LINE_VECS, cache, tile, page_vecs, count);
  } else {
    keep_registers<208>();
    consume(pipeline, queries + tile.first_query() * LINE_VECS, out, lse, tile, count);
  }
}
