// SPDX-License-Identifier: Apache-2.0
// Lists the union of the groups that a tile's tokens attend to, through a hash table. A thread block takes one tile.
//
// A group goes by the last of its slots that is visible, so an open group differs from the same one complete. The list
// has the first token's groups, and then those that each further token adds. That order, and so the rounding of
// attention, depends neither on which thread wins a race nor on where the cache's blocks lie.
//   groups [tokens, TOP_K]    slots, lengths [tokens]
//   counts [tiles]: the keys, in whole passes    last_slots [tiles, MAX_PASSES x KEYS / RATIO], padded with its first
//   visible [tiles, MAX_PASSES, TOKENS, KEYS / 32]: a bit for each key that the token sees
#include <ops/attention/gqa/query_tile.cuh>

constexpr int WARPS = THREADS / 32;
constexpr int CHOICES = 1 + TOP_K;  // The open group comes first.
constexpr int ROUNDS = (TOKENS * CHOICES + THREADS - 1) / THREADS;
constexpr int PASS_GROUPS = KEYS / RATIO;
constexpr int WORD_GROUPS = 32 / RATIO;
constexpr u32 TABLE_SIZE = 1 << TABLE_BITS;
static_assert(TOKENS <= 32 && TABLE_SIZE >= MAX_PASSES * PASS_GROUPS && TABLE_SIZE > TOKENS * CHOICES);

// Returns the place of a group in the table, where it is put if it is new.
INLINE u32 find_or_insert(int* table, int last_slot) {
  for (u32 place = last_slot * 0x9E3779B1u >> (32 - TABLE_BITS);; place = (place + 1) % TABLE_SIZE) {
    const int found = atomicCAS(table + place, -1, last_slot);
    if (found == -1 || found == last_slot) return place;
  }
}

KERNEL unite_groups(const int* groups, const int* slots, const int* lengths, const int* prompts, int* counts,
                    int* all_last_slots, u32* all_visible, Vec* out, int num_prompts) {
  __shared__ int warp_totals[WARPS];
  int* table = reinterpret_cast<int*>(dynamic_shared());
  u32* choosers = reinterpret_cast<u32*>(table + TABLE_SIZE);  // a bit for each token
  for (u32 i = threadIdx.x; i < TABLE_SIZE; i += THREADS) table[i] = -1, choosers[i] = 0;
  pdl_wait();
  const QueryTile tile = QueryTile::find(prompts, num_prompts, blockIdx.x);

  // A warp takes neighbouring choices, 32 in each round.
  const u32 lane = threadIdx.x % 32;
  const u32 warp = threadIdx.x / 32;
  const auto choice_of = [=](int round) { return (warp * ROUNDS + round) * 32 + lane; };
  int own[ROUNDS];
  u32 found[ROUNDS];  // first a place in the table, and then the group's choosers if this choice is its first
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int rank = choice_of(round) % CHOICES;
    const i64 token = tile.first_token + choice_of(round) / CHOICES;
    if (int(choice_of(round) / CHOICES) >= tile.tokens()) own[round] = -1;
    else if (!rank) own[round] = lengths[token] % RATIO ? slots[token] : -1;
    else own[round] = rank * RATIO <= lengths[token] ? (groups[token * TOP_K + rank - 1] + 1) * RATIO - 1 : -1;
  }
  __syncthreads();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    if (own[round] < 0) continue;
    found[round] = find_or_insert(table, own[round]);
    atomicOr(choosers + found[round], 1u << choice_of(round) / CHOICES);
  }
  __syncthreads();
  int total = 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 tokens = own[round] < 0 ? 0 : choosers[found[round]];
    found[round] = tokens && !(tokens & (1u << choice_of(round) / CHOICES) - 1) ? tokens : 0;
    total += __popc(__ballot_sync(0xFFFFFFFF, found[round]));
  }
  if (!lane) warp_totals[warp] = total;
  __syncthreads();

  // The list takes the table's room.
  const int warp_total = lane < WARPS ? warp_totals[lane] : 0;
  const int size = warp_sum(warp_total);
  int next = warp_sum(lane < warp ? warp_total : 0);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 firsts = __ballot_sync(0xFFFFFFFF, found[round]);
    const int place = next + __popc(firsts & (1u << lane) - 1);
    if (found[round]) table[place] = own[round], choosers[place] = found[round];
    next += __popc(firsts);
  }
  const int passes = (size + PASS_GROUPS - 1) / PASS_GROUPS;
  for (int i = size + threadIdx.x; i < passes * PASS_GROUPS; i += THREADS) choosers[i] = 0;
  __syncthreads();

  if (!threadIdx.x) counts[blockIdx.x] = passes * KEYS;
  int* last_slots = all_last_slots + i64(blockIdx.x) * MAX_PASSES * PASS_GROUPS;
  for (int i = threadIdx.x; i < passes * PASS_GROUPS; i += THREADS) last_slots[i] = table[i < size ? i : 0];
  constexpr int WORDS = KEYS / 32;
  u32* visible = all_visible + i64(blockIdx.x) * MAX_PASSES * TOKENS * WORDS;
  for (u32 i = threadIdx.x; i < passes * TOKENS * WORDS; i += THREADS) {
    const u32 first = i / (TOKENS * WORDS) * PASS_GROUPS + i % WORDS * WORD_GROUPS;
    u32 bits = 0;
#pragma unroll
    for (int j = 0; j < WORD_GROUPS; ++j)
      if (choosers[first + j] >> i / WORDS % TOKENS & 1)
        bits |= ((2u << u32(table[first + j]) % RATIO) - 1) << j * RATIO;
    visible[i] = bits;
  }

  // Attention skips a tile that sees nothing, so padding gets its zeros here.
  Vec* results = out + i64(tile.first_token) * TOKEN_VECS;
  for (int i = threadIdx.x; !size && i < tile.tokens() * TOKEN_VECS; i += THREADS) results[i] = Vec{};
}
