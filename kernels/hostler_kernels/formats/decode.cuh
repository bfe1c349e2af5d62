// SPDX-License-Identifier: Apache-2.0
// Dequantizes eight codes of a cache entry to Value, with one rounding. Needs sm_80.
#pragma once
#include <runtime/cuda/hopper.cuh>

INLINE void decode_word(u32 codes, float factor, float* values, int stride) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    values[i * stride] = to_float(Half{u16(e4m3x2_to_half2(codes >> i / 2 * 16) >> i % 2 * 16)}) * factor;
}

INLINE Vec rounded(const float (&values)[8]) {
  Vec vec;
#pragma unroll
  for (int word = 0; word < 4; ++word) vec.words[word] = round_pair<Value>(values[2 * word], values[2 * word + 1]);
  return vec;
}

INLINE Vec from_e4m3(const u32* words, float factor) {
  float values[8];
  decode_word(words[0], factor, values, 1);
  decode_word(words[1], factor, values + 4, 1);
  return rounded(values);
}

// With its bits spread over a byte, an E2M1 code is the E4M3 code of a 64th of its value.
// This gives the even codes of a word, or the odd ones.
INLINE u32 e2m1_as_e4m3(u32 word, bool odd) {
  return odd ? (word >> 2 & 0x1C1C1C1C) | (word & 0x80808080) : (word << 2 & 0x1C1C1C1C) | (word << 4 & 0x80808080);
}

INLINE Vec from_e2m1(u32 word, float factor) {
  float values[8];
  decode_word(e2m1_as_e4m3(word, false), 64 * factor, values, 2);
  decode_word(e2m1_as_e4m3(word, true), 64 * factor, values + 1, 2);
  return rounded(values);
}
