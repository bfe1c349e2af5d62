// SPDX-License-Identifier: Apache-2.0
// Carries a head's state through a prompt's tiles, on a grid of [parts of the value columns, heads, prompts].
// Bound by the latency of one tile's chain of products.
//
// The one consumer warpgroup keeps 64 value columns of the state in registers, transposed, so that each product
// takes the one before it as its left side. A lane's two rows are neighbouring columns, which share a word.
//   inputs [tokens, WIDTH]    states [rows, HEADS, KEY_DIM, VALUE_DIM]    out [tokens, HEADS, VALUE_DIM]
#include <ops/gated_delta/tile_record.cuh>

constexpr int COLUMNS = 64;  // of a thread block
static_assert(CONSUMER_WARPS == 4);

struct Stage {
  Vec keys[2 * PANEL_VECS], queries[2 * PANEL_VECS], values[PANEL_VECS];
  TileRecord record;
};
static_assert(sizeof(Stage) <= 16 * STAGE_VECS);

struct alignas(8) FloatPair { float values[2]; };

INLINE void load_tile(Stage& stage, const Value* inputs, const TileRecord& record, const TileWalk& walk) {
  const int head = blockIdx.y;
  const int key_head = head / (HEADS / KEY_HEADS);
  copy_tokens(stage.keys, inputs, (KEY_HEADS + key_head) * KEY_DIM, walk);
  copy_tokens(stage.queries, inputs, key_head * KEY_DIM, walk);
  if (threadIdx.x % 16 < 8)  // These threads copy the first panel.
    copy_tokens(stage.values, inputs, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + blockIdx.x * COLUMNS, walk);
#pragma unroll
  for (int i = threadIdx.x, round = 0; round < PANEL_VECS / PRODUCER_THREADS; i += PRODUCER_THREADS, ++round) {
    cp_async(stage.record.inverse + swizzled(i % TILE, i / TILE), record.inverse + i);
    cp_async(stage.record.attention + swizzled(i % TILE, i / TILE), record.attention + i);
  }
  if (threadIdx.x < FACTORS * TILE / 4)
    cp_async(reinterpret_cast<Vec*>(stage.record.factors) + threadIdx.x,
             reinterpret_cast<const Vec*>(record.factors) + threadIdx.x);
}

// The first of the lane's two columns, among the thread block's.
INLINE u32 lane_column() { return (threadIdx.x - PRODUCER_THREADS) / 4 * 2; }
// What sum number `index` of a product stands for: a token, or a row of the state. Its column is index / 2 % 2.
INLINE u32 place_of(int index) { return index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2; }

INLINE float factor(const Stage& stage, int kind, int index) {
  const FloatPair* pairs = reinterpret_cast<const FloatPair*>(stage.record.factors[kind]);
  return pairs[index / 4 * 4 + threadIdx.x % 4].values[index % 2];
}

// Rounds sums into the left side of the next product.
template <int STEPS> INLINE void round_sums(u32 (&left)[STEPS][4], const float (&sums)[64]) {
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) left[i / 4][i % 4] = round_pair<Value>(sums[2 * i], sums[2 * i + 1]);
  fence_registers(left);
}

// Starts to add `left` times the panels to `sums`. They have a line for each result, or if TRANSPOSED for each term.
template <int RESULTS, bool TRANSPOSED, int STEPS>
INLINE void multiply(float (&sums)[64], const u32 (&left)[STEPS][4], const Vec* panels) {
  const i64 right = smem_descriptor<TRANSPOSED ? PANEL_VECS : 1>(panels);
  fence_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    wgmma_rs<Value, RESULTS, TRANSPOSED>(sums, left[step],
                                         right + (TRANSPOSED ? step * 16 * 8 : step / 4 * PANEL_VECS + step % 4 * 2));
  wgmma_commit();
}

