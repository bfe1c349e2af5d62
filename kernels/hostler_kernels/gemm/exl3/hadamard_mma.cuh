// SPDX-License-Identifier: Apache-2.0
// The Hadamard transform of eight segments of float16 at once, with no shuffle. A product with a matrix of signs transforms
// along four of the seven bits of a value's column, and each lane then holds all that differ in the other three.
//
// Lanes 4 s to 4 s + 3 give segment s. Lane l gets, of segments 2 (l % 4) and the next, the eight values from column
// 8 (l / 4) on, and the eight that lie 64 further.
#pragma once
#include <runtime/cuda/hopper.cuh>

using Eights = float[2][2][8];  // by segment, by half of it, and by column

// Packed sums are float16. Each 32 lie in the order that puts the four which a GEMM's lane has side by side.
INLINE int packed_place(int column) { return column / 32 * 32 + column % 8 * 4 + column % 32 / 8; }

// They are divided by the root of their length or more, which gives them the range of the GEMM's float16 inputs.
constexpr __device__ int packed_divisor(int length) { return length > 1 ? 2 * packed_divisor((length + 3) / 4) : 1; }

struct Rotation {
  // Float16 cannot hold the root of 1 / 128, so the results are divided by 16 and lack this factor.
  static constexpr float REMAINING_FACTOR = 1.4142135623730951f;
  u32 signs[4];

  // For segments in their own order, of which a lane has the eight values from 32 i + 8 (l % 4) on as its vector i.
  static INLINE Rotation of_plain() { return Rotation(threadIdx.x % 4 * 8, 1, 32, 1); }

  INLINE void plain(const Vec (&vecs)[4], Eights& out) const {
    float sums[8][4];
    transform(sums, [&](int j, int word) { return vecs[j / 4 * 2 + word].words[j % 4]; });
#pragma unroll
    for (int i = 0; i < 32; ++i) out[i % 2][i / 16][i / 4 % 4 * 2 + i / 2 % 2] = sums[i / 4][i % 4];
  }

  // For packed sums, of which a lane has the eight from `packed_start(i)` on as its vector i.
  static INLINE Rotation of_packed() { return Rotation((threadIdx.x & 1) * 4 + (threadIdx.x & 2) * 16, 8, 16, 4); }

  static INLINE int packed_start(int i) { return i / 2 * 64 + threadIdx.x % 4 * 16 + i % 2 * 8; }

  INLINE void packed(const Vec (&vecs)[4], Eights& out) const {
    float sums[8][4];
    transform(sums, [&](int j, int word) { return vecs[j / 2].words[j % 2 * 2 + word]; });
#pragma unroll
    for (int i = 0; i < 32; ++i) out[i % 2][i / 16][i / 4 % 4 + i / 2 % 2 * 4] = sums[i / 4][i % 4];
  }

 private:
  // The first three give the columns of a lane's part of B: its first value's, and how far on the other half of a word and
  // the other word lie. The last is how far on the column of the product's row 8 lies from that of row 0.
  INLINE Rotation(int first, int half_step, int word_step, int row_step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int from = first + i / 2 * word_step;
      const int to = threadIdx.x % 32 / 4 * 8 + i % 2 * row_step;
      signs[i] = 0x2C002C00u | __popc(from & to) % 2 << 15 | u32(__popc((from + half_step) & to) % 2) << 31;
    }
  }

  // `word_of` gives the two words of B for each value of the three other bits. The products' sums take the highest of
  // those too, since they need fewer instructions for it than additions would.
  template <class Words> INLINE void transform(float (&sums)[8][4], Words word_of) const {
    const u32 negated[] = {signs[0] ^ 0x80008000, signs[1] ^ 0x80008000, signs[2] ^ 0x80008000, signs[3] ^ 0x80008000};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] = j < 4 ? 0 : sums[j - 4][i];
      mma_m16n8k16(sums[j % 4], signs, word_of(j, 0), word_of(j, 1));
      if (j >= 4) mma_m16n8k16(sums[j], negated, word_of(j, 0), word_of(j, 1));
    }
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (i / 4 & bit) continue;
        float &low = sums[i / 4][i % 4], &high = sums[i / 4 + bit][i % 4];
        const float difference = low - high;
        low += high;
        high = difference;
      }
  }
};

// Eight 16-bit values, the first of which has that column in a row of SIZE. Past the row's end they are zeros.
template <int SIZE, class T> INLINE Vec load_eight(const T* from, int column) {
  Vec vec = {};
  if constexpr (SIZE % 8 == 0) {
    if (SIZE % 128 == 0 || column < SIZE) vec = *reinterpret_cast<const Vec*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (column + i < SIZE) vec.words[i / 2] |= u32(from[i].bits) << i % 2 * 16;
  }
  return vec;
}

template <class T> INLINE float value_at(const Vec& vec, int i) { return to_float(T{u16(vec.words[i / 2] >> i % 2 * 16)}); }

template <class T> INLINE Vec round_eight(const float (&values)[8]) {
  return {{round_pair<T>(values[0], values[1]), round_pair<T>(values[2], values[3]), round_pair<T>(values[4], values[5]),
           round_pair<T>(values[6], values[7])}};
}

template <class T> INLINE u32 as_halves(u32 pair) {
  return is_same<T, Half> ? pair : round_pair<Half>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
}
