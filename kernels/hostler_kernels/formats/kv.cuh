// SPDX-License-Identifier: Apache-2.0
// Reads the quantized pages of kv.py for the tensor cores of sm_80 and later. Needs the constants DIM and PAGE_SIZE.
#pragma once
#include <formats/decode.cuh>
#include <formats/entries.cuh>

using Layout = PageEntry<Format, DIM, PAGE_SIZE>;
constexpr bool FOUR_BITS = is_same<Format, NvFp4>;

INLINE const u8* codes_of(const u8* page, i64 offset) { return page + offset * Layout::CODE_BYTES; }
INLINE const u8* group_scales_of(const u8* page, i64 offset) {
  return codes_of(page, PAGE_SIZE) + offset * Layout::GROUPS;
}
INLINE const u8* scale_of(const u8* page, i64 offset) { return group_scales_of(page, PAGE_SIZE) + 4 * offset; }

// One lane's part of a key or value that LANES lanes share, as runs of eight values.
// The lanes take pieces of up to 16 bytes in turn.
template <int LANES> struct EntryPart {
  static constexpr int RUNS = DIM / 8 / LANES;
  static constexpr int RUN_WORDS = FOUR_BITS ? 1 : 2;
  static constexpr int PIECE_RUNS = RUNS * RUN_WORDS < 4 ? RUNS : 4 / RUN_WORDS;
  struct alignas(4 * PIECE_RUNS * RUN_WORDS) Piece { u32 words[PIECE_RUNS * RUN_WORDS]; };
  Piece pieces[RUNS / PIECE_RUNS];
  u32 group_scales[RUNS / PIECE_RUNS];

  // Which of the entry's runs the lane's is.
  static INLINE u32 place(u32 lane, u32 run) { return (run / PIECE_RUNS * LANES + lane) * PIECE_RUNS + run % PIECE_RUNS; }

  INLINE void read(const u8* page, i64 offset, u32 lane) {
#pragma unroll
    for (int i = 0; i < RUNS / PIECE_RUNS; ++i) {
      pieces[i] = reinterpret_cast<const Piece*>(codes_of(page, offset))[i * LANES + lane];
      const u8* groups = group_scales_of(page, offset) + place(lane, i * PIECE_RUNS) / 2;
      if constexpr (FOUR_BITS) group_scales[i] = PIECE_RUNS == 4 ? load_as<u16>(groups) : *groups;
    }
  }

  INLINE const u32* words(int run) const { return pieces[run / PIECE_RUNS].words + run % PIECE_RUNS * RUN_WORDS; }

  // A run is two quads of E4M3 codes. In NVFP4 they lack the group's scale, and QUAD_FACTOR.
  static constexpr float QUAD_FACTOR = FOUR_BITS ? 64 : 1;
  INLINE u32 quad(int run, int half) const { return FOUR_BITS ? e2m1_as_e4m3(*words(run), half) : words(run)[half]; }
  // Which of the run's values a quad's code is.
  static INLINE int index_in_run(int half, int code) { return FOUR_BITS ? 2 * code + half : 4 * half + code; }

  // Two E4M3 codes: the scale of a run's group, and that of the same run of `other`.
  INLINE u16 scale_codes(int run, const EntryPart& other) const {
    return __byte_perm(group_scales[run / PIECE_RUNS], other.group_scales[run / PIECE_RUNS],
                       run % PIECE_RUNS < 2 ? 0x40 : 0x51);
  }

  INLINE Vec dequantized(int run, float scale) const {
    if constexpr (FOUR_BITS) return from_e2m1(*words(run), to_float(Half{u16(e4m3x2_to_half2(scale_codes(run, *this)))}) * scale);
    else return from_e4m3(words(run), scale);
  }
};
