// SPDX-License-Identifier: Apache-2.0
// The instructions that the kernels name, but for those of hopper.cuh. The tests replace it to run them on a CPU.
#pragma once
#include <runtime/cuda/types.cuh>

// The architecture whose instructions the code may use. It is older than the compiler's where a GPU poses as such a card.
#ifndef CARD_ARCH
#define CARD_ARCH __CUDA_ARCH__
#endif

// Under programmatic dependent launch (PDL), a kernel starts while the previous one still runs.
// Until this wait it may read only weights, and what was written before that kernel, if that kernel is ours:
// ours let the next one start only once they have waited themselves.
// Such reads are volatile, to get past the SM's own cache.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE Vec* dynamic_shared() {
  extern __shared__ Vec dynamic_vecs[];
  return dynamic_vecs;
}

INLINE float to_float(float value) { return value; }
INLINE float to_float(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE float to_float(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

INLINE void round_to(float& out, float value) { out = value; }
INLINE void round_to(Half& out, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value)); }
INLINE void round_to(BFloat& out, float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(value)); }

// These three work on two float16 values in each word.
INLINE u32 add_halves(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 to_half_pair(float value) {
  u32 pair;
  asm("{ .reg .b16 one; cvt.rn.f16.f32 one, %1; mov.b32 %0, {one, one}; }" : "=r"(pair) : "f"(value));
  return pair;
}

// (value & mask) ^ flip. With two constants, the compiler would spend two instructions.
INLINE u32 mask_and_flip(u32 value, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(value) : "r"(mask), "r"(flip));
  return value;
}

INLINE void mma_m8n8k4(float (&d)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
      " {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

// The same, where a lane has four columns of one row of B, and not four rows of one column.
INLINE void mma_m8n8k4_by_rows(float (&d)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.row.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
      " {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

// Loads weights that are read once, and that would otherwise push code and activations out of the caches.
INLINE Vec load_streaming(const Vec* global) {
  Vec vec;
#if CARD_ARCH >= 800
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(vec.words[0]), "=r"(vec.words[1]), "=r"(vec.words[2]), "=r"(vec.words[3])
               : "l"(global), "l"(policy));
#else
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vec.words[0]), "=r"(vec.words[1]), "=r"(vec.words[2]), "=r"(vec.words[3])
               : "l"(global));
#endif
  return vec;
}

// Starts to bring that many vectors into the L2 cache, on the cards where one instruction can.
INLINE void prefetch_to_l2(const Vec* global, int vecs) {
#if CARD_ARCH >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(16 * vecs));
#endif
}

// The rest need sm_80.
INLINE void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE void mma_m16n8k16_bfloat(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE u32 broadcast_half(u32 pair, bool high) {
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}

// These three give a pair of bfloat16.
INLINE u32 to_bfloat_pair(float value) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
  return pair;
}
INLINE u32 add_bfloats(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3F803F80), "r"(b));
  return a;
}
INLINE u32 multiply_bfloats(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four matrices of 8 by 8. Lane l names row l % 8 of matrix l / 8.
INLINE void ldmatrix_x4(u32 (&out)[4], const Vec* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

INLINE void ldmatrix_x4_transposed(u32 (&out)[4], const Vec* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// Transposes a matrix of 8 by 8, of which lane l has columns 2 (l % 4) and the next in row l / 4.
INLINE u32 movmatrix_transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE void cp_async(Vec* shared, const Vec* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
