// SPDX-License-Identifier: Apache-2.0
// The kernels' instructions on a CPU, as the PTX manual defines them.
#pragma once
#include <fibers.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf std::exp
#define rsqrtf(value) (1 / std::sqrt(value))
#define __fdividef(a, b) ((a) / (b))
#define __fadd_rn(a, b) ((a) + (b))
#include <runtime/cuda/types.cuh>

using std::max;
using std::min;

inline void pdl_wait() {}
inline void __syncthreads() { emulator::wait_at_barrier(); }
template <class T> T atomicAdd(T* place, T value) { return std::exchange(*place, *place + value); }
template <class T> T atomicOr(T* place, T value) { return std::exchange(*place, *place | value); }
template <class T> T atomicCAS(T* place, T old, T next) { return std::exchange(*place, *place == old ? next : *place); }
template <class T> T atomicMin(T* place, T value) { return std::exchange(*place, min(*place, value)); }

inline Vec* dynamic_shared() {
  static Vec vecs[227 * 1024 / 16];
  return vecs;
}

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u32 mask_and_flip(u32 value, u32 mask, u32 flip) { return (value & mask) ^ flip; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (i64(high) << 32 | low) >> shift % 32; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 out = 0;
  for (int byte = 0; byte < 4; ++byte)
    out |= u32((i64(high) << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
  return out;
}

inline u32 __dp4a(u32 a, u32 b, u32 total) {
  for (int shift = 0; shift < 32; shift += 8) total += (a >> shift & 0xFF) * (b >> shift & 0xFF);
  return total;
}

inline u32 __dp2a_lo(u32 halves, u32 bytes, u32 total) {
  return total + (halves & 0xFFFF) * (bytes & 0xFF) + (halves >> 16) * (bytes >> 8 & 0xFF);
}

inline float half_of(u32 word, int high) { return std::bit_cast<_Float16>(u16(word >> 16 * high)); }
inline u32 half_bits(auto value) { return std::bit_cast<u16>(_Float16(value)); }
inline float to_float(float value) { return value; }
inline float to_float(Half value) { return half_of(value.bits, 0); }
inline float to_float(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }
inline void round_to(float& out, float value) { out = value; }
inline void round_to(Half& out, float value) { out.bits = half_bits(value); }
inline void round_to(BFloat& out, float value) {
  const u32 bits = __float_as_uint(value);
  out.bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline u32 by_half(auto operation) { return half_bits(operation(0)) | half_bits(operation(1)) << 16; }
inline u32 add_halves(u32 a, u32 b) { return by_half([=](int at) { return half_of(a, at) + half_of(b, at); }); }
inline u32 multiply_halves(u32 a, u32 b) { return by_half([=](int at) { return half_of(a, at) * half_of(b, at); }); }
inline u32 fma_halves(u32 a, u32 b, u32 c) {
  return by_half([=](int at) { return double(half_of(a, at)) * half_of(b, at) + half_of(c, at); });
}

template <class T> T __shfl_xor_sync(u32, T value, int bits) {
  emulator::offer(&value, sizeof value);
  return std::bit_cast<T>(*emulator::offered_by(threadIdx.x % 32 ^ bits));
}

inline void __syncwarp() { __shfl_xor_sync(0, 0, 0); }

inline u32 __ballot_sync(u32, u32 vote) {
  emulator::offer(&vote, sizeof vote);
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= u32(*emulator::offered_by(lane) != 0) << lane;
  return votes;
}
inline int __reduce_max_sync(u32, int value) {
  emulator::offer(&value, sizeof value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, int(*emulator::offered_by(lane)));
  return value;
}
inline int __popc(u32 bits) { return std::popcount(bits); }

template <bool B_BY_ROWS = false> void mma_m8n8k4(float (&d)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  const u32 own[] = {a0, a1, b0, b1}, lane = threadIdx.x % 32;
  emulator::offer(own, sizeof own);
  const auto holder = [=](int line) { return emulator::offered_by((lane & 12) + line % 4 + line / 4 * 16); };
  for (int i = 0; i < 8; ++i) {
    const u32* a = holder((lane & 1) + (i & 2) + lane / 16 * 4);
    const int column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; ++k) {
      const u32* b = holder(B_BY_ROWS ? k + (column & 4) : column) + 2;
      const int place = B_BY_ROWS ? column % 4 : k;
      d[i] += half_of(a[k / 2], k % 2) * half_of(b[place / 2], place % 2);
    }
  }
}
constexpr auto mma_m8n8k4_by_rows = mma_m8n8k4<true>;

template <float (*value_of)(u32, int) = half_of> void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const u32 own[] = {a[0], a[1], a[2], a[3], b0, b1}, lane = threadIdx.x % 32;
  emulator::offer(own, sizeof own);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) {
      const u32 left = emulator::offered_by(lane / 4 * 4 + k % 8 / 2)[i / 2 + k / 8 * 2];
      const u32 right = emulator::offered_by((lane % 4 * 2 + i % 2) * 4 + k % 8 / 2)[4 + k / 8];
      d[i] += value_of(left, k % 2) * value_of(right, k % 2);
    }
}

