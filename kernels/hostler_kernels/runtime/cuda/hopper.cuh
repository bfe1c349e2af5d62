// SPDX-License-Identifier: Apache-2.0
// The instructions of the pipelined kernels. Only sm_90 has wgmma and setmaxnreg, and sm_80 has all else but the fence
// that wgmma needs. The tests replace this header too.
#pragma once
#include <formats/e4m3.cuh>

template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A phase ends when enough threads have arrived. A new barrier has just ended an odd one.
struct MBarrier {
  i64 state;

  INLINE void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // It has no branch, since one would make the compiler wait for every wgmma that runs.
  INLINE void arrive_if(bool holds) {
#if CARD_ARCH >= 900
    asm volatile("{ .reg .pred holds; setp.ne.u32 holds, %1, 0; @holds mbarrier.arrive.shared.b64 _, [%0]; }"
                 ::"r"(shared_address(this)), "r"(u32(holds)) : "memory");
#else
    if (holds)
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
#endif
  }
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void wait(u32 parity) {
#if CARD_ARCH >= 900
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#else
    // This test does not block, so a warp sleeps between tries and leaves the scheduler to the others.
    asm volatile("{ .reg .pred ended; again: mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;"
                 " @!ended nanosleep.u32 20; @!ended bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#endif
  }
};

// With no `exists`, it reads nothing and writes zeros.
INLINE void cp_async_or_zero(Vec* shared, const Vec* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0) : "memory");
}
// Brings the bytes that follow into the L2 cache too.
template <int BYTES> INLINE void cp_async_prefetch(void* shared, const void* global) {
  const u32 address = shared_address(shared);
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(address), "l"(global), "n"(BYTES) : "memory");
}

// `ldmatrix_x4` of `row + vecs`, in which a constant `vecs` costs neither a register nor an instruction.
INLINE void ldmatrix_x4_at(u32 (&out)[4], const Vec* row, int vecs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row) + 16 * vecs)
               : "memory");
}

INLINE float exp2_approx(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Converts two E4M3 codes to a pair of float16.
INLINE u32 e4m3x2_to_half2(u16 codes) {
#if CARD_ARCH >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
#else
  return e4m3x2_by_shifts(codes);
#endif
}

template <class Value> INLINE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<Value, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A wgmma reads shared memory through the async proxy, which sees ordinary stores only after this fence.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A wgmma runs in the background, and owns its registers from `wgmma_fence` until `wgmma_wait`.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that, so this keeps it from moving a use of the values past here.
template <int COUNT> INLINE void fence_registers(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int COUNT> INLINE void fence_registers(float (&values)[COUNT][64]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) fence_registers(values[i]);
}
template <int COUNT> INLINE void fence_registers(u32 (&values)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+r"(values[i / 4][i % 4])::"memory");
}

// The matrix descriptor of an address in a panel (see pipeline.cuh), whose neighbour lies PANEL_VECS further on.
// Adding n to it moves it by n vectors.
template <int PANEL_VECS> INLINE i64 smem_descriptor(const Vec* address) {
  return 1ll << 62 | 64ll << 32 | PANEL_VECS << 16 | shared_address(address) / 16 % 0x4000;
}

#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FOUR(first) "+f"(acc[first]), "+f"(acc[first + 1]), "+f"(acc[first + 2]), "+f"(acc[first + 3])
#define SIXTEEN(first) FOUR(first), FOUR(first + 4), FOUR(first + 8), FOUR(first + 12)
#define WGMMA_RS_OF(N, TYPE, NAME)                                                                          \
  if constexpr (COLUMNS == N && is_same<Value, TYPE>)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." NAME "." NAME " {" SUMS_##N "},"         \
                 " {%64, %65, %66, %67}, %68, 1, 1, 1, %69;"                                                \
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED)));
#define WGMMA_RS(N) WGMMA_RS_OF(N, Half, "f16") WGMMA_RS_OF(N, BFloat, "bf16")

// 64 rows by 16, which four warps hold as for mma.m16n8k16, times 16 by COLUMNS in shared memory. There a panel's
// line is a column, or if TRANSPOSED, 64 of a row. Each four sums lie as that instruction's do, for the next 8 columns.
template <class Value, int COLUMNS, bool TRANSPOSED = false>
INLINE void wgmma_rs(float (&acc)[64], const u32 (&a)[4], i64 b) {
  static_assert(COLUMNS == 32 || (COLUMNS % 16 == 0 && COLUMNS >= 64 && COLUMNS <= 128));
  WGMMA_RS(32) WGMMA_RS(64) WGMMA_RS(80) WGMMA_RS(96) WGMMA_RS(112) WGMMA_RS(128)
}

#define WGMMA_SS_OF(N, TYPE, NAME)                                                                          \
  if constexpr (COLUMNS == N && is_same<Value, TYPE>)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." NAME "." NAME " {" SUMS_##N "},"         \
                 " %64, %65, %66, 1, 1, 0, 0;"                                                              \
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)                                        \
                 : "l"(a), "l"(b), "n"(int(ADD)));

// The same, with the left side in a panel too. With no ADD it replaces the sums.
template <class Value, int COLUMNS, bool ADD> INLINE void wgmma_ss(float (&acc)[64], i64 a, i64 b) {
  static_assert(COLUMNS == 64 || COLUMNS == 128);
  WGMMA_SS_OF(64, Half, "f16") WGMMA_SS_OF(64, BFloat, "bf16")
  WGMMA_SS_OF(128, Half, "f16") WGMMA_SS_OF(128, BFloat, "bf16")
}
