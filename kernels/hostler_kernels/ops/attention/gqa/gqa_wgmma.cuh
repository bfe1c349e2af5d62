// SPDX-License-Identifier: Apache-2.0
// The skeleton of pipelined GQA prefill, for heads of 64 to 512 values. Bound by the tensor cores and the card's
// power, and with heads of 64 by the exponentials.
//
// A job is one KV head of one tile of queries, whose rows are tokens times the heads that share it. It meets KEYS keys
// at a time, and the stages hold keys and values by turns. The grid is persistent, so the producers load a job's first
// keys while the consumers end the job before. One consumer warpgroup's wgmma runs while another takes its softmax.
// The queries lie after the stages. With mma, each consumer warp keeps those of its 16 rows in registers.
//   queries, out [tokens, KV_HEADS, GROUP, DIM]    cache [blocks, 2, KV_HEADS, PAGE_SIZE, entry]    sinks [heads]
// A kernel's Keys say what a tile attends to:
//   tile, count              the QueryTile and the number of its keys, which is 0 if there is nothing to do
//   RUN, run(key)            where the RUN keys from that one on lie
//   slot(key)                where one key lies. For one that is not written, or is past the end, another stands in
//   clear_from(), clear_to() the passes of KEYS keys that need no mask. Without MASKS_START they begin at 0
//   mask(pass, row)          the Mask of that pass's scores, for the lane whose first row that is
#pragma once
#include <formats/kv.cuh>
#include <ops/attention/gqa/query_tile.cuh>
#include <ops/attention/warp_softmax.cuh>

// A warpgroup's registers hold 256 sums of a row, so with larger heads both score the same rows, and take a share each.
constexpr int SHARE = DIM < 256 ? DIM : 256;
constexpr int ROWS = 16 * CONSUMER_WARPS * SHARE / DIM;
constexpr int HEAD_VECS = DIM / 8;
constexpr int PANELS = DIM / 64;
constexpr int PANEL_VECS = 8 * KEYS;
constexpr int WARP_KEYS = KEYS / 4;  // of a stage, that one producer warp loads
constexpr int WIDTH = DIM < 128 ? DIM : 128;  // of one product with the values
// Where a softmax takes about as long as the products, the warpgroups take turns to start theirs.
constexpr bool TAKES_TURNS = DIM <= 128;
constexpr bool QUANTIZED = !is_same<Format, Plain>;
static_assert(STAGE_VECS == PANELS * PANEL_VECS && TOKENS == ROWS / GROUP);

// Keys in neighbouring slots of one page. Only the first `count` are written.
struct Run {
  u32 block, offset;
  int count;
};

struct Barriers {
  Pipeline pipeline;
  MBarrier queries_read[QUERY_BUFFERS];
  MBarrier turns[CONSUMER_WARPS / 4];
};

// How many stages and jobs have gone by in a thread block.
struct Progress {
  u32 iteration, jobs;

  INLINE Vec* queries() const { return Pipeline::after_stages() + jobs % QUERY_BUFFERS * ROWS * HEAD_VECS; }
};

// A row's index among all heads, counted from the first head of the tile's first token.
INLINE int head_of(u32 row) { return row / GROUP * KV_HEADS * GROUP + row % GROUP; }

