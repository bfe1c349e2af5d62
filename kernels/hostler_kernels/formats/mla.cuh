// SPDX-License-Identifier: Apache-2.0
// Dequantizes the MLA entries of mla.py into a line of panels: eight for a latent of 512, and one or none for a RoPE part.
// Four lanes, 8 apart, share an entry. Needs the constants SCALES_OFFSET, ROPE_OFFSET and ROPE_PANELS.
#pragma once
#include <formats/decode.cuh>
#include <runtime/cuda/pipeline.cuh>

// A lane's quarter of one entry, or zeros if that does not exist.
// `address` takes a panel, and a vector's index from there on.
template <class Format> struct EntryQuarter;

template <> struct EntryQuarter<Plain> {
  const Vec* entry;
  bool exists;

  INLINE void read(const Vec* start, bool is_valid, int quarter) { entry = start, exists = is_valid; }

  template <class Address> INLINE void write(int quarter, Address address) const {
#pragma unroll
    for (int i = 0; i < 16 + 2 * ROPE_PANELS; ++i)
      cp_async_or_zero(address(i / 2, i % 2 * 4 + quarter), entry + 4 * i + quarter, exists);
  }
};

template <> struct EntryQuarter<Fp8> {
  Vec codes[8], scales, rope[2];

  INLINE void read(const Vec* entry, bool exists, int quarter) {
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = exists ? entry[4 * i + quarter] : Vec{};
    scales = exists ? entry[SCALES_OFFSET / 16] : Vec{};
#pragma unroll
    for (int i = 0; i < 2 * ROPE_PANELS; ++i) rope[i] = exists ? entry[ROPE_OFFSET / 16 + 2 * quarter + i] : Vec{};
  }

  template <class Address> INLINE void write(int quarter, Address address) const {
#pragma unroll
    for (int i = 0; i < 2 * ROPE_PANELS; ++i) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = to_float(BFloat{u16(rope[i].words[j / 2] >> j % 2 * 16)});
      *address(8, 2 * quarter + i) = rounded(values);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      *address(i / 2, 2 * quarter + i % 2) = from_e4m3(codes[i / 2].words + i % 2 * 2,
                                                       __uint_as_float(scales.words[i / 4]));
  }
};

template <> struct EntryQuarter<NvFp4> {
  Vec codes[4], rope;
  u32 groups[4];
  float rope_scale, scale;

  INLINE void read(const Vec* entry, bool exists, int quarter) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = exists ? entry[4 * i + quarter] : Vec{};
      groups[i] = exists ? reinterpret_cast<const u16*>(entry + 16)[4 * i + quarter] : 0;
    }
    const float* scales = reinterpret_cast<const float*>(entry) + SCALES_OFFSET / 4;
    rope_scale = exists ? scales[0] : 0;
    scale = exists ? scales[1] : 0;
    if constexpr (ROPE_PANELS) rope = exists ? entry[ROPE_OFFSET / 16 + quarter] : Vec{};
  }

  template <class Address> INLINE void write(int quarter, Address address) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = to_float(Half{u16(e4m3x2_to_half2(groups[i / 4]) >> i % 4 / 2 * 16)}) * scale;
      *address(i / 4 * 2, 4 * quarter + i % 4) = from_e2m1(codes[i / 4].words[i % 4], factor);
    }
#pragma unroll
    for (int i = 0; i < 2 * ROPE_PANELS; ++i) *address(8, 2 * quarter + i) = from_e4m3(rope.words + 2 * i, rope_scale);
  }
};
