// SPDX-License-Identifier: Apache-2.0
// Split-KV decode over a quantized cache, on a grid of [KV heads, tokens, splits]. Bound by memory.
//
// A warp takes 16 keys at a time, straight from memory into mma's fragments. Every code is exact in float16, so both
// products are in float16 whatever Value is, and the entries' scales multiply scores and probabilities, not codes.
// The second product is transposed, so that up to eight heads take one column each.
// With WRITES, the thread block that has a sequence's last key first quantizes that key and its value from `entries`.
//   entries [tokens, 2, KV_HEADS, DIM]
//   queries [tokens, KV_HEADS, GROUP, DIM]    partials [tokens, heads, splits, DIM]    lse [tokens, heads, splits]
#include <formats/kv.cuh>
#include <runtime/cuda/mma.cuh>

constexpr int WARPS = THREADS / 32;
constexpr int KEYS = 16;
constexpr int STRIDE = WARPS * KEYS;
constexpr int HEAD_TILES = (GROUP + 7) / 8;
constexpr float LOWEST_SCORE = -1e30f;
using KeyPart = EntryPart<4>;
using ValuePart = EntryPart<8>;

// mma's names for a lane's place: it has a row of eight, and a pair of columns of four.
INLINE u32 lane_row() { return threadIdx.x % 32 / 4; }
INLINE u32 lane_pair() { return threadIdx.x % 4; }
// The four keys of a tile whose scores and values a lane has.
INLINE int key_of(int i) { return i / 2 * 8 + 2 * lane_pair() + i % 2; }

INLINE float row_max(float value) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFF, value, bit));
  return value;
}

INLINE u32 scaled_pair(u16 codes, u32 group_scales) {
  return FOUR_BITS ? multiply_halves(e4m3x2_to_half2(codes), group_scales) : e4m3x2_to_half2(codes);
}

// 16 keys or values, of which those from `begin` to `end` are visible.
struct Tile {
  const u8* page;
  u32 offset;
  int begin, end;

  INLINE Tile values() const { return {page + KV_HEADS * Layout::PAGE_BYTES, offset, begin, end}; }

  INLINE void prefetch() const {
    if (end <= 0 || threadIdx.x % 32) return;
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      const u8* start = kind ? values().page : page;
      const auto plane = [](const u8* first, int bytes) {
        prefetch_to_l2(reinterpret_cast<const Vec*>(first), KEYS * bytes / 16);
      };
      plane(codes_of(start, offset), Layout::CODE_BYTES);
      if constexpr (FOUR_BITS) plane(group_scales_of(start, offset), Layout::GROUPS);
      plane(scale_of(start, offset), 4);
    }
  }

  INLINE void read_scales(float (&scales)[4]) const {
    struct alignas(8) Two { float values[2]; };
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Two two = load_as<Two>(scale_of(page, offset + key_of(i)));
      scales[i] = two.values[0], scales[i + 1] = two.values[1];
    }
  }
};

struct Keys {
  KeyPart parts[2];
  float scales[4];

  INLINE void read(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) parts[i].read(tile.page, tile.offset + 8 * i + lane_row(), lane_pair());
    tile.read_scales(scales);
  }
};

struct Values {
  ValuePart parts[4];
  float scales[4];

  // Other slots hold stale codes, and a NaN would survive a probability of zero. A visible one stands in for them.
  INLINE void read(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      parts[i].read(tile.page, tile.offset + min(max(key_of(i), tile.begin), tile.end - 1), lane_row());
    tile.read_scales(scales);
  }
};

// Each head is divided by a power of two, which brings bfloat16 into float16's range.
struct Queries {
  u32 fragments[2 * KeyPart::RUNS][4] = {};
  float factors[HEAD_TILES];