// Four lanes, 8 apart, share an entry, so a warp takes eight in a round. A stage's codes load while the stage before it
// is dequantized. With large heads the registers hold only one stage's, so a round loads once it has been emptied.
template <class Keys>
INLINE void dequantize_entries(Pipeline& pipeline, u32 iteration, const Keys& keys, const Vec* cache, int page_vecs) {
  using Part = EntryPart<4>;
  constexpr int ROUNDS = WARP_KEYS / 8;
  constexpr int SETS = DIM <= 128 ? 2 : 1;
  const u32 line = threadIdx.x / 32 * WARP_KEYS + threadIdx.x % 8;
  const u32 quarter = threadIdx.x % 32 / 8;
  Part parts[SETS][ROUNDS];
  float scales[SETS][ROUNDS];
  u32 slots[ROUNDS];
  // Kind 0 is the keys. After the values, it looks up the slot of the key that the pass at `next` has in this place.
  const auto read = [&](int round, int kind, int next) {
    const u8* page = reinterpret_cast<const u8*>(cache + i64(slots[round] / PAGE_SIZE) * page_vecs) +
                     kind * KV_HEADS * Layout::PAGE_BYTES;
    parts[kind % SETS][round].read(page, slots[round] % PAGE_SIZE, quarter);
    scales[kind % SETS][round] = load_as<float>(scale_of(page, slots[round] % PAGE_SIZE));
    if (kind) slots[round] = keys.slot(next + line + 8 * round);
  };
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) slots[round] = keys.slot(line + 8 * round), read(round, 0, 0);
#pragma unroll 1
  for (int next = KEYS; next < keys.count + KEYS; next += KEYS) {
#pragma unroll
    for (int kind = 0; kind < 2; ++kind, ++iteration) {
#pragma unroll
      for (int round = 0; round < (SETS == 2 ? ROUNDS : 0); ++round) read(round, 1 - kind, next);
      Vec* stage = pipeline.acquire(iteration);
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
        for (int run = 0; run < Part::RUNS; ++run) {
          const u32 vec = Part::place(quarter, run);
          stage[vec / 8 * PANEL_VECS + swizzled(line, vec % 8) + 64 * round] =
              parts[kind % SETS][round].dequantized(run, scales[kind % SETS][round]);
        }
        if constexpr (SETS == 1) read(round, 1 - kind, next);
      }
      pipeline.publish_stores(iteration);
    }
  }
}

template <class Keys>
INLINE void copy_entries(Pipeline& pipeline, u32 iteration, const Keys& keys, const Vec* cache, int page_vecs) {
  constexpr int AT_ONCE = (32 + HEAD_VECS - 1) / HEAD_VECS;  // keys
  constexpr int COPIES = (HEAD_VECS + 31) / 32;  // that a lane makes for each
  static_assert(Keys::RUN % AT_ONCE == 0);
  const u32 line = threadIdx.x % 32 / HEAD_VECS;
  const u32 vec = threadIdx.x % 32 % HEAD_VECS;
  const u32 start = vec / 8 * PANEL_VECS + 8 * (threadIdx.x / 32 * WARP_KEYS + line);
#pragma unroll 1
  for (int first = 0; first < keys.count; first += KEYS) {
    Run runs[WARP_KEYS / Keys::RUN];
#pragma unroll
    for (int i = 0; i < WARP_KEYS / Keys::RUN; ++i)
      runs[i] = keys.run(first + threadIdx.x / 32 * WARP_KEYS + i * Keys::RUN);
#pragma unroll
    for (int kind = 0; kind < 2; ++kind, ++iteration) {
      Vec* stage = pipeline.acquire(iteration) + start;
#pragma unroll
      for (int i = 0; i < WARP_KEYS / Keys::RUN; ++i) {
        const Vec* source = cache + i64(runs[i].block) * page_vecs + (runs[i].offset * HEAD_VECS + threadIdx.x % 32) +
                            kind * KV_HEADS * PAGE_SIZE * HEAD_VECS;
        const auto copy_run = [&](bool is_whole) {
#pragma unroll
          for (int j = 0; j < Keys::RUN / AT_ONCE * COPIES; ++j) {
            const int key = j / COPIES * AT_ONCE;
            const int own = i * Keys::RUN + key;
            Vec* target = stage + (vec % 8 ^ line ^ own % 8) + 8 * own + j % COPIES * 4 * PANEL_VECS;
            if (is_whole) cp_async(target, source + 32 * j);
            else cp_async_or_zero(target, source + 32 * j, key < runs[i].count - int(line));
          }
        };
        // The slots past a run's count hold stale values, and a NaN would survive a probability of zero.
        if (runs[i].count >= Keys::RUN) copy_run(true);
        else copy_run(false);
      }
      pipeline.publish(iteration);
    }
  }
}

// The queries are published with the first keys.
INLINE void copy_queries(Barriers& barriers, Progress progress, const Vec* queries, int tokens) {
  const u32 vec = threadIdx.x % HEAD_VECS;
  barriers.queries_read[progress.jobs % QUERY_BUFFERS].wait(~(progress.jobs / QUERY_BUFFERS) % 2);
  Vec* panel = progress.queries() + vec / 8 * 8 * ROWS;
#pragma unroll 2
  for (int row = threadIdx.x / HEAD_VECS; row < ROWS; row += PRODUCER_THREADS / HEAD_VECS)
    cp_async_or_zero(panel + swizzled(row, vec % 8), queries + head_of(row) * HEAD_VECS + vec, row < tokens * GROUP);
}

