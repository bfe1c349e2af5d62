// SPDX-License-Identifier: Apache-2.0
// Pipelined GQA prefill, for heads of 128 values. Bound by the tensor cores, and then by the card's power.
//
// A thread block takes 128 rows, which are tokens times the heads that share a KV head, and 128 keys at a time. One
// consumer warpgroup's wgmma runs while the other takes its softmax. The queries lie after the pipeline's stages.
// With mma it takes 64 keys at a time, and each consumer warp keeps the queries of its 16 rows in registers.
// The producers dequantize a quantized cache on its way into the stages.
//   queries, out [tokens, KV_HEADS, GROUP, 128]    cache [blocks, 2, KV_HEADS, PAGE_SIZE, entry]
#include <formats/kv.cuh>
#include <ops/attention/warp_softmax.cuh>
#include <runtime/cuda/pipeline.cuh>
#include <runtime/cuda/warp.cuh>

constexpr int TOKENS = 128 / GROUP;
constexpr int KEYS = WGMMA ? 128 : 64;
constexpr int HEAD_VECS = DIM / 8;
constexpr bool QUANTIZED = !is_same<Format, Plain>;
constexpr int PANEL_VECS = 8 * KEYS;
static_assert(STAGE_VECS == 2 * PANEL_VECS);  // stages hold keys and values by turns

// A row's index among all heads, counted from the first head of the tile's first token.
INLINE int head_of(u32 row) { return row / GROUP * KV_HEADS * GROUP + row % GROUP; }

// A producer warp's quarter of a stage's keys or values. Four lanes, 8 apart, share an entry, so a pass takes eight.
struct QuantizedEntries {
  using Part = EntryPart<4>;
  static constexpr int PASSES = KEYS / 32;
  static constexpr int PAGES = (8 * PASSES + PAGE_SIZE - 1) / PAGE_SIZE;
  Part parts[PASSES];
  float scales[PASSES];

  static INLINE u32 line() { return threadIdx.x / 32 * 8 * PASSES + threadIdx.x % 8; }
  static INLINE u32 quarter() { return threadIdx.x % 32 / 8; }

  // Past the end, the last page stands in.
  static INLINE void find(int (&pages)[PAGES], const int* blocks, u32 first, int end) {
#pragma unroll
    for (int i = 0; i < PAGES; ++i) pages[i] = blocks[min(first + line() + i * PAGE_SIZE, end - 1u) / PAGE_SIZE];
  }

  INLINE void read(const Vec* cache, const int (&pages)[PAGES], int page_vecs, u32 first) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u8* page = reinterpret_cast<const u8*>(cache + i64(pages[8 * pass / PAGE_SIZE]) * page_vecs);
      const i64 offset = i64((first + line()) % PAGE_SIZE) + 8 * pass % PAGE_SIZE;
      parts[pass].read(page, offset, quarter());
      scales[pass] = load_as<float>(scale_of(page, offset));
    }
  }

  // Slots past the `count` that are left hold stale values, and a NaN would survive a probability of zero.
  INLINE void write(Vec* stage, int count) const {
#pragma unroll
    for (int i = 0; i < PASSES * Part::RUNS; ++i) {
      const int pass = i / Part::RUNS;
      const u32 vec = Part::place(quarter(), i % Part::RUNS);
      stage[vec / 8 * PANEL_VECS + swizzled(line(), vec % 8) + 64 * pass] =
          parts[pass].dequantized(i % Part::RUNS, scales[pass]);
    }
    if (count >= KEYS) return;
    __syncwarp();
#pragma unroll 1
    for (int own = line(); own < line() + 8 * PASSES; own += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (own >= count) stage[i / 2 * PANEL_VECS + 8 * own + 2 * quarter() + i % 2] = Vec{};
    }
  }
};

