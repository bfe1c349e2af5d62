// SPDX-License-Identifier: Apache-2.0
// A grouped GEMM of transformed inputs with the EXL3 experts of one HALF_BITS.
// Bound by the decoder's integer instructions. A strip is one row of 16 by 16 tiles, across the outputs.
//
// An expert's assignments must have consecutive indices, as those of an AssignmentSlice do. With ROTATES, the producers
// scale and transform each token on its way to shared memory.
//   inputs [SLICES, assignments, K], or with ROTATES [tokens, SIZE]    token_ids [assignments]
//   scales [experts, SLICES, SIZE]    sums [MATRICES, SLICES, assignments, N], in float32 or packed (see hadamard_mma.cuh)
#include <gemm/wgmma/grouped_gemm.cuh>
#include <formats/exl3.cuh>
#include <gemm/exl3/hadamard_mma.cuh>
#include <runtime/cuda/arrival.cuh>

constexpr bool PACKS = is_same<Sum, Half>;
constexpr int TILE_COLUMNS = 128 * N_TILES;
// A short K would spend much of its time finding tiles, so one of the scheduler's is a run of RUN_TILES side by side.
constexpr int SLICE_RUNS = N / TILE_COLUMNS / RUN_TILES;
static_assert(!ROTATES || RUN_TILES == 1);
// After the inputs, a stage holds the tile's part of four strips for each of its PANELS.
constexpr int CODES = 8 * TILE_M * PANELS;
constexpr int STRIP_VECS = 8 * N_TILES * HALF_BITS;
constexpr int STRIPS = 4 * PANELS;
constexpr int WHOLE_STRIP = N / 16 * HALF_BITS;
static_assert(CODES + STRIPS * STRIP_VECS <= STAGE_VECS);

// The codes that one producer thread copies, a stage at a time.
struct CodeLoader {
  static constexpr int THREADS_PER_STRIP = PRODUCER_THREADS / STRIPS;
  const int strip = threadIdx.x / THREADS_PER_STRIP;
  const int vec = threadIdx.x % THREADS_PER_STRIP;
  const Vec* codes;

  // `matrix` points at the slice's start.
  INLINE CodeLoader(const Tile& tile, const Vec* matrix)
      : codes(matrix + strip * WHOLE_STRIP + tile.column % SLICE_RUNS * RUN_TILES * STRIP_VECS + vec) {}

  INLINE void to_next_columns() { codes += STRIP_VECS - K / 16 * WHOLE_STRIP; }

  INLINE void copy_next(Vec* stage) {
#pragma unroll
    for (int first = 0; first < STRIP_VECS; first += THREADS_PER_STRIP)
      if (first + vec < STRIP_VECS) cp_async(stage + CODES + strip * STRIP_VECS + first + vec, codes + first);
    codes += STRIPS * WHOLE_STRIP;
  }
};

INLINE void produce(Pipeline& pipeline, u32& iteration, const Tile& tile, CodeLoader codes, const Vec* inputs) {
  const InputLoader sources = tile.inputs<1>();
#pragma unroll 1
  for (int done = 0; done < RUN_TILES; ++done, codes.to_next_columns())
#pragma unroll 1
    for (int step = 0; step < K / (64 * PANELS); ++step, ++iteration) {
      Vec* stage = pipeline.acquire(iteration);
      codes.copy_next(stage);
      sources.copy<PANELS>(stage, inputs + step * 8 * PANELS);
      pipeline.publish(iteration);
    }
}

// A lane's part of one segment of a row, as `Rotation::plain` takes it.
template <class T> struct SegmentLoader {
  const T* from;
  Vec vecs[4];

  INLINE void start(const T* row) { from = row + threadIdx.x % 4 * 8; }

  // It is called for each segment in turn.
  INLINE void load(int segment) {
#pragma unroll
    for (int i = 0; i < 4; ++i) vecs[i] = load_eight<SIZE>(from + 32 * i, 128 * segment + 32 * i + threadIdx.x % 4 * 8);
    from += 128;
  }
};