// The first of a consumer lane's two rows, which lie 8 apart.
INLINE u32 lane_row() { return (threadIdx.x - PRODUCER_THREADS) / 32 * 16 % ROWS + threadIdx.x % 32 / 4; }
INLINE int own_share() { return SHARE < DIM ? consumer_warpgroup() : 0; }

using Sums = float[SHARE / WIDTH][64];

template <class Keys>
INLINE void attend(Barriers& barriers, Progress progress, WarpSoftmax<KEYS, DIM / 16, 4>& softmax, Sums& acc,
                   const Keys& keys) {
  Pipeline& pipeline = barriers.pipeline;
#pragma unroll 1
  for (int pass = 0; pass * KEYS < keys.count; ++pass) {
    const u32 iteration = progress.iteration + 2 * pass;
    softmax.score(pipeline.wait(iteration));
    pipeline.release(iteration);
    if (pass < keys.clear_from() || pass >= keys.clear_to()) keys.mask(pass, lane_row()).apply(softmax);
    softmax.update();
    softmax.rescale_and_round<WIDTH>(acc);
    const Vec* values = pipeline.wait(iteration + 1);
#pragma unroll
    for (int part = 0; part < SHARE / WIDTH; ++part)
      softmax.add_values<WIDTH>(acc[part], values + 2 * part * PANEL_VECS);
    pipeline.release(iteration + 1);
  }
}

template <class Keys>
INLINE void attend(Barriers& barriers, Progress progress, OnlineSoftmax<KEYS>& softmax, Sums& acc, const Keys& keys) {
  Pipeline& pipeline = barriers.pipeline;
  const int passes = (keys.count + KEYS - 1) / KEYS;
  const int group = consumer_warpgroup();
  const Vec* queries = progress.queries() + group * 64 % ROWS * 8;
  const int first_value = own_share() * SHARE / 64 * PANEL_VECS;

  // A pass's keys are multiplied while the previous pass's values are.
  const auto take = [&](int pass, bool is_first, bool is_masked) {
    const u32 iteration = progress.iteration + 2 * pass;
    const auto mask = keys.mask(pass, lane_row());
    const Vec* stage = pipeline.wait(iteration);
    if constexpr (TAKES_TURNS) barriers.turns[group].wait((iteration / 2 + !group) % 2);
    softmax.multiply_keys<PANELS, ROWS>(queries, stage);
    if (!is_first) softmax.multiply_values<WIDTH>(acc, pipeline.wait(iteration - 1) + first_value);
    if constexpr (TAKES_TURNS) barriers.turns[(group + 1) % (CONSUMER_WARPS / 4)].arrive_if(threadIdx.x % 32 == 0);
    if (is_first) wgmma_wait<0>();
    else wgmma_wait<1>();
    fence_registers(softmax.scores);
    pipeline.release(iteration);
    if (is_masked) mask.apply(softmax);
    softmax.update();
    if (!is_first) wgmma_wait<0>(), pipeline.release(iteration - 1);
    softmax.rescale_and_round<WIDTH>(acc);
  };
  take(0, true, true);
  int pass = 1;
  if constexpr (Keys::MASKS_START) {
#pragma unroll 1
    for (; pass < min(keys.clear_from(), passes); ++pass) take(pass, false, true);
  }
#pragma unroll 1
  for (; pass < keys.clear_to(); ++pass) take(pass, false, false);
#pragma unroll 1
  for (; pass < passes; ++pass) take(pass, false, true);
  barriers.queries_read[progress.jobs % QUERY_BUFFERS].arrive_if(threadIdx.x % 32 == 0);
  const u32 last = progress.iteration + 2 * passes - 1;
  softmax.multiply_values<WIDTH>(acc, pipeline.wait(last) + first_value);
  wgmma_wait<0>();
  fence_registers(acc);
  pipeline.release(last);
}

// With mma, a warp holds its queries by itself.
INLINE auto start_softmax(const Vec* queries, int rows) {
  if constexpr (!WGMMA) {
    WarpSoftmax<KEYS, DIM / 16, 4> softmax(0);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax.load_query(row, queries + head_of(lane_row() + 8 * row) * HEAD_VECS, lane_row() + 8 * row < rows);
    return softmax;
  } else {
    return OnlineSoftmax<KEYS>();
  }
}