// Values load while keys are dequantized, and the next keys while values are.
INLINE void dequantize_pages(Pipeline& pipeline, const Vec* cache, const int* blocks, int page_vecs, int end) {
  QuantizedEntries keys, values;
  int pages[QuantizedEntries::PAGES];
  QuantizedEntries::find(pages, blocks, 0, end);
  keys.read(cache, pages, page_vecs, 0);
#pragma unroll 1
  for (int first = 0, iteration = 0; first < end; first += KEYS, iteration += 2) {
    values.read(cache + KV_HEADS * Layout::PAGE_BYTES / 16, pages, page_vecs, first);
    QuantizedEntries::find(pages, blocks, first + KEYS, end);
    keys.write(pipeline.acquire(iteration), KEYS);  // A stale key's scores are masked.
    pipeline.publish_stores(iteration);
    keys.read(cache, pages, page_vecs, first + KEYS);
    values.write(pipeline.acquire(iteration + 1), end - first);
    pipeline.publish_stores(iteration + 1);
  }
}

// `cache` points at the KV head.
INLINE void produce(Pipeline& pipeline, const Vec* queries, const Vec* cache, const int* blocks, int page_vecs,
                    int tokens, int end) {
  constexpr int RUN = PAGE_SIZE < KEYS ? PAGE_SIZE : KEYS;
  const int line = threadIdx.x / HEAD_VECS;
  const int offset = threadIdx.x / 8 % 2 * PANEL_VECS + swizzled(line, threadIdx.x % 8);
#pragma unroll 4
  for (int row = 0; row < (WGMMA ? 128 : 0); row += 8)
    cp_async_or_zero(Pipeline::after_stages() + offset + 8 * row,
                     queries + head_of(row + line) * HEAD_VECS + threadIdx.x % HEAD_VECS,
                     row + line < tokens * GROUP);
  if constexpr (QUANTIZED) return dequantize_pages(pipeline, cache, blocks, page_vecs, end);
#pragma unroll 1
  for (u32 first = 0, iteration = 0; first < end; first += KEYS) {
    const Vec* runs[KEYS / RUN];
#pragma unroll
    for (int run = 0; run < KEYS / RUN; ++run)
      runs[run] = cache + i64(blocks[min(first + run * RUN, end - 1u) / PAGE_SIZE]) * page_vecs +
                  first % PAGE_SIZE * HEAD_VECS + threadIdx.x;
#pragma unroll
    for (int kind = 0; kind < 2; ++kind, ++iteration) {
      Vec* stage = pipeline.acquire(iteration) + offset;
      const auto source = [&](int key) {
        return runs[key / RUN] + (kind * KV_HEADS * PAGE_SIZE + key % RUN) * HEAD_VECS;
      };
      if (first + KEYS <= end) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 8) cp_async(stage + 8 * key, source(key));
      } else {  // slots past the end hold stale values, and a NaN would survive a probability of zero
#pragma unroll
        for (int key = 0; key < KEYS; key += 8)
          cp_async_or_zero(stage + 8 * key, source(key), key < end - int(first) - line);
      }
      pipeline.publish(iteration);
    }
  }
  pipeline.finish();
}

// `lengths` has the keys that each of a lane's two rows sees.
INLINE void attend(Pipeline& pipeline, WarpSoftmax<KEYS, 8, 4>& softmax, float (&acc)[1][64],
                   const int (&lengths)[2], int first_position, int end) {
#pragma unroll 1
  for (int tile = 0; tile * KEYS < end; ++tile) {
    softmax.score(pipeline.wait(2 * tile));
    pipeline.release(2 * tile);
    if (tile >= (first_position + 1) / KEYS) softmax.mask_after(lengths[0] - tile * KEYS, lengths[1] - tile * KEYS);
    softmax.update();
    softmax.rescale_and_round(acc);
    softmax.add_values(acc[0], pipeline.wait(2 * tile + 1));
    pipeline.release(2 * tile + 1);
  }
}

