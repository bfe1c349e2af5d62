// SPDX-License-Identifier: Apache-2.0
// The part of the chunked delta rule that needs no state, on a grid of [key heads, tiles, prompts].
// Bound by the inverses' multiply-adds.
//
// A warpgroup multiplies a tile's keys with its keys and its queries, once for all the heads that share them. Then one
// warp for each of those heads inverts 1 + coupling, by forward substitution in float32. A lane has two of its columns.
#include <ops/gated_delta/tile_record.cuh>

constexpr int SHARING = HEADS / KEY_HEADS;
constexpr int COUPLING_STRIDE = TILE + 4;  // spreads the banks
// A token with this log of a decay leaves nothing of the state. Stronger ones would cost the sums their last bits.
constexpr float STRONGEST_DECAY = -20;
static_assert(THREADS == 128 && SHARING <= 4 && 4 * STAGE_VECS >= SHARING * TILE * COUPLING_STRIDE);

struct Gates {
  float query_scales[TILE], key_scales[TILE];
  float log_decays[SHARING][TILE];  // in base 2, since the tile's start
  float betas[SHARING][TILE];
};

// `panels` has a tile's queries or its keys.
INLINE float inverse_norm(const Vec* panels, u32 token) {
  float sum = 1e-6f;
#pragma unroll 4
  for (int i = 0; i < 16; ++i) {
    const Vec vec = panels[i / 8 * PANEL_VECS + swizzled(token, i % 8)];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float value = to_float(Value{u16(vec.words[j / 2] >> j % 2 * 16)});
      sum += value * value;
    }
  }
  return rsqrtf(sum);
}

// A warp reads one head's gates, two tokens in a lane.
INLINE void read_gates(float* log_decays, float* betas, const Value* inputs, const TileWalk& walk, int head, float rate,
                       float time_bias) {
  const int lane = threadIdx.x % 32;
  float own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = walk.start + 2 * lane + i;
    const Value* gates = inputs + i64(min(token, walk.end - 1) + 1) * WIDTH - 2 * HEADS + head;
    const float decay = fmaxf(log_decay(rate, to_float(gates[HEADS]) + time_bias), STRONGEST_DECAY) * 1.44269504f;
    own[i] = token < walk.end ? decay : 0;
    betas[2 * lane + i] = token < walk.end ? 1 / (1 + __expf(-to_float(gates[0]))) : 0;
  }
  float before = 0, total = own[0] + own[1];
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const float others = __shfl_xor_sync(0xFFFFFFFF, total, bit);
    before += lane & bit ? others : 0;
    total += others;
  }
  log_decays[2 * lane] = before + own[0];
  log_decays[2 * lane + 1] = before + own[0] + own[1];
}

// Stores one head's attention, and its coupling as [earlier token, later token].
INLINE void weigh_pairs(TileRecord& record, float* coupling, const Gates& gates, int head, const float (&query_key)[64],
                        const float (&key_key)[64]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int later = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
    const float since_start = gates.log_decays[head][later];
    const float query_scale = gates.query_scales[later];
    const float key_scale = gates.key_scales[later] * gates.betas[head][later];
#pragma unroll
    for (int vec = 0; vec < 8; ++vec) {
      float pair[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int earlier = 8 * vec + threadIdx.x % 4 * 2 + i;
        const float decay = exp2_approx(since_start - gates.log_decays[head][earlier]) * gates.key_scales[earlier];
        const float weight = earlier <= later ? decay : 0;
        pair[i] = query_key[4 * vec + 2 * row + i] * weight * query_scale;
        coupling[earlier * COUPLING_STRIDE + later] = key_key[4 * vec + 2 * row + i] * weight * key_scale;
      }
      record.attention[vec * TILE + later].words[threadIdx.x % 4] = round_pair<Value>(pair[0], pair[1]);
    }
  }
}

INLINE void store_factors(TileRecord& record, const Gates& gates, int head) {
  const float whole = gates.log_decays[head][TILE - 1];
  for (int token = threadIdx.x % 32; token < TILE; token += 32) {
    const float so_far = gates.log_decays[head][token];
    record.factors[AT_KEY][token] = gates.key_scales[token] * exp2_approx(so_far);
    record.factors[BETA][token] = gates.betas[head][token];
    record.factors[AT_QUERY][token] = gates.query_scales[token] * exp2_approx(so_far);
    record.factors[UPDATE_AT_END][token] = gates.key_scales[token] * exp2_approx(whole - so_far);
    record.factors[STATE_AT_END][token] = exp2_approx(whole);
  }
}

constexpr int HALF = TILE / 2;
using HalfColumn = float[HALF];

// Subtracts from the rows of each column, from FIRST_ROW on, their weights times what is `known` of that column.
template <int FIRST_ROW, int COUNT>
INLINE void eliminate(HalfColumn (&columns)[COUNT], const float (&known)[COUNT], const float* weights) {
  struct alignas(16) Four { float values[4]; } four;
#pragma unroll
  for (int row = FIRST_ROW; row < HALF; ++row) {
    if (row == FIRST_ROW || row % 4 == 0) four = reinterpret_cast<const Four*>(weights)[row / 4];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) columns[i][row] -= four.values[row % 4] * known[i];
  }
}