  INLINE explicit Queries(const Vec* heads) {
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; ++tile) {
      const Vec* head = heads + min(8 * tile + int(lane_row()), GROUP - 1) * (DIM / 8);
      Vec runs[KeyPart::RUNS];
#pragma unroll
      for (int run = 0; run < KeyPart::RUNS; ++run) runs[run] = head[KeyPart::place(lane_pair(), run)];
      const auto value = [&](int run, int i) { return to_float(Value{u16(runs[run].words[i / 2] >> i % 2 * 16)}); };
      float largest[] = {0x1p-60f, 0, 0, 0};
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(value(i / 8, i % 8)));
      const float own = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
      const u32 power = __float_as_uint(row_max(own)) & 0x7F800000;
      const float inverse = __uint_as_float(0x7F000000 - power);
      factors[tile] = __uint_as_float(power) * __uint_as_float(SCALE_BITS) * KeyPart::QUAD_FACTOR;
#pragma unroll
      for (int i = 0; i < 4 * KeyPart::RUNS; ++i)
        fragments[i / 2][i % 2 * 2 + tile] =
            round_pair<Half>(value(i / 4, KeyPart::index_in_run(i / 2 % 2, i % 2 * 2)) * inverse,
                             value(i / 4, KeyPart::index_in_run(i / 2 % 2, i % 2 * 2 + 1)) * inverse);
    }
  }

  // Gives the scores of each of the lane's heads, in base 2.
  INLINE void score(const Keys& keys, float (&scores)[HEAD_TILES][4]) const {
    float sums[2][2][4] = {};  // Two chains for each eight keys shorten the wait.
#pragma unroll
    for (int i = 0; i < 4 * KeyPart::RUNS; ++i) {
      const KeyPart& part = keys.parts[i % 2];
      const u32 quad = part.quad(i / 4, i / 2 % 2);
      const u32 scales = FOUR_BITS ? e4m3x2_to_half2(part.scale_codes(i / 4, part)) : 0;
      add_mma<Half>(sums[i % 2][i / 2 % 2], fragments[i / 2], scaled_pair(quad, scales), scaled_pair(quad >> 16, scales));
    }
#pragma unroll
    for (int i = 0; i < 4 * HEAD_TILES; ++i) {
      const auto& chains = sums[i % 4 / 2];
      const int place = i / 4 * 2 + i % 2;
      scores[i / 4][i % 4] = (chains[0][place] + chains[1][place]) * (keys.scales[i % 4] * factors[i / 4]);
    }
  }
};

// A warp's running softmax. `maxima` bounds each probability times its value's scale, so that float16 holds the product.
struct Softmax {
  float maxima[HEAD_TILES], sums[HEAD_TILES] = {};
  float acc[HEAD_TILES][4 * ValuePart::RUNS][4] = {};

  INLINE Softmax() {
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; ++tile) maxima[tile] = LOWEST_SCORE;
  }

  // A lane has the scores of head `lane_row()`, but the sums of its pair of heads.
  INLINE void rescale(int tile, float factor) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float own = __shfl_xor_sync(0xFFFFFFFF, factor, threadIdx.x % 32 ^ (2 * lane_pair() + head) * 4);
#pragma unroll
      for (int i = 0; i < 8 * ValuePart::RUNS; ++i) acc[tile][i / 2][i % 2 * 2 + head] *= own;
    }
  }

  INLINE void add(float (&scores)[HEAD_TILES][4], const Values& values, int begin, int end) {
    float scales[4], exponents[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_visible = key_of(i) >= begin && key_of(i) < end;
      scales[i] = is_visible ? values.scales[i] : 0;
      exponents[i] = max(int(__float_as_uint(scales[i]) >> 23) - 126, -60);
#pragma unroll
      for (int tile = 0; tile < HEAD_TILES; ++tile)
        if (!is_visible) scores[tile][i] = __uint_as_float(0xFF800000);
    }
    u32 probs[HEAD_TILES][2];
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; ++tile) {
      float largest = maxima[tile], weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = fmaxf(largest, scores[tile][i] + exponents[i]);
      largest = row_max(largest);
      const float factor = exp2_approx(maxima[tile] - largest);
      maxima[tile] = largest;
      sums[tile] *= factor;
      rescale(tile, factor);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[tile] += weights[i] = exp2_approx(scores[tile][i] - largest);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        probs[tile][i / 2] = round_pair<Half>(weights[i] * scales[i], weights[i + 1] * scales[i + 1]);
    }
    // A product takes two codes of a quad, each paired with the same code of the next key.