INLINE void attend(Pipeline& pipeline, OnlineSoftmax<KEYS>& softmax, float (&acc)[1][64],
                   const int (&lengths)[2], int first_position, int end) {
  const int count = (end + KEYS - 1) / KEYS;
  const Vec* queries = Pipeline::after_stages() + consumer_warpgroup() * 64 * 8;

  // A tile's keys are multiplied while the previous tile's values are.
  const auto attend_tile = [&](int tile, bool is_first, bool is_masked) {
    softmax.multiply_keys<2, 128>(queries, pipeline.wait(2 * tile));
    if (is_first) wgmma_wait<0>();
    else softmax.multiply_values(acc, pipeline.wait(2 * tile - 1)), wgmma_wait<1>();
    fence_registers(softmax.scores);
    pipeline.release(2 * tile);
    if (is_masked) softmax.mask_after(lengths[0] - tile * KEYS, lengths[1] - tile * KEYS);
    softmax.update();
    if (!is_first) wgmma_wait<0>(), pipeline.release(2 * tile - 1);
    softmax.rescale_and_round(acc);
  };
  attend_tile(0, true, true);
  int tile = 1;
#pragma unroll 1
  for (; tile < (first_position + 1) / KEYS; ++tile) attend_tile(tile, false, false);
#pragma unroll 1
  for (; tile < count; ++tile) attend_tile(tile, false, true);
  softmax.multiply_values(acc, pipeline.wait(2 * count - 1));
  wgmma_wait<0>();
  fence_registers(acc);
}

// With mma, a warp holds its queries by itself.
INLINE auto start_softmax(const Vec* queries, u32 first_row, const int (&lengths)[2], int end) {
  if constexpr (WGMMA) {
    return OnlineSoftmax<KEYS>();
  } else {
    WarpSoftmax<KEYS, 8, 4> softmax(0);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax.load_query(row, queries + head_of(first_row + 8 * row) * HEAD_VECS, lengths[row] <= end);
    return softmax;
  }
}

INLINE void consume(Pipeline& pipeline, const Vec* queries, u32* out, int first_position, int end) {
  const u32 first_row = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 + threadIdx.x % 32 / 4;
  const int lengths[] = {int(first_position + first_row / GROUP + 1),
                         int(first_position + (first_row + 8) / GROUP + 1)};
  auto softmax = start_softmax(queries, first_row, lengths, end);
  float acc[1][64];
#pragma unroll
  for (int i = 0; i < 64; ++i) acc[0][i] = 0;
  attend(pipeline, softmax, acc, lengths, first_position, end);

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float inverse = __fdividef(1, softmax.denominator(row));
    const float* sums = acc[0] + 2 * row;
    if (lengths[row] > end) continue;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      out[head_of(first_row + 8 * row) * 64 + threadIdx.x % 4 + 4 * i] =
          round_pair<Value>(sums[4 * i] * inverse, sums[4 * i + 1] * inverse);
  }
}

BOUNDED_KERNEL(THREADS) gqa_prefill_wgmma(const Vec* queries, u32* out, const Vec* cache, const int* plan,
                                          const int* lengths, const int* block_table, int page_vecs, int table_stride,
                                          int num_decodes, int num_chunks) {
  __shared__ Pipeline pipeline;
  // Late tiles see the most keys, so they start first.
  const int kv_head = blockIdx.x % KV_HEADS;
  const int tile = (gridDim.x - 1 - blockIdx.x) / KV_HEADS;
  pipeline.prepare();
  pdl_wait();

  // Each chunk's tiles start one later than its tokens alone would say, which leaves room for ragged ends.
  const int* prompts = plan + num_decodes * PLAN_WIDTH;
  const auto first_tile = [=](int index) {
    return (prompts[index * PLAN_WIDTH + FIRST] - num_decodes) / TOKENS + index;
  };
  const int index = warp_count(num_chunks - num_decodes, [=](int other) { return first_tile(other) <= tile; }) - 1;
  const int* chunk = prompts + index * PLAN_WIDTH;
  const int skipped = (tile - first_tile(index)) * TOKENS;
  const int length = lengths[num_decodes + index];
  if (skipped >= chunk[COUNT] || !length) return;  // padding has no length
  const int first_position = length - chunk[COUNT] + skipped;
  const int end = min(first_position + TOKENS, length);
  const i64 first_head = (i64(chunk[FIRST] + skipped) * KV_HEADS + kv_head) * GROUP;

  if (is_producer()) {
    keep_registers<QUANTIZED ? 104 : 56>();
    produce(pipeline, queries + first_head * HEAD_VECS, cache + kv_head * (Layout::PAGE_BYTES / 16),
         block_table + i64(chunk[REQUEST]) * table_stride, page_vecs, end - first_position, end);
  } else {
    keep_registers<QUANTIZED ? 200 : 224>();
    consume(pipeline, queries + first_head * HEAD_VECS, out + first_head * 64, first_position, end);
  }
}
