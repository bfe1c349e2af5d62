// SPDX-License-Identifier: Apache-2.0
// The product of both decode kernels: up to eight assignments of one expert, times 128 columns of its matrix of [K, N].
// Bound by the decoder's integer instructions.
//
// The grid is (N / 128, matrices x SLICES x SPLITS, tiles). Each warp takes WARP_SEGMENTS segments of K, and has a ring of
// STAGES strips to itself, so the warps meet only to add up their sums. A strip is one row of eight 16 by 16 tiles.
// HALF_BITS_MASK has a bit for each bit width among the experts.
#pragma once
#include <formats/exl3.cuh>
#include <gemm/exl3/hadamard.cuh>
#include <runtime/cuda/arrival.cuh>

constexpr int WARPS = THREADS / 32;
constexpr int SEGMENTS = K / 128;
static_assert(TILE_M == 8 && 8 % STAGES == 0 && SPLITS * WARPS * WARP_SEGMENTS >= SEGMENTS);

// The rows' padding spreads them over the banks.
struct WarpMemory {
  static constexpr int INPUT_STRIDE = 136;
  static constexpr int SUM_STRIDE = 132;
  struct Operands {
    Vec ring[STAGES][8 * MAX_HALF_BITS];
    Half inputs[TILE_M * INPUT_STRIDE];
  };
  union {
    Operands operands;
    float sums[TILE_M * SUM_STRIDE];
  };
  int assignments[TILE_M];
};

struct ThinProduct {
  const int lane = threadIdx.x % 32;
  const int split = blockIdx.y % SPLITS;
  const int slice = blockIdx.y / SPLITS % SLICES;
  const int column = 128 * blockIdx.x + 4 * lane;
  WarpMemory *all, &own;
  int expert, num_rows;

