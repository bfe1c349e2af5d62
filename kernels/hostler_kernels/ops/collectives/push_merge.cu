// SPDX-License-Identifier: Apache-2.0
// The end of attention under DCP: each head's partial results go to its rank, which merges them by their LSE.
// `partials` is [tokens, WORLD_SIZE, heads, width] packets, and `lse` has a base-2 float for each of those heads.
// A warp takes one head of one token, whose message is its `width` packets and one more for the LSE.
// It merges packets as they arrive, which is why it cannot launch attention/merge.py. Bound as push_all_reduce.cu is.
#include <ops/collectives/sums.cuh>
#include <runtime/cuda/warp.cuh>

constexpr int WARPS = THREADS / 32;

INLINE Packet packet_of(float lse) { return {{__float_as_uint(lse), 0}}; }

KERNEL push_merge(Peers* peers, const Packet* partials, const float* lse, Packet* out, int tokens, int heads,
                  int width) {
  const int first = blockIdx.x * WARPS + threadIdx.x / 32, stride = gridDim.x * WARPS, lane = threadIdx.x % 32;
  const auto source = [=](int head, int rank) { return (head / heads * WORLD_SIZE + rank) * heads + head % heads; };
  pdl_wait();
  Round round(peers);
  for (int head = first; head < tokens * heads; head += stride) {
#pragma unroll
    for (int step = 0; step < WORLD_SIZE - 1; ++step) {
      const int theirs = source(head, round.receiver(step));
      if (lane == 0) round.send(step, head * (width + 1) + width, packet_of(lse[theirs]));
      for (int column = lane; column < width; column += 32)
        round.send(step, head * (width + 1) + column, partials[theirs * width + column]);
    }
  }

  for (int head = first; head < tokens * heads; head += stride) {
    const int own = source(head, round.rank);
    Packet packets[WORLD_SIZE] = {};
    if (lane == 0) round.receive(head * (width + 1) + width, packet_of(lse[own]), packets);
    float weights[WORLD_SIZE], total = 0;
#pragma unroll
    for (int sender = 0; sender < WORLD_SIZE; ++sender)  // the other lanes add zeros
      weights[sender] = warp_sum(__uint_as_float(u32(packets[sender].halves[0])));
    float largest = weights[0];
#pragma unroll
    for (int sender = 1; sender < WORLD_SIZE; ++sender) largest = fmaxf(largest, weights[sender]);
#pragma unroll
    for (int sender = 0; sender < WORLD_SIZE; ++sender) total += weights[sender] = exp2f(weights[sender] - largest);

    for (int column = lane; column < width; column += 32) {
      round.receive(head * (width + 1) + column, partials[own * width + column], packets);
      float sums[PER_PACKET] = {};
#pragma unroll
      for (int sender = 0; sender < WORLD_SIZE; ++sender) {
        const Numbers part{packets[sender]};
#pragma unroll
        for (int at = 0; at < PER_PACKET; ++at) sums[at] += weights[sender] * to_float(part.values[at]);
      }
      Numbers merged;
#pragma unroll
      for (int at = 0; at < PER_PACKET; ++at) round_to(merged.values[at], sums[at] / total);
      out[head * width + column] = merged.packet;
    }
  }
  round.end();
}