#pragma unroll
    for (int i = 0; i < 4 * ValuePart::RUNS; ++i) {
      u32 fragment[4];
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const ValuePart &even = values.parts[j], &odd = values.parts[j + 1];
        const u32 codes = __byte_perm(even.quad(i / 4, i / 2 % 2), odd.quad(i / 4, i / 2 % 2), i % 2 ? 0x7362 : 0x5140);
        const u32 group_scales = FOUR_BITS ? e4m3x2_to_half2(even.scale_codes(i / 4, odd)) : 0;
        fragment[j] = scaled_pair(codes, group_scales), fragment[j + 1] = scaled_pair(codes >> 16, group_scales);
      }
#pragma unroll
      for (int tile = 0; tile < HEAD_TILES; ++tile) add_mma<Half>(acc[tile][i], fragment, probs[tile][0], probs[tile][1]);
    }
  }
};

// Merges the warps' results in a fixed order, and stores them. `sinks` is null but in a first split.
INLINE void store(Softmax& softmax, const float* sinks, float* partials, float* lse) {
  constexpr int LINE = (DIM + DIM / 16 + 11) / 16 * 16 + 4;  // The gaps spread a warp's stores over the banks.
  __shared__ float maxima[WARPS][8 * HEAD_TILES], sums[WARPS][8 * HEAD_TILES], results[WARPS][GROUP][LINE];
  const int warp = threadIdx.x / 32;
  float sink[HEAD_TILES];
#pragma unroll
  for (int tile = 0; tile < HEAD_TILES; ++tile) {
    const int head = 8 * tile + lane_row();
    sink[tile] = sinks && head < GROUP ? sinks[head] * 1.44269504f : LOWEST_SCORE;
    float sum = softmax.sums[tile];
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(0xFFFFFFFF, sum, bit);
    if (!lane_pair()) maxima[warp][head] = softmax.maxima[tile], sums[warp][head] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < HEAD_TILES; ++tile) {
    const int head = 8 * tile + lane_row();
    float largest = sink[tile];
#pragma unroll
    for (int other = 0; other < WARPS; ++other) largest = fmaxf(largest, maxima[other][head]);
    float total = exp2_approx(sink[tile] - largest);
#pragma unroll
    for (int other = 0; other < WARPS; ++other) total += sums[other][head] * exp2_approx(maxima[other][head] - largest);
    if (!warp && !lane_pair() && head < GROUP) lse[head * gridDim.z] = largest + log2f(total);
    softmax.rescale(tile, __fdividef(exp2_approx(softmax.maxima[tile] - largest) * ValuePart::QUAD_FACTOR, total));
#pragma unroll
    for (int i = 0; i < 16 * ValuePart::RUNS; ++i) {
      const u32 run = ValuePart::place(lane_row(), i / 16);
      const int own = 8 * tile + 2 * lane_pair() + i % 2;
      const int place = 8 * run + run / 2 + ValuePart::index_in_run(i / 8 % 2, i / 2 % 4);
      if (own < GROUP) results[warp][own][place] = softmax.acc[tile][i / 4][i % 4];
    }
  }
  __syncthreads();
#pragma unroll
  for (u32 first = 0; first < GROUP * DIM; first += THREADS) {
    const u32 head = (first + threadIdx.x) / DIM;
    const u32 dim = (first + threadIdx.x) % DIM;
    if (GROUP * DIM % THREADS && head >= GROUP) break;
    float total = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) total += results[other][head][dim + dim / 16];
    partials[head * gridDim.z * DIM + dim] = total;
  }
}

