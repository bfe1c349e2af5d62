// SPDX-License-Identifier: Apache-2.0
// Sparse MLA over a quantized cache, on a grid of [tokens, tiles of 16 heads, splits]. Bound by issue and latency.
//
// Tiles of KEYS entries are copied to shared memory as they are, two ahead. Each of four warps has a quarter of the latent
// and of the RoPE part. It decodes that once into mma's fragments, and uses them as keys and, transposed, as values.
// Every code is exact in 16 bits, so an entry's scale multiplies scores and probabilities, not codes.
// The splits take a token's tiles of KEYS entries in turn, so they are even however many of its slots are real.
//   queries [tokens, HEADS, 576 or 512], or BY_HEAD [HEADS, tokens, 576 or 512]    slots [tokens, TOP_K]
//   out [tokens, HEADS, splits, 512]    lse [tokens, HEADS, splits]
#include <formats/decode.cuh>
#include <formats/scaled.cuh>
#include <ops/attention/online_softmax.cuh>
#include <runtime/cuda/mma.cuh>

static_assert(THREADS == 128 && (KEYS == 16 || KEYS == 32));
using Codes = Matrix<Format, 512>;
constexpr int OCTETS = KEYS / 8;  // A lane has 32 values of one entry in each eight.
constexpr int PAIRS = 16;
constexpr int CODE_VECS = 4 / Codes::RUNS;
constexpr int LINE_VECS = 64 + 8 * ROPE_PANELS;

// mma's names for a lane's place: it has a row of eight, and a pair of columns of four.
INLINE u32 lane_row() { return threadIdx.x % 32 / 4; }
INLINE u32 lane_pair() { return threadIdx.x % 4; }
INLINE u32 quarter() { return threadIdx.x / 32; }
// Which of the latent's sixteen parts of 32 values, and of the RoPE part's sixteen of four, the lane has.
INLINE u32 lane_part() { return 4 * quarter() + lane_pair(); }

// Which of a lane's 32 values the half of a decoded pair is. No product minds the order.
INLINE constexpr int value_index(int pair, int high) {
  return pair / Codes::RUNS * 2 * Codes::RUNS + (1 + high) * Codes::RUNS - 1 - pair % Codes::RUNS;
}

struct alignas(8) FourValues { u32 pairs[2]; };

// A lane's part of one entry.
struct EntryPart {
  const Vec* entry;

  INLINE float scale(int index) const { return reinterpret_cast<const float*>(entry)[SCALES_OFFSET / 4 + index]; }
  // What is left to multiply the latent's pairs by.
  INLINE float factor() const { return Codes::FOUR_BITS ? 512 * scale(1) : scale(quarter()); }

  INLINE void decode_latent(u32 (&pairs)[PAIRS]) const {
    const u32 groups = Codes::FOUR_BITS ? reinterpret_cast<const u16*>(entry + 16)[lane_part()] : 0;
    Vec codes[CODE_VECS];
#pragma unroll
    for (int i = 0; i < CODE_VECS; ++i) codes[i] = entry[CODE_VECS * lane_part() + i];
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const int word = pair / Codes::RUNS;
      const u32 scales = Codes::FOUR_BITS ? __byte_perm(groups, 0, word < 2 ? 0x4400 : 0x4411) : __float_as_uint(1);
      pairs[pair] = Codes::pair({codes[word / 4], scales}, pair % Codes::RUNS, word % 4);
    }
  }

  INLINE FourValues rope() const {
    float values[4];
    if constexpr (Codes::FOUR_BITS) {
      decode_word(reinterpret_cast<const u32*>(entry + ROPE_OFFSET / 16)[lane_part()], scale(0), values, 1);
    } else {
      const FourValues stored = reinterpret_cast<const FourValues*>(entry + ROPE_OFFSET / 16)[lane_part()];
      if constexpr (is_same<Value, BFloat>) return stored;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = to_float(BFloat{u16(stored.pairs[i / 2] >> i % 2 * 16)});
    }
    return {{round_pair<Value>(values[0], values[1]), round_pair<Value>(values[2], values[3])}};
  }
};