// A warp transforms eight of each 32 rows, and holds their next segment in registers while it waits for a stage.
INLINE void produce_rotated(Pipeline& pipeline, u32& iteration, const Tile& tile, CodeLoader codes, const Input* x,
                            const int* token_ids, const Half* scales) {
  constexpr int ROUNDS = (TILE_M + 31) / 32;
  constexpr int SEGMENT_STAGES = 2 / PANELS;
  static_assert(!ROTATES || STAGES >= SEGMENT_STAGES);
  const int lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 * 8;
  const int places[] = {swizzled(first_row + lane % 4 * 2, lane / 4), swizzled(first_row + lane % 4 * 2 + 1, lane / 4)};
  const int rounds = warp_count(ROUNDS, [&](int round) { return 32 * round + first_row < tile.num_rows; });
  if (SIZE % 8 == 0 && threadIdx.x == 0) prefetch_to_l2(reinterpret_cast<const Vec*>(scales), SIZE / 8);
  SegmentLoader<Half> factors;
  SegmentLoader<Input> tokens[ROUNDS];
  factors.start(scales);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int row = min(32 * round + first_row + lane / 4, tile.num_rows - 1);
    tokens[round].start(x + i64(token_ids[tile.assignments[row]]) * SIZE);
    tokens[round].load(0);
  }
  factors.load(0);
  const Rotation rotation = Rotation::of_plain();
#pragma unroll 1
  for (int segment = 0; segment < K / 128; ++segment, iteration += SEGMENT_STAGES) {
    const Vec now[] = {factors.vecs[0], factors.vecs[1], factors.vecs[2], factors.vecs[3]};
    const bool has_next = segment + 1 < K / 128;
    if (has_next) factors.load(segment + 1);
    Vec* panels[2];
#pragma unroll
    for (int i = 0; i < SEGMENT_STAGES; ++i) {
      panels[i] = pipeline.acquire(iteration + i);
      if (!WGMMA) codes.copy_next(panels[i]);
    }
    if (PANELS == 2) panels[1] = panels[0] + 8 * TILE_M;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (round >= rounds) continue;
      Vec scaled[4];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        scaled[i / 4].words[i % 4] =
            multiply_halves(as_halves<Input>(tokens[round].vecs[i / 4].words[i % 4]), now[i / 4].words[i % 4]);
      Eights rotated;
      rotation.plain(scaled, rotated);
      if (has_next) tokens[round].load(segment + 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) (panels[i % 2] + places[i / 2])[256 * round] = round_eight<Half>(rotated[i / 2][i % 2]);
    }
    // The fence may wait for every load that is under way, so those of the codes come after it.
    if constexpr (WGMMA) fence_proxy_async();
#pragma unroll
    for (int i = 0; i < SEGMENT_STAGES; ++i) {
      if (WGMMA) codes.copy_next(panels[i]);
      arrive_with_copies(pipeline.full[(iteration + i) % STAGES]);
    }
  }
}

struct Reader {
  const int first = (threadIdx.x - PRODUCER_THREADS) / 32 * N_TILES;  // of the warp's tiles in a strip
  const TileReader<Codebook, HALF_BITS> tiles{int(threadIdx.x % 32)};

  struct Codes { TileReader<Codebook, HALF_BITS>::Window strips[4]; };

  INLINE Codes read(const Vec* stage, int panel, int n_tile) const {
    const Vec* tile = stage + CODES + 4 * panel * STRIP_VECS + (first + n_tile) * HALF_BITS;
    Codes codes;
#pragma unroll
    for (int strip = 0; strip < 4; ++strip)
      codes.strips[strip] = tiles.read(reinterpret_cast<const u32*>(tile + strip * STRIP_VECS));
    return codes;
  }

  INLINE void decode(const Codes& codes, u32 (&fragments)[4][4]) const {
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) tiles.decode(codes.strips[strip], fragments[strip]);
  }
};

template <> constexpr bool HOLDS_BACK_READS<Reader> = true;

