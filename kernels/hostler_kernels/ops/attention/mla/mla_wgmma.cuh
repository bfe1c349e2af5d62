// SPDX-License-Identifier: Apache-2.0
// The skeleton of pipelined MLA. A thread block takes ROWS query rows over `count` entries. Bound by shared memory.
//
// With WGMMA, it has 64 rows and the producers dequantize 64 entries at a time. Both consumer warpgroups score them all,
// and each accumulates half of the latent. The queries lie after the pipeline's stages.
//
// With mma, a stage has 32 entries and a consumer warpgroup 16 rows, whose queries stay in registers. Each of its warps
// scores a quarter of every panel, adds the other three's scores, and accumulates a quarter of the latent. With only 16
// rows dequantizing takes longer than multiplying, so the last warpgroup produces too, every other stage.
//   queries [rows, 576 or 512]    out [rows, splits, 512]    lse [rows, splits]
// A kernel's Tile says which rows and entries those are:
//   first_row(), has_row(row)    the rows, of which the last may be missing
//   query_vecs()                 the distance between the rows' queries
//   slot(key)                    an entry's slot in the cache
//   mask(softmax, left)          masks the scores that a row may not see, when `left` entries remain
#pragma once
#include <ops/attention/warp_softmax.cuh>
#include <runtime/cuda/warp.cuh>
#include <formats/mla.cuh>

constexpr int KEYS = WGMMA ? 64 : 32;
constexpr int PRODUCER_GROUPS = ROWS == 16 ? 2 : 1;
constexpr int PANEL_VECS = 8 * KEYS;
constexpr int PANELS = 8 + ROPE_PANELS;
constexpr int LINE_VECS = 8 * PANELS;
static_assert(STAGE_VECS == KEYS * LINE_VECS && STAGES == 2 && (WGMMA ? ROWS == 64 : ROWS == 16 || ROWS == 32));

// How the four warps of a consumer warpgroup add up their scores.
struct ScoreExchange {
  struct alignas(16) Four { float values[4]; } parts[4][KEYS / 8][32];
  MBarrier written, read;

  INLINE void add_others(float (&scores)[64], u32 iteration) {
    const int warp = threadIdx.x / 32 % 4;
    const int lane = threadIdx.x % 32;
    read.wait(~iteration % 2);
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i)
      parts[warp][i][lane] = {{scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]}};
    written.arrive_if(true);
    written.wait(iteration % 2);
#pragma unroll 1
    for (int other = (warp + 1) % 4; other != warp; other = (other + 1) % 4) {
#pragma unroll
      for (int i = 0; i < KEYS / 8; ++i) {
        const Four part = parts[other][i][lane];
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[4 * i + j] += part.values[j];
      }
    }
    read.arrive_if(true);
  }
};

// Only the code for mma calls this, so wgmma's leaves the room to its stages.
template <int GROUPS = ROWS / 16> INLINE ScoreExchange& score_exchange(int group) {
  __shared__ ScoreExchange exchanges[GROUPS];
  return exchanges[group];
}

INLINE void prepare(Pipeline& pipeline) {
  if constexpr (!WGMMA)
    if (threadIdx.x < ROWS / 16)
      score_exchange(threadIdx.x).written.prepare(128), score_exchange(threadIdx.x).read.prepare(128);
  pipeline.prepare(CONSUMER_WARPS / PRODUCER_GROUPS);
}

INLINE bool produces() { return is_producer() || (PRODUCER_GROUPS == 2 && consumer_warpgroup()); }

template <class Tile>
INLINE void produce(Pipeline& pipeline, const Vec* queries, const Vec* cache, Tile tile, int page_vecs, int count) {
  const int quarter = threadIdx.x % 32 / 8;
  constexpr int PASSES = KEYS / 32;
  const int first_line = (PRODUCER_GROUPS == 1 ? threadIdx.x : threadIdx.x % 128) / 32 * 8 * PASSES + threadIdx.x % 8;
  const auto in_line = [=](Vec* panels, int j) {
    return [=](int panel, u32 vec) {
      return panels + (vec / 8 * PANEL_VECS + swizzled(first_line, vec % 8)) + (panel * PANEL_VECS + 64 * j);
    };
  };
#pragma unroll
  for (int j = 0; j < (WGMMA ? PASSES : 0); ++j)
    EntryQuarter<Plain>{queries + (first_line + 8 * j) * tile.query_vecs(),
                        count > 0 && tile.has_row(first_line + 8 * j)}
        .write(quarter, in_line(Pipeline::after_stages(), j));
  // A lane has one entry in each pass over a tile, and looks up the next while it decodes this one.
  const auto key_of = [=](u32 pass) { return int(pass / PASSES * KEYS + pass % PASSES * 8 + first_line); };
  const u32 first_pass = PRODUCER_GROUPS == 1 ? 0 : threadIdx.x / 256;
  u32 slot = key_of(first_pass) < count ? tile.slot(key_of(first_pass)) : 0;
#pragma unroll 1
  for (u32 pass = first_pass; pass < (count + KEYS - 1) / KEYS * PASSES; pass += PRODUCER_GROUPS) {
    EntryQuarter<Format> entry;
    entry.read(cache + i64(slot / PAGE_SIZE) * page_vecs + slot % PAGE_SIZE * ENTRY_VECS, key_of(pass) < count,
               quarter);
    slot = tile.slot(min(key_of(pass + PRODUCER_GROUPS), count - 1));
    entry.write(quarter, in_line(pipeline.acquire(pass / PASSES), pass % PASSES));
    if (pass % PASSES == PASSES - 1) pipeline.publish_stores(pass / PASSES);
  }
  pipeline.finish();
}