struct Tile {
  Vec entries[KEYS][ENTRY_VECS | 1];  // An odd length spreads the entries over the banks.

  // Lane l has the slot of entry l. Starts to copy the real ones, which come first, and returns their number.
  INLINE int fetch(int lane_slot, const Vec* cache, int page_vecs) {
    constexpr int LANES = THREADS / KEYS;
    const u32 key = threadIdx.x / LANES;
    const int own = __shfl_xor_sync(0xFFFFFFFF, lane_slot, threadIdx.x % 32 ^ key);
    const u32 slot = max(own, 0);
    const Vec* entry = cache + i64(slot / PAGE_SIZE) * page_vecs + slot % PAGE_SIZE * ENTRY_VECS;
#pragma unroll
    for (int first = 0; first < ENTRY_VECS; first += LANES) {
      const int vec = first + threadIdx.x % LANES;
      if (vec < ENTRY_VECS) cp_async_or_zero(entries[key] + vec, entry + vec, own >= 0);
    }
    cp_async_commit();
    return __popc(__ballot_sync(0xFFFFFFFF, lane_slot >= 0));
  }
};

// The lane's part of two heads' queries, in the order of an entry's pairs.
struct Queries {
  u32 latent[PAIRS / 2][4], rope[4];

  INLINE void read(int row, const Vec* query) {
    Vec vecs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) vecs[i] = query[4 * lane_part() + i];
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const int low = value_index(pair, 0), high = value_index(pair, 1);
      latent[pair / 2][pair % 2 * 2 + row] =
          __byte_perm(vecs[low / 8].words[low % 8 / 2], vecs[high / 8].words[high % 8 / 2], low % 2 ? 0x7632 : 0x5410);
    }
    if constexpr (ROPE_PANELS) {
      const FourValues four = reinterpret_cast<const FourValues*>(query + 64)[lane_part()];
      rope[row] = four.pairs[0], rope[2 + row] = four.pairs[1];
    }
  }
};

// The warps' partial scores. Two of these take turns, so that one barrier for each tile is enough.
struct PartialScores {
  struct alignas(16) Four { float values[4]; } parts[4][OCTETS][32];

  INLINE void write(const float* scores) {
#pragma unroll
    for (int i = 0; i < OCTETS; ++i)
      parts[quarter()][i][threadIdx.x % 32] = {{scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]}};
  }

  INLINE void add_others(float* scores) const {
#pragma unroll
    for (int i = 0; i < 3 * OCTETS; ++i) {
      const Four part = parts[(quarter() + 1 + i / OCTETS) % 4][i % OCTETS][threadIdx.x % 32];
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[4 * (i % OCTETS) + j] += part.values[j];
    }
  }
};

using Softmax = OnlineSoftmax<KEYS, false>;

INLINE void store(const Softmax& softmax, const float (&acc)[64], Output* out, float* lse) {
  constexpr int VEC_VALUES = 16 / sizeof(Output);
  struct alignas(16) Outputs { Output values[VEC_VALUES]; };
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const i64 result = (i64(blockIdx.x) * HEADS + 16 * blockIdx.y + 8 * row + lane_row()) * gridDim.z + blockIdx.z;
    const float denominator = softmax.denominator(row);
    const float inverse = __fdividef(1, denominator);
    if (lse && !lane_part()) lse[result] = softmax.row_max[row] + log2f(denominator);
    Outputs outputs[32 / VEC_VALUES];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int index = value_index(i / 2, i % 2);
      round_to(outputs[index / VEC_VALUES].values[index % VEC_VALUES], acc[i / 2 * 4 + 2 * row + i % 2] * inverse);
    }