inline float bfloat_of(u32 word, int high) { return to_float(BFloat{u16(word >> 16 * high)}); }
inline u32 bfloat_bits(float value) {
  BFloat rounded;
  round_to(rounded, value);
  return rounded.bits;
}
inline u32 broadcast_half(u32 pair, bool high) { return u16(pair >> 16 * high) * 0x10001u; }
inline u32 to_bfloat_pair(float value) { return bfloat_bits(value) * 0x10001; }
inline u32 to_half_pair(float value) { return half_bits(value) * 0x10001; }
inline u32 add_bfloats(u32 a, u32 b) {
  return bfloat_bits(bfloat_of(a, 0) + bfloat_of(b, 0)) | bfloat_bits(bfloat_of(a, 1) + bfloat_of(b, 1)) << 16;
}
inline u32 multiply_bfloats(u32 a, u32 b) {
  return bfloat_bits(bfloat_of(a, 0) * bfloat_of(b, 0)) | bfloat_bits(bfloat_of(a, 1) * bfloat_of(b, 1)) << 16;
}
constexpr auto mma_m16n8k16_bfloat = mma_m16n8k16<bfloat_of>;

inline Vec load_streaming(const Vec* global) { return *global; }
inline void prefetch_to_l2(const Vec* global, int) { emulator::faults += i64(global) % 16 != 0; }

inline u32 shared_address(const void* pointer) { return i64(pointer); }

inline void ldmatrix_x4(u32 (&out)[4], const Vec* row) {
  emulator::offer(row, sizeof *row);
  for (int i = 0; i < 4; ++i) out[i] = emulator::offered_by(8 * i + threadIdx.x % 32 / 4)[threadIdx.x % 4];
}

inline void ldmatrix_x4_transposed(u32 (&out)[4], const Vec* row) {
  emulator::offer(row, sizeof *row);
  const int column = threadIdx.x % 32 / 4;
  const auto at = [=](int line) { return u32(u16(emulator::offered_by(line)[column / 2] >> column % 2 * 16)); };
  for (int i = 0, line = threadIdx.x % 4 * 2; i < 4; ++i, line += 8) out[i] = at(line) | at(line + 1) << 16;
}

inline u32 movmatrix_transposed(u32 pair) {
  emulator::offer(&pair, sizeof pair);
  const int column = threadIdx.x % 32 / 4;
  const auto at = [=](int row) { return u32(u16(*emulator::offered_by(4 * row + column / 2) >> column % 2 * 16)); };
  return at(threadIdx.x % 4 * 2) | at(threadIdx.x % 4 * 2 + 1) << 16;
}

// A copy spoils its target at once, and lands only when it is waited for.
template <int BYTES = 16> void cp_async(void* shared, const void* global) {
  emulator::faults += (i64(shared) | i64(global)) % BYTES != 0;
  std::memset(shared, 0xFF, BYTES);
  emulator::defer(emulator::COPIES, [=] { std::memcpy(shared, global, BYTES); });
}
inline void cp_async_commit() { emulator::commit(emulator::COPIES); }
template <int PENDING> void cp_async_wait() { emulator::await(emulator::COPIES, PENDING); }