// The first of the 16 rows of a consumer's warp. Its lanes have two each.
INLINE u32 warp_row() { return (WGMMA ? threadIdx.x % 128 / 32 : threadIdx.x / 256) * 16; }
INLINE int lane_row(int row) { return warp_row() + 8 * row + threadIdx.x % 32 / 4; }

// Normalizes and stores the sums, which are share number `share` of the latent.
template <int PARTS, class Softmax, class Tile>
INLINE void store(const Softmax& softmax, const float (&acc)[PARTS][64], int share, Output* out, float* lse, Tile tile) {
  struct alignas(2 * sizeof(Output)) Pair { Output values[2]; };
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const i64 result =
        (tile.first_row() + warp_row() + 8 * row + threadIdx.x % 32 / 4) * gridDim.z + blockIdx.z;
    const float denominator = softmax.denominator(row);
    const float inverse = __fdividef(1, denominator);
    if (!tile.has_row(lane_row(row))) continue;
    if (lse && !share && threadIdx.x % 4 == 0) lse[result] = softmax.row_max[row] + log2f(denominator);
    Pair* pairs = reinterpret_cast<Pair*>(out + result * 512 + 128 * PARTS * share) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 16 * PARTS; ++i) {
      Pair pair;
#pragma unroll
      for (int j = 0; j < 2; ++j) round_to(pair.values[j], acc[i / 16][i % 16 * 4 + 2 * row + j] * inverse);
      pairs[4 * i] = pair;
    }
  }
}

template <class Tile>
INLINE void consume_by_warp(Pipeline& pipeline, const Vec* queries, Output* out, float* lse, Tile tile, int count) {
  const int quarter = threadIdx.x / 32 % 4;
  ScoreExchange& exchange = score_exchange(warp_row() / 16);
  WarpSoftmax<KEYS, PANELS, 1> softmax(2 * quarter);
#pragma unroll
  for (int row = 0; row < 2; ++row)
    softmax.load_query(row, queries + lane_row(row) * tile.query_vecs(), count > 0 && tile.has_row(lane_row(row)));
  float acc[1][64] = {};
#pragma unroll 1
  for (int iteration = 0, left = count; left > 0; ++iteration, left -= KEYS) {
    const Vec* entries = pipeline.wait(iteration);
    softmax.score(entries);
    exchange.add_others(softmax.scores, iteration);
    tile.mask(softmax, left);
    softmax.update();
    softmax.rescale_and_round(acc);
    softmax.add_values(acc[0], entries + quarter * 2 * PANEL_VECS);
    pipeline.release(iteration);
  }
  store(softmax, acc, quarter, out, lse, tile);
}

template <class Tile> INLINE void consume_by_warpgroup(Pipeline& pipeline, Output* out, float* lse, Tile tile, int count) {
  const int group = consumer_warpgroup();
  OnlineSoftmax<64> softmax;
  float acc[2][64];
#pragma unroll
  for (int i = 0; i < 128; ++i) acc[i / 64][i % 64] = 0;
#pragma unroll 1
  for (int iteration = 0, left = count; left > 0; ++iteration, left -= KEYS) {
    const Vec* entries = pipeline.wait(iteration);
    softmax.multiply_keys<PANELS, ROWS>(Pipeline::after_stages(), entries);
    wgmma_wait<0>();
    fence_registers(softmax.scores);
    tile.mask(softmax, left);
    softmax.update();
    softmax.rescale_and_round(acc);
    softmax.multiply_values(acc, entries + group * 4 * PANEL_VECS);
    wgmma_wait<0>();
    fence_registers(acc);
    pipeline.release(iteration);
  }
  store(softmax, acc, group, out, lse, tile);
}

template <class Tile>
INLINE void consume(Pipeline& pipeline, const Vec* queries, Output* out, float* lse, Tile tile, int count) {
  if constexpr (WGMMA) consume_by_warpgroup(pipeline, out, lse, tile, count);
  else consume_by_warp(pipeline, queries, out, lse, tile, count);
}