#pragma unroll
    for (int i = 0; i < 32 / VEC_VALUES; ++i) reinterpret_cast<Outputs*>(out + result * 512 + 32 * lane_part())[i] = outputs[i];
  }
}

BOUNDED_KERNEL(2 * THREADS)
sparse_mla_quantized(const Vec* queries, const Vec* cache, const int* slots, Output* out, float* lse, int page_vecs) {
  __shared__ Tile tiles[2];
  __shared__ PartialScores partial_scores[2];
  const int* token_slots = slots + i64(blockIdx.x) * TOP_K;
  const auto lane_slot = [=](u32 tile) {
    const u32 key = (tile * gridDim.z + blockIdx.z) * KEYS + threadIdx.x % 32;
    return threadIdx.x % 32 < KEYS && key < TOP_K ? token_slots[key] : -1;
  };
  pdl_wait();
  const int first_slots[] = {lane_slot(0), lane_slot(1)};
  int next_slot = lane_slot(2);
  Queries own;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const i64 head = 16 * blockIdx.y + 8 * row + lane_row();
    own.read(row, queries + (BY_HEAD ? head * gridDim.x + blockIdx.x : i64(blockIdx.x) * HEADS + head) * LINE_VECS);
  }
  int count = tiles[0].fetch(first_slots[0], cache, page_vecs);
  int next_count = tiles[1].fetch(first_slots[1], cache, page_vecs);
  cp_async_wait<1>();
  __syncthreads();

  Softmax softmax;
  float acc[1][64] = {};
#pragma unroll 1
  for (u32 number = 0; count; ++number) {
    Tile& tile = tiles[number % 2];
    u32 values[OCTETS][PAIRS];
    float factors[OCTETS][2];  // of the entries whose scores the lane has
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      EntryPart{tile.entries[8 * i + lane_row()]}.decode_latent(values[i]);
#pragma unroll
      for (int j = 0; j < 2; ++j) factors[i][j] = EntryPart{tile.entries[8 * i + 2 * lane_pair() + j]}.factor();
#pragma unroll
      for (int j = 0; j < 4; ++j) softmax.scores[4 * i + j] = 0;
    }
#pragma unroll
    for (int step = 0; step < PAIRS / 2; ++step) {
#pragma unroll
      for (int i = 0; i < OCTETS; ++i)
        add_mma<Value>(softmax.scores + 4 * i, own.latent[step], values[i][2 * step], values[i][2 * step + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) softmax.scores[i] *= factors[i / 4][i % 2];
#pragma unroll
    for (int i = 0; i < ROPE_PANELS * OCTETS; ++i) {
      const FourValues rope = EntryPart{tile.entries[8 * i + lane_row()]}.rope();
      add_mma<Value>(softmax.scores + 4 * i, own.rope, rope.pairs[0], rope.pairs[1]);
    }
    partial_scores[number % 2].write(softmax.scores);
#pragma unroll
    for (int i = 0; i < OCTETS * PAIRS; ++i) values[i / PAIRS][i % PAIRS] = movmatrix_transposed(values[i / PAIRS][i % PAIRS]);
    cp_async_wait<0>();
    __syncthreads();  // All have read this tile and written their scores, and the next tile has landed.

    partial_scores[number % 2].add_others(softmax.scores);
    if (count < KEYS) softmax.mask_after(count, count);
    count = next_count;
    next_count = tile.fetch(next_slot, cache, page_vecs);
    next_slot = lane_slot(number + 3);
    softmax.update();
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) softmax.scores[i] *= factors[i / 4][i % 2];
    softmax.rescale_and_round(acc);
#pragma unroll
    for (int i = 0; i < OCTETS; i += 2) {
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair)
        add_mma<Value>(acc[0] + 4 * pair, softmax.probs[i / 2], values[i][pair], values[i + 1][pair]);
    }
  }
  cp_async_wait<0>();
  store(softmax, acc[0], out, lse);
}
