// SPDX-License-Identifier: Apache-2.0
// Decodes EXL3 tiles; exl3.py has the format. HALF_BITS is twice the bits for a weight.
#pragma once

// Under two of the codebooks, a state's value is the sum of two float16 terms.
template <class Codebook> constexpr bool has_terms = !is_same<Codebook, Mul1>;

template <class Codebook> INLINE u32 code_terms(u32 state) {
  constexpr u32 FACTOR = is_same<Codebook, Mcg> ? 0xCBAC1FEDu : 89226354u;
  constexpr u32 OFFSET = is_same<Codebook, Mcg> ? 0 : 64248484u;
  return mask_and_flip(state * FACTOR + OFFSET, 0x8FFF8FFF, 0x3B603B60);
}

// The values of two states, as a pair of float16.
template <class Codebook> INLINE u32 code_values(u32 first, u32 second) {
  if constexpr (is_same<Codebook, Mul1>) {
    // The float16 with the bits 0x6400 + n is 1024 + n.
    const u32 low = __dp4a(first * 0x83DCD12Du, 0x01010101u, 0x6400u);
    const u32 high = __dp4a(second * 0x83DCD12Du, 0x01010101u, 0x6400u);
    return fma_halves(__byte_perm(low, high, 0x5410), 0x1EEE1EEE, 0xC931C931);
  } else {
    const u32 a = code_terms<Codebook>(first);
    const u32 b = code_terms<Codebook>(second);
    return add_halves(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
  }
}

// Lane l decodes positions 8l to 8l + 7 of a tile, whose states lie in one window of the ring.
template <class Codebook, int HALF_BITS> struct TileReader {
  static constexpr int TILE_WORDS = 4 * HALF_BITS;
  static constexpr int LANE_BITS = 4 * HALF_BITS;
  static constexpr int WINDOW_BITS = 16 + LANE_BITS - HALF_BITS / 2;
  static constexpr int WIDEST_SHIFT = LANE_BITS % 32 ? 32 - (LANE_BITS & -LANE_BITS) : 0;
  static constexpr int WORDS = (WINDOW_BITS + WIDEST_SHIFT + 31) / 32;
  int word_ids[WORDS], shift;

  INLINE explicit TileReader(int lane) {
    const int end = LANE_BITS * (lane + 1);
    shift = WIDEST_SHIFT ? -end & 31 : 0;
#pragma unroll
    for (int back = 0; back < WORDS; ++back) word_ids[back] = ((end - 1) / 32 - back + TILE_WORDS) % TILE_WORDS;
  }

  struct Window { u32 words[WORDS + 1]; };

  INLINE Window read(const u32* tile) const {
    Window window = {};
#pragma unroll
    for (int back = 0; back < WORDS; ++back) window.words[back] = tile[word_ids[back]];
    return window;
  }

  INLINE void decode(const u32* tile, u32 (&fragment)[4]) const { decode(read(tile), fragment); }

  // Shifts and masks share one pipe of half the SM's rate, which would bound the decoder. A dot product with 1 and 0 also
  // picks half of a word, and runs in the multiplier's pipe. Mul1 already keeps that one as busy.
  INLINE void unpack(const Window& window, u32 (&states)[8]) const {
    const auto aligned = [&](int word, int extra) {
      return word < WORDS ? __funnelshift_r(window.words[word], window.words[word + 1], shift + extra) : 0;
    };
#pragma unroll
    for (int position = 0; position < 8; ++position) {
      const int later = LANE_BITS - (position + 1) * HALF_BITS / 2;
      const int word = later / 32;
      const int bit = later % 16;
      const bool is_high = later % 32 >= 16;
      u32 pair;  // of which the state is a half
      if (!WIDEST_SHIFT || (is_high && WIDEST_SHIFT + bit < 32)) pair = aligned(word, bit);
      else if (is_high) pair = __funnelshift_r(aligned(word, 0), aligned(word + 1, 0), bit);
      else pair = aligned(word, 0) >> bit;
      if constexpr (is_same<Codebook, Mul1>) states[position] = is_high ? pair >> 16 : pair & 0xFFFF;
      else states[position] = __dp2a_lo(pair, is_high ? 0x100u : 1u, 0u);
    }
  }

  // Gives the A fragment of mma.m16n8k16, with the tile's outputs as its rows.
  INLINE void decode(const Window& window, u32 (&fragment)[4]) const {
    u32 states[8];
    unpack(window, states);
    fragment[0] = code_values<Codebook>(states[0], states[1]);
    fragment[2] = code_values<Codebook>(states[2], states[3]);
    fragment[1] = code_values<Codebook>(states[4], states[5]);
    fragment[3] = code_values<Codebook>(states[6], states[7]);
  }

  // Gives a fragment for the even inputs and one for the odd, with each weight's two terms side by side. If each input
  // stands twice, the tensor cores add the terms. That saves a quarter of the instructions, and the sum's rounding.
  INLINE void decode_terms(const u32* tile, u32 (&fragments)[2][4]) const {
    u32 states[8];
    unpack(read(tile), states);
#pragma unroll
    for (int i = 0; i < 8; ++i) fragments[i % 2][i / 4 + (i & 2)] = code_terms<Codebook>(states[i]);
  }
};