BOUNDED_KERNEL(HEAD_TILES * DIM > 128 ? 256 : 384)
gqa_decode_quantized(const Vec* queries, u8* cache, const volatile int* plan, const volatile int* lengths,
                     const volatile int* block_table, const float* sinks, float* partials, float* lse, int page_bytes,
                     int table_stride, int min_split_size, const NewEntry* entries, const volatile int* slots) {
  const int length = lengths[blockIdx.y];
  const int slot = WRITES ? slots[blockIdx.y] : -1;
  const volatile int* blocks = block_table + i64(plan[blockIdx.y * PLAN_WIDTH + REQUEST]) * table_stride;
  // These are the splits of `split_keys` in merge.py, which reads the results.
  const int oldest = WINDOW ? max(length - WINDOW, 0) : 0;
  const int origin = oldest / KEYS * KEYS;
  const int size = (max(int((length - origin + gridDim.z - 1) / gridDim.z), min_split_size) + KEYS - 1) / KEYS * KEYS;
  const int begin = origin + blockIdx.z * size;
  const int end = min(begin + size, length);
  const auto block_at = [=](int first) { return first < end ? blocks[u32(first) / PAGE_SIZE] : 0; };
  const auto tile_at = [=](int first, int block) {
    return Tile{cache + i64(block) * page_bytes + blockIdx.x * Layout::PAGE_BYTES, u32(first) % PAGE_SIZE,
                WINDOW ? oldest - first : 0, end - first};
  };

  // L2 sees the entries that the previous kernel still writes, so a prefetch need not wait for it.
  int first = begin + threadIdx.x / 32 * KEYS;
  int ahead[TILES_AHEAD + 1];
#pragma unroll
  for (int i = 0; i < TILES_AHEAD; ++i) ahead[i] = block_at(first + i * STRIDE);
#pragma unroll
  for (int i = 0; i < TILES_AHEAD; ++i) tile_at(first + i * STRIDE, ahead[i]).prefetch();
  pdl_wait();
  if (begin >= length) return;

  if (WRITES && end == length && slot >= 0) {
    if (threadIdx.x < 64) {
      const int vector = threadIdx.x / 32 * KV_HEADS + blockIdx.x;
      const NewEntry entry = entries[(blockIdx.y * 2 * KV_HEADS + vector) * 32 + threadIdx.x % 32];
      entry.write(cache + i64(slot / PAGE_SIZE) * page_bytes + vector * Layout::PAGE_BYTES, slot % PAGE_SIZE);
    }
    __syncthreads();
  }

  const i64 first_head = (i64(blockIdx.y) * KV_HEADS + blockIdx.x) * GROUP;
  Softmax softmax;
  if (first < end) {
    Keys keys;
    Values values;
    keys.read(tile_at(first, ahead[0]));
    values.read(tile_at(first, ahead[0]).values());
    const Queries heads(queries + first_head * (DIM / 8));
#pragma unroll 1
    for (; first < end; first += STRIDE) {
      ahead[TILES_AHEAD] = block_at(first + TILES_AHEAD * STRIDE);
      const Tile next = tile_at(first + STRIDE, ahead[1]);
      float scores[HEAD_TILES][4];
      heads.score(keys, scores);
      if (next.end > 0) keys.read(next);
      softmax.add(scores, values, WINDOW ? oldest - first : 0, end - first);
      if (next.end > 0) values.read(next.values());
      tile_at(first + TILES_AHEAD * STRIDE, ahead[TILES_AHEAD]).prefetch();
#pragma unroll
      for (int i = 0; i < TILES_AHEAD; ++i) ahead[i] = ahead[i + 1];
    }
  }
  const i64 result = first_head * gridDim.z + blockIdx.z;
  store(softmax, sinks && !blockIdx.z ? sinks + blockIdx.x * GROUP : nullptr, partials + result * DIM, lse + result);
}