// Two lanes trade words, so that each store of a row fills a sector of 32 bytes.
INLINE void store_row(u32* out, const Sums& acc, int row, float inverse, bool exists) {
  struct alignas(8) Pair { u32 words[2]; };
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < SHARE / 16; ++i) {
    const float* sums = acc[i / 8] + i % 8 * 8 + 2 * row;
    const u32 low = round_pair<Value>(sums[0] * inverse, sums[1] * inverse);
    const u32 high = round_pair<Value>(sums[4] * inverse, sums[5] * inverse);
    const u32 other = __shfl_xor_sync(0xFFFFFFFF, is_odd ? low : high, 1);
    Pair* pairs = reinterpret_cast<Pair*>(out) + 2 * is_odd + threadIdx.x % 4 / 2;
    if (exists) pairs[4 * i] = {{is_odd ? other : low, is_odd ? high : other}};
  }
}

// `sinks` is at the job's KV head.
template <class Keys>
INLINE void consume(Barriers& barriers, Progress progress, const Keys& keys, const Vec* queries, u32* out,
                    const float* sinks, u32 first_head) {
  const int rows = keys.tile.tokens() * GROUP;
  auto softmax = start_softmax(queries + i64(first_head) * HEAD_VECS, rows);
  if (sinks) softmax.start_from_sinks(sinks[lane_row() % GROUP], sinks[(lane_row() + 8) % GROUP]);
  Sums acc;
#pragma unroll
  for (int i = 0; i < 64 * SHARE / WIDTH; ++i) acc[i / 64][i % 64] = 0;
  attend(barriers, progress, softmax, acc, keys);
#pragma unroll
  for (int row = 0; row < 2; ++row)
    store_row(out + i64(first_head + head_of(lane_row() + 8 * row)) * (DIM / 2) + own_share() * SHARE / 2, acc, row,
              __fdividef(1, softmax.denominator(row)), lane_row() + 8 * row < rows);
}

// Late tiles see the most keys, so they start first. Every other round deals them backwards, which evens the shares.
template <class Find, class Work> INLINE void for_each_job(int num_tiles, Find find, Work work) {
  Progress progress = {0, 0};
#pragma unroll 1
  for (u32 round = 0;; ++round) {
    const int place = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const int job = num_tiles * KV_HEADS - 1 - place;
    if (job < 0) break;
    const auto keys = find(u32(job) / KV_HEADS);
    if (!keys.count) continue;
    const int kv_head = u32(job) % KV_HEADS;
    work(progress, keys, kv_head, (keys.tile.first_token * KV_HEADS + kv_head) * GROUP);
    progress = {progress.iteration + (keys.count + KEYS - 1) / KEYS * 2, progress.jobs + 1};
  }
}

// `find` gives the Keys of a tile.
template <class Keys, class Find>
INLINE void attend_tiles(const Vec* queries, u32* out, const Vec* cache, const float* sinks, int page_vecs,
                         int num_tiles, Find find) {
  __shared__ Barriers barriers;
  if (threadIdx.x < QUERY_BUFFERS) barriers.queries_read[threadIdx.x].prepare(CONSUMER_WARPS);
  if (threadIdx.x < CONSUMER_WARPS / 4) barriers.turns[threadIdx.x].prepare(4);
  barriers.pipeline.prepare();
  pdl_wait();

  if (is_producer()) {
    if constexpr (WGMMA) setmaxnreg_dec<PRODUCER_REGISTERS>();
    for_each_job(num_tiles, find, [=](Progress progress, const Keys& keys, int kv_head, u32 first_head) {
      if constexpr (WGMMA) copy_queries(barriers, progress, queries + i64(first_head) * HEAD_VECS, keys.tile.tokens());
      const Vec* pages = cache + kv_head * (Layout::PAGE_BYTES / 16);
      if constexpr (QUANTIZED) dequantize_entries(barriers.pipeline, progress.iteration, keys, pages, page_vecs);
      else copy_entries(barriers.pipeline, progress.iteration, keys, pages, page_vecs);
    });
    barriers.pipeline.finish();
  } else {
    constexpr int TOTAL = 65536 / THREADS / 8 * 8 * (THREADS / 128);  // for one thread of each warpgroup
    if constexpr (WGMMA) setmaxnreg_inc<(TOTAL - PRODUCER_REGISTERS) / (CONSUMER_WARPS / 4) / 8 * 8>();
    for_each_job(num_tiles, find, [=](Progress progress, const Keys& keys, int kv_head, u32 first_head) {
      consume(barriers, progress, keys, queries, out, sinks ? sinks + kv_head * GROUP : nullptr, first_head);
    });
  }
}