// Multiplies with the narrowest instruction that holds the tile's rows. `out` points at the lane's first sum.
// Unlike `multiply_tile` it looks up no row, since the down projection's tiles are too short to hide that.
template <int WIDTH = TILE_M>
INLINE void multiply_rows(Pipeline& pipeline, u32& iteration, int num_rows, const Reader& reader, Sum* out) {
  constexpr int NARROWER = WIDTH > (WGMMA ? 64 : 32) ? WIDTH - 16 : WIDTH / 2;
  if constexpr (NARROWER >= (WGMMA ? 32 : 16))
    if (num_rows <= NARROWER) return multiply_rows<NARROWER>(pipeline, iteration, num_rows, reader, out);
  constexpr float FACTOR = (ROTATES ? Rotation::REMAINING_FACTOR : 1) / (PACKS ? packed_divisor(K) : 1);
  struct alignas(4 * N_TILES) Pairs { u32 words[N_TILES]; };
  float sums[N_TILES][64];
  multiply<Half, PANELS, WIDTH>(pipeline, iteration, K / (64 * PANELS), sums, reader);
  const int rows_left = num_rows - input_row(0);
#pragma unroll
  for (int j = 0; j < WIDTH / 4; ++j) {
    const int row = j / 2 * 8 + j % 2;
    float column[2 * N_TILES];
    gather_sums(sums, j, column);
    if constexpr (PACKS) {
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < N_TILES; ++i) pairs.words[i] = round_pair<Half>(column[2 * i] * FACTOR, column[2 * i + 1] * FACTOR);
      if (row < rows_left) *reinterpret_cast<Pairs*>(out + row * N) = pairs;
    } else {
#pragma unroll
      for (int i = 0; i < 2 * N_TILES; ++i)
        if (row < rows_left) round_to(out[row * N + 8 * i], column[i] * FACTOR);
    }
  }
}

INLINE void consume(Pipeline& pipeline, u32& iteration, const Tile& tile, Sum* out) {
  const Reader reader;
  const int column = tile.column % SLICE_RUNS * RUN_TILES * TILE_COLUMNS + 16 * reader.first + threadIdx.x % 32 / 4;
  out += i64(tile.assignments[0] + input_row(0)) * N + (PACKS ? packed_place(column) : column);
#pragma unroll 1
  for (int done = 0; done < RUN_TILES; ++done)
    multiply_rows(pipeline, iteration, tile.num_rows, reader, out + done * TILE_COLUMNS);
}

// A launch that `follows` one for another bit width reads nothing of that one's. So it takes each SM as that falls free,
// and waits only at its end, for the sake of the next kernel.
BOUNDED_KERNEL(CTAS_PER_SM * THREADS)
exl3_wgmma(const Input* inputs, const int* token_ids, const Vec* first_words, const Half* first_scales,
           const int* first_table, const Vec* second_words, const Half* second_scales, const int* second_table,
           const int* lists, const int* counts, Sum* sums, int tokens, int assignments, int follows) {
  __shared__ TileScheduler<MATRICES, SLICES * SLICE_RUNS> tiles;
  const auto entry = [=](int projection, int expert) { return (projection ? second_table : first_table) + 2 * expert; };
  const auto rows_before = [=](const Tile& tile) {
    return i64(tile.projection * SLICES + tile.column / SLICE_RUNS) * assignments;
  };
  const auto list_of = [=](i64 expert) { return lists + expert * tokens; };
  if (follows) drop_cached_lines();
  else pdl_wait();
  tiles.count([=](int projection, int expert) {
    return entry(projection, expert)[1] == HALF_BITS ? counts[expert] : 0;
  });
  const auto produce_tile = [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
    const int slice = tile.column / SLICE_RUNS;
    const i64 earlier = *entry(tile.projection, tile.expert) * SLICES + slice * HALF_BITS;
    const CodeLoader codes(tile, (tile.projection ? second_words : first_words) + earlier * (K / 16) * (N / 16));
    if constexpr (ROTATES) {
      const Half* scales = (tile.projection ? second_scales : first_scales) + i64(tile.expert * SLICES + slice) * SIZE;
      produce_rotated(pipeline, iteration, tile, codes, inputs, token_ids, scales);
    } else {
      produce(pipeline, iteration, tile, codes, reinterpret_cast<const Vec*>(inputs + rows_before(tile) * K));
    }
  };
  const auto consume_tile = [&](Pipeline& pipeline, u32& iteration, const Tile& tile) {
    consume(pipeline, iteration, tile, sums + rows_before(tile) * N);
  };
  if constexpr (!ROTATES) {
    tiles.run(list_of, produce_tile, consume_tile);
  } else if (is_producer()) {  // which has no registers to give away
    tiles.for_each_tile(list_of, produce_tile);
    tiles.pipeline.finish();
  } else {
    tiles.for_each_tile(list_of, consume_tile);
  }
  if (follows) pdl_wait();
}