  // With MAX_UNSORTED, `routing` is topk_ids, and there is a tile for each assignment. Of an expert's assignments, every
  // eighth takes the next seven too, and the others have no rows. Otherwise it is the table of moe_align.cu.
  INLINE ThinProduct(WarpMemory* memory, const volatile int* routing, int assignments)
      : all(memory), own(memory[threadIdx.x / 32]) {
    if constexpr (MAX_UNSORTED) {
      constexpr int ROUNDS = (MAX_UNSORTED + 31) / 32;
      int experts[ROUNDS ? ROUNDS : 1];
      expert = routing[blockIdx.z];
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) experts[i] = 32 * i + lane < assignments ? routing[32 * i + lane] : -1;
      int earlier = 0;
      int later = 0;
#pragma unroll
      for (int i = 0; i < ROUNDS; ++i) {
        const bool is_later = experts[i] == expert && 32 * i + lane >= blockIdx.z;
        const u32 votes = __ballot_sync(0xFFFFFFFF, is_later);
        const int row = later + __popc(votes & (1u << lane) - 1);
        if (is_later && row < TILE_M) own.assignments[row] = 32 * i + lane;
        earlier += __popc(__ballot_sync(0xFFFFFFFF, experts[i] == expert) ^ votes);
        later += __popc(votes);
      }
      num_rows = earlier % TILE_M ? 0 : min(later, TILE_M);
    } else {
      const volatile int* entry = routing + blockIdx.z * (2 + TILE_M);
      expert = entry[0];
      num_rows = entry[1];
      if (lane < num_rows) own.assignments[lane] = entry[2 + lane];
    }
    __syncwarp();
  }

  INLINE void set_input(int row, const Segment& values) const {
    values.store<WarpMemory::INPUT_STRIDE>(own.operands.inputs, row, 4 * lane);
  }

  // `wait` is called once the first weights are asked for. `set_inputs` takes a column of K, and calls `set_input` for each
  // row. Then `finish` gets each assignment and its sums, in some one warp.
  template <class Wait, class Inputs, class Finish>
  INLINE void run(const Vec* words, const int* table, Wait wait, Inputs set_inputs, Finish finish) const {
    const int half_bits = table[2 * expert + 1];
    const Vec* matrix = words + i64(K / 16) * (N / 16) * (table[2 * expert] * SLICES + slice * half_bits);
    float sums[8][4] = {};
    multiply_at<2>(half_bits, matrix, wait, set_inputs, sums);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = lane % 4 * 2 + i / 16;
      const float sum = sums[i % 16 / 2][i % 2 * 2 + i / 16];
      if (row < num_rows) own.sums[row * WarpMemory::SUM_STRIDE + i % 16 * 8 + lane / 4] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < num_rows; row += WARPS) {
      Segment total;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp)
        total.add(Segment::load<WarpMemory::SUM_STRIDE>(all[warp].sums, row, 4 * lane), 1);
      finish(own.assignments[row], total);
    }
  }

  template <int HALF_BITS, class... Arguments> INLINE void multiply_at(int half_bits, Arguments&... arguments) const {
    if constexpr (HALF_BITS_MASK >> HALF_BITS & 1)
      if (HALF_BITS == MAX_HALF_BITS || half_bits == HALF_BITS) return multiply<HALF_BITS>(arguments...);
    if constexpr (HALF_BITS < MAX_HALF_BITS) multiply_at<HALF_BITS + 1>(half_bits, arguments...);
  }

  template <int HALF_BITS, class Wait, class Inputs>
  INLINE void multiply(const Vec* matrix, Wait wait, Inputs set_inputs, float (&sums)[8][4]) const {
    constexpr int STRIP_VECS = 8 * HALF_BITS;
    constexpr int WHOLE_STRIP = N / 16 * HALF_BITS;
    const int first = (split * WARPS + threadIdx.x / 32) * WARP_SEGMENTS;
    const int strips = SEGMENTS % (WARPS * WARP_SEGMENTS) ? 8 * min(WARP_SEGMENTS, SEGMENTS - first) : 8 * WARP_SEGMENTS;
    const Vec* codes = matrix + 8ll * first * WHOLE_STRIP + blockIdx.x * STRIP_VECS + lane;
    const auto fetch = [&](u32 strip) {
#pragma unroll
      for (int vec = 0; vec < STRIP_VECS; vec += 32)
        if (int(strip) < strips && vec + lane < STRIP_VECS)
          cp_async(own.operands.ring[strip % STAGES] + vec + lane, codes + vec);
      codes += WHOLE_STRIP;
      cp_async_commit();
    };
#pragma unroll
    for (int strip = 0; strip < STAGES - 1; ++strip) fetch(strip);
    const TileReader<Codebook, HALF_BITS> reader(lane);
    // Rows past the tile's last hold stale values, which reach only their own sums.
    const u32* inputs = reinterpret_cast<const u32*>(own.operands.inputs + lane / 4 * WarpMemory::INPUT_STRIDE) + lane % 4;
    wait();
#pragma unroll 1
    for (int start = 0; start < strips; start += 8) {
      __syncwarp();
      set_inputs(128 * first + 16 * start + 4 * lane);
#pragma unroll 2
      for (u32 step = 0; step < 8; ++step) {
        cp_async_wait<STAGES - 2>();
        __syncwarp();
        fetch(start + step + STAGES - 1);
        const u32 low = inputs[8 * step];
        const u32 high = inputs[8 * step + 4];
        const Vec* tiles = own.operands.ring[step % STAGES];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32* tile = reinterpret_cast<const u32*>(tiles + i * HALF_BITS);
          u32 fragments[2][4];
          if constexpr (has_terms<Codebook>) {
            reader.decode_terms(tile, fragments);
            mma_m16n8k16(sums[i], fragments[0], broadcast_half(low, false), broadcast_half(high, false));
            mma_m16n8k16(sums[i], fragments[1], broadcast_half(low, true), broadcast_half(high, true));
          } else {
            reader.decode(tile, fragments[0]);
            mma_m16n8k16(sums[i], fragments[0], low, high);
          }
        }
      }
    }
  }
};