// Forward substitution, with a quarter of the coupling that lies on its diagonal.
template <int COUNT, int ROW = 0> INLINE void substitute(HalfColumn (&columns)[COUNT], const float* coupling) {
  float known[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) known[i] = columns[i][ROW];
  eliminate<ROW + 1>(columns, known, coupling + ROW * COUPLING_STRIDE);
  if constexpr (ROW + 2 < HALF) substitute<COUNT, ROW + 1>(columns, coupling);
}

INLINE void store_half(Vec* line, const HalfColumn& column) {
#pragma unroll
  for (int i = 0; i < HALF / 8; ++i) {
    Vec vec;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      vec.words[word] = round_pair<Value>(column[8 * i + 2 * word], column[8 * i + 2 * word + 1]);
    line[i * TILE] = vec;
  }
}

// A lane has column `lane`, and column HALF + `lane`, whose upper half is zero.
INLINE void invert(TileRecord& record, float* coupling) {
  const int lane = threadIdx.x % 32;
  HalfColumn upper[1], lower[2];
#pragma unroll
  for (int row = 0; row < HALF; ++row) upper[0][row] = row == lane;
  substitute(upper, coupling);
  store_half(record.inverse + lane, upper[0]);
  store_half(record.inverse + HALF + lane, {});

  // The upper halves replace the quarter that they have used, so that the next loop need not be unrolled.
  __syncwarp();
#pragma unroll
  for (int row = 0; row < HALF; ++row) coupling[row * COUPLING_STRIDE + lane] = upper[0][row], upper[0][row] = 0;
#pragma unroll 4
  for (int row = 0; row < HALF; ++row)
    eliminate<0>(upper, {coupling[row * COUPLING_STRIDE + lane]}, coupling + row * COUPLING_STRIDE + HALF);
#pragma unroll
  for (int row = 0; row < HALF; ++row) lower[0][row] = upper[0][row], lower[1][row] = row == lane;
  substitute(lower, coupling + HALF * COUPLING_STRIDE + HALF);
#pragma unroll
  for (int i = 0; i < 2; ++i) store_half(record.inverse + HALF / 8 * TILE + i * HALF + lane, lower[i]);
}

BOUNDED_KERNEL(4 * THREADS) gated_delta_solve(const Value* inputs, const int* prompts, const int* save_ends,
                                              const float* log_rates, const float* time_biases, TileRecord* records) {
  __shared__ Gates gates;
  const int warp = threadIdx.x / 32;
  const int first_head = blockIdx.x * SHARING;
  pdl_wait();
  TileWalk walk(prompts + blockIdx.z * PLAN_WIDTH, save_ends);
  int tile = blockIdx.y;
  for (; walk.has_segment() && walk.start + tile * TILE >= walk.end; walk.next_segment())
    tile -= (walk.end - walk.start + TILE - 1) / TILE;
  if (!walk.has_segment()) return;
  walk.start += tile * TILE;

  Vec* queries = Pipeline::stage(0);
  Vec* keys = queries + 2 * PANEL_VECS;
  copy_tokens(queries, inputs, blockIdx.x * KEY_DIM, walk);
  copy_tokens(keys, inputs, (KEY_HEADS + blockIdx.x) * KEY_DIM, walk);
  cp_async_commit();
  if (warp < SHARING)
    read_gates(gates.log_decays[warp], gates.betas[warp], inputs, walk, first_head + warp,
               __expf(log_rates[first_head + warp]), time_biases[first_head + warp]);
  cp_async_wait<0>();
  fence_proxy_async();
  __syncthreads();

  if (threadIdx.x < TILE) gates.query_scales[threadIdx.x] = inverse_norm(queries, threadIdx.x) * rsqrtf(float(KEY_DIM));
  else gates.key_scales[threadIdx.x - TILE] = inverse_norm(keys, threadIdx.x - TILE);
  float products[2][64] = {};
  fence_registers(products);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int offset = i % 8 / 4 * PANEL_VECS + i % 4 * 2;
    wgmma_ss<Value, TILE, true>(products[i / 8], smem_descriptor<1>(i < 8 ? queries : keys) + offset,
                                smem_descriptor<1>(keys) + offset);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_registers(products);
  __syncthreads();

  // The couplings take the room of the queries and keys.
  float* couplings = reinterpret_cast<float*>(queries);
  TileRecord* own = records + walk.record(first_head);
#pragma unroll 1
  for (int head = 0; head < SHARING; ++head)
    weigh_pairs(own[head], couplings + head * TILE * COUPLING_STRIDE, gates, head, products[0], products[1]);
  __syncthreads();
  if (warp >= SHARING) return;
  store_factors(own[warp], gates, warp);
  invert(own[warp], couplings + warp * TILE * COUPLING_STRIDE);
}