// Advances the state, and gives the tokens' results.
INLINE void run_tile(float (&state)[64], float (&results)[64], const Stage& stage) {
  u32 rounded_state[8][4], left[4][4], left_at_end[4][4];
  float errors[64] = {}, updates[64] = {};
  round_sums(rounded_state, state);
  multiply<TILE, false>(errors, rounded_state, stage.keys);
  multiply<TILE, false>(results, rounded_state, stage.queries);
  const float decay = stage.record.factors[STATE_AT_END][0];
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] *= decay;

  wgmma_wait<1>();
  fence_registers(errors);
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) {
    const Vec& vec = stage.values[swizzled(place_of(i % 2), lane_column() / 8) + i / 4 * 64];
    const float value = to_float(Value{u16(vec.words[lane_column() / 2 % 4] >> i / 2 % 2 * 16)});
    errors[i] = (value - errors[i] * factor(stage, AT_KEY, i)) * factor(stage, BETA, i);
  }
  round_sums(left, errors);
  multiply<TILE, true>(updates, left, stage.record.inverse);

  wgmma_wait<1>();
  fence_registers(results);
  fence_registers(rounded_state);
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) results[i] *= factor(stage, AT_QUERY, i);

  wgmma_wait<0>();
  fence_registers(updates);
  fence_registers(left);
  round_sums(left, updates);
  multiply<TILE, false>(results, left, stage.record.attention);
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) updates[i] *= factor(stage, UPDATE_AT_END, i);
  round_sums(left_at_end, updates);
  multiply<KEY_DIM, true>(state, left_at_end, stage.keys);
  wgmma_wait<0>();
  fence_registers(state);
  fence_registers(results);
}

INLINE void consume(Pipeline& pipeline, TileWalk walk, int request, float* states, u32* out, int state_stride,
                    int last_row) {
  const int column = blockIdx.x * COLUMNS + lane_column();
  const auto pair_of = [=](int row, int index) {
    return reinterpret_cast<FloatPair*>(states + i64(row) * state_stride + blockIdx.y * KEY_DIM * VALUE_DIM + column) +
           place_of(index) * (VALUE_DIM / 2);
  };
  float state[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    if (i / 2 % 2) continue;
    const FloatPair pair = request < 0 ? FloatPair{} : *pair_of(request, i);
    state[i] = pair.values[0], state[i + 2] = pair.values[1];
  }
#pragma unroll 1
  for (u32 iteration = 0; walk.has_segment(); walk.next_segment()) {
#pragma unroll 1
    for (; walk.start < walk.end; walk.start += TILE, ++iteration) {
      float results[64] = {};
      run_tile(state, results, *reinterpret_cast<const Stage*>(pipeline.wait(iteration)));
      pipeline.release(iteration);
      u32* words = out + ((i64(walk.start + place_of(0)) * HEADS + blockIdx.y) * VALUE_DIM + column) / 2;
      const int left = walk.end - walk.start - place_of(0);
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const int token = i / 4 * 8 + i % 2;
        if (i / 2 % 2 == 0 && token < left)
          words[token * HEADS * VALUE_DIM / 2] = round_pair<Value>(results[i], results[i + 2]);
      }
    }
    const int row = walk.end < walk.prompt_end ? last_row - walk.save : request;
#pragma unroll
    for (int i = 0; i < 64; ++i)
      if (i / 2 % 2 == 0 && request >= 0) *pair_of(row, i) = {{state[i], state[i + 2]}};
  }
}

BOUNDED_KERNEL(THREADS) gated_delta_scan(const Value* inputs, float* states, const int* prompts, const int* save_ends,
                                         const TileRecord* records, u32* out, int state_stride, int last_row) {
  __shared__ Pipeline pipeline;
  pipeline.prepare();
  pdl_wait();
  const int* chunk = prompts + blockIdx.z * PLAN_WIDTH;
  TileWalk walk(chunk, save_ends);
  if (is_producer()) {
#pragma unroll 1
    for (u32 iteration = 0; walk.has_segment(); walk.next_segment()) {
#pragma unroll 1
      for (; walk.start < walk.end; walk.start += TILE, ++iteration) {
        Stage& stage = *reinterpret_cast<Stage*>(pipeline.acquire(iteration));
        load_tile(stage, inputs, records[walk.record(blockIdx.y)], walk);
        pipeline.publish(iteration);
      }
    }
    pipeline.finish();
  } else {
    consume(pipeline, walk, chunk[REQUEST], states, out, state_stride, last_row);
  }
}
