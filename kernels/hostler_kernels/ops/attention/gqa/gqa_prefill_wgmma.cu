// SPDX-License-Identifier: Apache-2.0
// Pipelined causal GQA prefill, over the whole sequence or the last WINDOW tokens. The skeleton is gqa_wgmma.cuh.
#include <ops/attention/gqa/gqa_wgmma.cuh>

// Keys are counted from `begin`, the start of the run in which the first token's window opens.
struct CausalKeys {
  static constexpr int RUN = PAGE_SIZE < WARP_KEYS ? PAGE_SIZE : WARP_KEYS;
  static constexpr bool MASKS_START = WINDOW > 0;
  QueryTile tile;
  int count;
  const int* blocks;
  u32 begin;
  int first_end;  // of the keys that the first token sees

  // Past the end, the last page stands in.
  INLINE Run run(int key) const {
    return {u32(blocks[(begin + min(key, count - 1)) / PAGE_SIZE]), (begin + key) % PAGE_SIZE, count - key};
  }

  INLINE u32 slot(int key) const {
    const u32 position = begin + min(key, count - 1);
    return blocks[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
  }

  INLINE int clear_from() const { return WINDOW ? (count - WINDOW + KEYS - 1) / KEYS : 0; }
  INLINE int clear_to() const { return first_end / KEYS; }

  struct Mask {
    int ends[2];

    template <class Softmax> INLINE void apply(Softmax& softmax) const {
      if constexpr (WINDOW > 0) softmax.keep_last(WINDOW, ends[0], ends[1]);
      else softmax.mask_after(ends[0], ends[1]);
    }
  };

  INLINE Mask mask(int pass, u32 row) const {
    const int end = first_end - pass * KEYS;
    return {{end + int(row / GROUP), end + int((row + 8) / GROUP)}};
  }
};

BOUNDED_KERNEL(THREADS) gqa_prefill_wgmma(const Vec* queries, u32* out, const Vec* cache, const int* prompts,
                                          const int* lengths, const int* block_table, const float* sinks,
                                          int page_vecs, int table_stride, int num_prompts, int num_tiles) {
  attend_tiles<CausalKeys>(queries, out, cache, sinks, page_vecs, num_tiles, [=](int index) {
    const QueryTile tile = QueryTile::find(prompts, num_prompts, index);
    const int length = lengths[tile.prompt];  // Padding has none.
    const int first_length = length - tile.left + 1;
    const int begin = WINDOW ? max(first_length - WINDOW, 0) / CausalKeys::RUN * CausalKeys::RUN : 0;
    const int count = tile.left > 0 && length ? first_length + tile.tokens() - 1 - begin : 0;
    const int* blocks = block_table + i64(prompts[tile.prompt * PLAN_WIDTH + REQUEST]) * table_stride;
    return CausalKeys{tile, count, blocks, u32(begin), first_length - begin};
  });
}
