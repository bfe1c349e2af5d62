// SPDX-License-Identifier: Apache-2.0
// The instructions of sm_90 on a CPU, as the PTX manual defines them.
#pragma once
#include <formats/e4m3.cuh>

template <int COUNT> void setmaxnreg_inc() {}
template <int COUNT> void setmaxnreg_dec() {}
template <class Values> void fence_registers(Values&) {}

struct MBarrier {
  int arrivals, arrived;

  void prepare(int count) { arrivals = count, arrived = 0; }
  void arrive_if(bool holds) { arrived += holds; }
  void arrive_after_copies() { cp_async_commit(), cp_async_wait<0>(), ++arrived; }
  void wait(u32 parity) { emulator::wait_until([=, this] { return arrived / arrivals % 2 != parity; }); }
};

inline void cp_async_or_zero(Vec* shared, const Vec* global, bool exists) {
  static const Vec zeros = {};
  cp_async(shared, exists ? global : &zeros);
}
template <int BYTES> void cp_async_prefetch(void* shared, const void* global) { cp_async<BYTES>(shared, global); }

inline void ldmatrix_x4_at(u32 (&out)[4], const Vec* row, int vecs) { ldmatrix_x4(out, row + vecs); }

inline float exp2_approx(float exponent) { return std::exp2(exponent); }

constexpr auto e4m3x2_to_half2 = e4m3x2_by_shifts;

template <class Value> u32 round_pair(float low, float high) {
  Value pair[2];
  round_to(pair[0], low), round_to(pair[1], high);
  return std::bit_cast<u32>(pair);
}

// A wgmma reads shared memory and writes its sums only when it is waited for.
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit(emulator::PRODUCTS); }
template <int PENDING> void wgmma_wait() { emulator::await(emulator::PRODUCTS, PENDING); }

template <int PANEL_VECS> i64 smem_descriptor(const Vec* place) { return i64(PANEL_VECS) << 48 | i64(place) / 16; }

// `line` and `place` count from the descriptor, as if no line were permuted.
template <class Value> float read_panel(i64 descriptor, int line, int place) {
  const i64 byte = (descriptor & (1ll << 48) - 1) * 16 + place / 64 * (descriptor >> 48) * 16 + 128 * line + place % 64 * 2;
  return to_float(*reinterpret_cast<const Value*>(byte ^ (byte >> 3 & 0x70)));
}

using LaneRows = std::array<std::array<float, 16>, 2>;

template <class Value, int COLUMNS, bool TRANSPOSED> void add_product(float* sums, const LaneRows& rows, i64 right) {
  for (int own = 0; own < COLUMNS / 4; ++own)
    for (int k = 0, column = own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2; k < 16; ++k) {
      const float value = read_panel<Value>(right, TRANSPOSED ? k : column, TRANSPOSED ? column : k);
      for (int row = 0; row < 2; ++row) sums[own / 2 * 4 + 2 * row + own % 2] += rows[row][k] * value;
    }
}

template <class Value, int COLUMNS, bool TRANSPOSED = false> void wgmma_rs(float (&sums)[64], const u32 (&left)[4], i64 right) {
  emulator::offer(left, sizeof left);
  LaneRows rows;
  for (int row = 0; row < 2; ++row)
    for (int k = 0; k < 16; ++k)
      rows[row][k] = to_float(Value{u16(emulator::offered_by(threadIdx.x % 32 / 4 * 4 + k % 8 / 2)[row + k / 8 * 2] >> k % 2 * 16)});
  emulator::defer(emulator::PRODUCTS, [=, &sums] { add_product<Value, COLUMNS, TRANSPOSED>(sums, rows, right); });
}

template <class Value, int COLUMNS, bool ADD> void wgmma_ss(float (&sums)[64], i64 left, i64 right) {
  emulator::defer(emulator::PRODUCTS, [=, &sums] {
    LaneRows rows;
    for (int row = 0; row < 2; ++row)
      for (int k = 0; k < 16; ++k) rows[row][k] = read_panel<Value>(left, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row, k);
    if (!ADD) std::fill_n(sums, 64, 0);
    add_product<Value, COLUMNS, false>(sums, rows, right);
  });
}
