// SPDX-License-Identifier: Apache-2.0
// Reads and writes the quantized pages of kv.py, from sm_80 on. Needs the constants DIM and PAGE_SIZE.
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
    if constexpr (FOUR_BITS)
      return from_e2m1(*words(run), to_float(Half{u16(e4m3x2_to_half2(scale_codes(run, *this)))}) * scale);
    else
      return from_e4m3(words(run), scale);
  }
};

// Rounds to the nearest E4M3 or E2M1 code of value / scale, as `encode_small_floats` of kv_triton.py does.
template <int BITS> INLINE u32 encode(float value, float scale) {
  constexpr int DROPPED = BITS == 8 ? 20 : 22;
  const float ratio = scale > 0 ? value / scale : 0;
  const float size = fminf(fabsf(ratio), BITS == 8 ? 448 : 6);
  const u32 bits = __float_as_uint(size);
  const u32 nearest = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const u32 normal = nearest - (BITS == 8 ? 120 << 3 : 126 << 1);
  // In this sum, one step of the subnormal codes is the last bit.
  const u32 small = __float_as_uint(size + (BITS == 8 ? 0x1p14f : 0x1p22f)) & 15;
  return (size < (BITS == 8 ? 0x1p-6f : 1) ? small : normal) | __float_as_uint(ratio) >> 31 << (BITS - 1);
}

// One lane's part of a key or value that a warp quantizes.
struct alignas(DIM / 16) NewEntry {
  static constexpr int COUNT = DIM / 32;
  Value values[COUNT];

  INLINE void write(u8* page, i64 offset) const {
    const int lane = threadIdx.x % 32;
    const auto place = [](const u8* part) { return const_cast<u8*>(part); };
    float largest = 0, in_group = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) largest = fmaxf(largest, fabsf(to_float(values[i])));
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit * COUNT == 16) in_group = largest;
      largest = fmaxf(largest, __shfl_xor_sync(0xFFFFFFFF, largest, bit));
    }
    const float scale = FOUR_BITS ? largest * float(1.0 / 2688) : largest / 448;
    struct alignas(Layout::CODE_BYTES / 32) Codes { u8 bytes[Layout::CODE_BYTES / 32]; } codes;
    if constexpr (FOUR_BITS) {
      const u32 group_scale = encode<8>(in_group, 6 * scale);
      const float step = e4m3_to_float(group_scale) * scale;
#pragma unroll
      for (int i = 0; i < COUNT; i += 2)
        codes.bytes[i / 2] = encode<4>(to_float(values[i]), step) | encode<4>(to_float(values[i + 1]), step) << 4;
      if (lane * COUNT % 16 == 0) place(group_scales_of(page, offset))[lane * COUNT / 16] = group_scale;
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) codes.bytes[i] = encode<8>(to_float(values[i]), scale);
    }
    reinterpret_cast<Codes*>(place(codes_of(page, offset)))[lane] = codes;
    if (!lane) *reinterpret_cast<float*>(place(scale_of(page, offset))) = scale;
  }
};
