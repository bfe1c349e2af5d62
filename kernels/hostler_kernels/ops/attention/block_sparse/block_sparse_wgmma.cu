// SPDX-License-Identifier: Apache-2.0
// Pipelined block-sparse prefill. A tile of tokens reads the union of their groups once, which unite_groups.cu has
// listed, and each token masks what it did not choose. The skeleton is gqa_wgmma.cuh.
#include <ops/attention/gqa/gqa_wgmma.cuh>

struct ChosenKeys {
  static constexpr int RUN = RATIO;
  static constexpr bool MASKS_START = false;
  struct alignas(KEYS / 8) Bits { u32 words[KEYS / 32]; };
  QueryTile tile;
  int count;
  const int* last_slots;
  const Bits* visible;

  INLINE Run run(int key) const {
    const u32 last = last_slots[u32(key) / RATIO];
    return {last / PAGE_SIZE, last % PAGE_SIZE / RATIO * RATIO, int(last % RATIO + 1)};
  }

  INLINE u32 slot(int key) const {
    const int last = last_slots[u32(min(key, count - 1)) / RATIO];
    return min(last / RATIO * RATIO + key % RATIO, last);
  }

  INLINE int clear_from() const { return 0; }
  INLINE int clear_to() const { return 0; }

  struct Mask {
    Bits first, second;

    template <class Softmax> INLINE void apply(Softmax& softmax) const { softmax.keep_bits(first.words, second.words); }
  };

  // The bits load while the keys are multiplied. Spare rows take the last token's.
  INLINE Mask mask(int pass, u32 row) const {
    const Bits* bits = visible + pass * TOKENS;
    return {bits[min(int(row / GROUP), TOKENS - 1)], bits[min(int((row + 8) / GROUP), TOKENS - 1)]};
  }
};

BOUNDED_KERNEL(THREADS) block_sparse_wgmma(const Vec* queries, u32* out, const Vec* cache, const int* prompts,
                                           const int* counts, const int* last_slots, const ChosenKeys::Bits* visible,
                                           int page_vecs, int num_prompts, int num_tiles) {
  attend_tiles<ChosenKeys>(queries, out, cache, nullptr, page_vecs, num_tiles, [=](int index) {
    return ChosenKeys{QueryTile::find(prompts, num_prompts, index), counts[index],
                      last_slots + i64(index) * (MAX_PASSES * KEYS / RATIO),
                      visible + i64(index) * MAX_PASSES * TOKENS};
  });
}
