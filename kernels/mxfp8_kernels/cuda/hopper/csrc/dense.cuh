// out[M, N] = (x[M, K] @ w[N, K].T) * x_scales[M] * w_scales[N] + bias[N], with E4M3 operands.
// With kDecodes, x has 16 bits and no scales, and w is MXFP8.
//
// The weights take the tensor core's 64-row side, so a tile can be any multiple of 8 tokens wide.
// A FLIPPED tile has the tokens there, which divides some shapes better among the multiprocessors.
// Two threads feed a ring of stages through the copy engine, and GROUPS warpgroups multiply.
// A cluster of blocks either shares its loads (multicast) or splits K and adds up in rank order.
//
// Weights are read as pairs of 8 rows, which puts both rows of a pair in one thread. When gated, a
// pair is 8 rows of the gate and the same 8 of the up projection, and out is silu(gate) * up.
#pragma once

#include "common.cuh"
#include "decoding.cuh"
#include "gemm.cuh"
#include "hopper.cuh"

namespace mxfp8 {

constexpr int kMostStages = 32;
constexpr int kMostSplits = 8;

struct DenseArguments {
  CUtensorMap w, x;
  CUtensorMap out[2];  // the result's columns before `cut`, and the rest, are separate matrices
  const float *x_scales, *w_scales;
  const Half* bias;
  Half* out_data[2];
  int widths[2], cut;
  int m, n, k_blocks;
  int span;   // blocks of K that the tensor core may sum before the sum is carried
  int spare;  // how many more it could
  int gated;
  int stages;
  int lookahead;  // how many blocks of K ahead of the ring the weights are fetched into L2
  int passes;     // 2 halves the output's staging buffer
  int staging_bytes, large_bytes;        // of one group, and of the ring and all staging
  Divisor splits, cluster_n, cluster;    // the last counts all of a cluster's blocks
  int cluster_m, own_pairs, own_tokens;  // and what each block loads for the others
  int tiles, tiles_m, clusters;          // a tile here is a whole cluster's
  // So that blocks share L2, a band of tiles along M is walked before moving along N.
  Divisor band, last_band, per_band;
};

template <int GROUPS, int WIDTH, bool FLIPPED>
struct DenseTile {
  static constexpr int kRows = FLIPPED ? WIDTH : 64 * GROUPS;
  static constexpr int kTokens = FLIPPED ? 64 * GROUPS : WIDTH;
  static constexpr int kSums = WIDTH / 2;
  static constexpr int kConsumers = 128 * GROUPS;
  // Wide tiles need the producers' registers, which only a whole warpgroup can give away.
  static constexpr bool kWide = GROUPS > 1 && WIDTH > 64;
  static constexpr int kThreads = kConsumers + (kWide ? 128 : 64);
  static constexpr int kConsumerRegisters = GROUPS == 2 ? 232 : WIDTH <= 128 ? 152 : 160;
  static constexpr int kProducerRegisters = GROUPS == 2 ? 40 : 512 - 3 * kConsumerRegisters;
  static constexpr int kBlocksPerSm = WIDTH > 64                   ? 1
                                      : GROUPS == 1                ? 4
                                      : GROUPS == 2 || WIDTH <= 32 ? 2
                                                                   : 1;
  static constexpr bool kCarries = !kDecodes && (GROUPS < 3 || WIDTH <= 160);
  static constexpr int kWeightBytes = kRows * kBlockK;
  static constexpr int kStageBytes = kWeightBytes + kTokens * kTokenBytes;
  static constexpr int kPartialPitch = kRows + 4;  // floats; the 4 avoid bank conflicts
  // A group's scale for each column of its sums and, if those are weight rows, their bias.
  static constexpr int kColumnFloats = FLIPPED ? 2 * WIDTH : WIDTH;
  static constexpr int kSmallBytes = GROUPS * kColumnFloats * 4 + 2 * kMostStages * 8;

  const DenseArguments& a;
  char* const memory;
  const uint32_t ring, full, empty;
  const int rank, sharers, first_k, last_k;

  __device__ DenseTile(const DenseArguments& arguments, char* shared)
      : a(arguments),
        memory(shared),
        ring(uint32_t(__cvta_generic_to_shared(shared))),
        full(ring + a.large_bytes + GROUPS * kColumnFloats * 4),
        empty(full + kMostStages * 8),
        rank(rank_in_cluster()),
        sharers(a.cluster_n.value * a.cluster_m),
        first_k(splits() ? a.splits.quotient(rank * a.k_blocks) : 0),
        last_k(splits() ? a.splits.quotient((rank + 1) * a.k_blocks) : a.k_blocks) {}

  __device__ bool splits() const { return a.splits.value > 1; }
  __device__ int place_n() const { return a.cluster_n.remainder(rank); }
  __device__ int place_m() const { return splits() ? 0 : a.cluster_n.quotient(rank); }

  struct Corner {
    int pair, token;  // the first pair of weight rows, and the first token
  };

  __device__ Corner corner_of(int tile) const {
    const int top = a.per_band.quotient(tile) * a.band.value, within = a.per_band.remainder(tile);
    const Divisor height = top + a.band.value > a.tiles_m ? a.last_band : a.band;
    return {(height.quotient(within) * a.cluster_n.value + place_n()) * (kRows / 16),
            ((top + height.remainder(within)) * a.cluster_m + place_m()) * kTokens};
  }

  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int tile = a.cluster.quotient(blockIdx.x); tile < a.tiles; tile += a.clusters) visit(tile);
  }

  __device__ void set_up() const {
    if (threadIdx.x == kConsumers) fetch_map(a.w), fetch_map(a.x), fetch_map(a.out[0]);
    if (threadIdx.x < a.stages) {
      init_barrier(full + 8 * threadIdx.x, 2);
      init_barrier(empty + 8 * threadIdx.x, 4 * GROUPS * sharers);
      publish_barriers();
    }
    __syncthreads();
    if (sharers > 1) meet_cluster();
  }

  // Calls load(stage's address, its barrier, k) for each block of K, as its stage comes free.
  template <typename Load>
  __device__ void fill(int& stage, int& parity, int bytes, Load load) const {
#pragma unroll 1
    for (int k = first_k; k < last_k; ++k) {
      wait_barrier(empty + 8 * stage, parity);
      expect_bytes(full + 8 * stage, bytes);
      load(ring + stage * kStageBytes, full + 8 * stage, k);
      if (++stage == a.stages) stage = 0, parity ^= 1;
    }
  }

  // Does not wait for the kernel before, on which the weights do not depend. Each block of a
  // cluster loads its share of a tile for all the blocks that need that tile.
  __device__ void load_weights() const {
    const int offset = place_m() * a.own_pairs;
    uint16_t blocks = 0;
#pragma unroll 1
    for (int i = 0; a.cluster_m > 1 && i < a.cluster_m; ++i)
      blocks |= 1 << (i * a.cluster_n.value + place_n());
    const uint64_t policy = a.tiles_m == 1 ? kEvictFirst : kEvictNormal;
    int stage = 0, parity = 1;
    for_each_tile([&](int tile) {
      const int pair = corner_of(tile).pair + offset;
      // Past what the ring's first filling covers.
      const int ahead_from = a.lookahead ? first_k + max(0, a.stages - a.lookahead) : last_k;
      fill(stage, parity, kWeightBytes, [&](uint32_t to, uint32_t barrier, int k) {
        load_4d(to + offset * 16 * kBlockK, a.w, k * kBlockK, pair, barrier, blocks, policy);
        if (k >= ahead_from && k + a.lookahead < last_k) {
          prefetch_4d(a.w, (k + a.lookahead) * kBlockK, pair);
        }
      });
    });
  }

  __device__ void load_tokens() const {
    const int offset = place_n() * a.own_tokens;
    const int count = a.cluster_n.value;
    const uint16_t blocks = count > 1 ? ((1 << count) - 1) << place_m() * count : 0;
    int stage = 0, parity = 1;
    for_each_tile([&](int tile) {
      const int token = corner_of(tile).token + offset;
      await_inputs();
      // Only now, so that the next kernel may count on everything before this one having ended.
      let_next_kernel_start();
      fill(stage, parity, kTokens * kTokenBytes, [&](uint32_t to, uint32_t barrier, int k) {
        load_2d(to + kWeightBytes + offset * kTokenBytes, a.x, k * kBlockK, token, barrier, blocks);
      });
    });
  }

  // What a thread needs to finish its sums: scale and bias of its two rows and of some columns.
  struct Factors {
    static constexpr int kColumns = ceil_div(WIDTH, 128);
    Corner corner;
    float row_scale[2], column_scale[kColumns];
    Half row_bias[2], column_bias[kColumns];
  };

  __device__ void start(Decoder<1>& decoder, int tile) const {
    const int pair = corner_of(tile).pair + threadIdx.x / 32;
    decoder.start(first_k, false, [&](int, int half) {
      return 16 * pair < a.n ? first_row_of(a, pair, half) + threadIdx.x % 32 / 4 : 0;
    });
  }

  __device__ void fetch(Factors& f, int tile) const {
    f.corner = corner_of(tile);
    const auto of_weight = [&](int index, float& scale, Half& bias) {
      const int pair = f.corner.pair + index / 16;
      const int row = first_row_of(a, pair, index / 8 % 2) + index % 8;
      if (!kDecodes && 16 * pair < a.n) scale = a.w_scales[row];
      if (16 * pair < a.n && a.bias && first_k == 0) bias = a.bias[row];
    };
    const auto of_token = [&](int index, float& scale) {
      if (f.corner.token + index < a.m) scale = __ldcg(a.x_scales + f.corner.token + index);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x / 32 * 16 + 8 * i + threadIdx.x % 32 / 4;
      FLIPPED ? of_token(row, f.row_scale[i]) : of_weight(row, f.row_scale[i], f.row_bias[i]);
    }
#pragma unroll
    for (int i = 0; !kDecodes && i < Factors::kColumns; ++i) {
      const int column = 128 * i + threadIdx.x % 128;
      FLIPPED ? of_weight(column, f.column_scale[i], f.column_bias[i])
              : of_token(column, f.column_scale[i]);
    }
  }

  // Also waits until the staging buffer, or for a split the whole ring, may be overwritten.
  __device__ void apply(const Factors& f, float (&sum)[kSums], int group) const {
    const int thread = threadIdx.x % 128;
    float* const columns = reinterpret_cast<float*>(memory + a.large_bytes) + group * kColumnFloats;
#pragma unroll
    for (int i = 0; i < Factors::kColumns; ++i) {
      if (kDecodes || 128 * i + thread >= WIDTH) continue;
      columns[128 * i + thread] = f.column_scale[i];
      if (FLIPPED) columns[WIDTH + 128 * i + thread] = float(f.column_bias[i]);
    }
    if (thread == 0) wait_until_stores_have_read();
    splits() ? sync_threads<1, kConsumers>() : sync_warpgroup(group);
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const float2* const own = reinterpret_cast<const float2*>(columns) + 4 * j + thread % 4;
      const float2 scales = own[0], biases = own[FLIPPED ? WIDTH / 2 : 0];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float bias = FLIPPED ? (i % 2 ? biases.y : biases.x) : float(f.row_bias[i / 2]);
        float& value = sum[4 * j + i];
        value = kDecodes ? value + bias
                         : fmaf(value * (i % 2 ? scales.y : scales.x), f.row_scale[i / 2], bias);
      }
    }
  }

  // Where the consumers are in the ring.
  struct Cursor {
    uint32_t release;  // the first barrier that this lane arrives at, if it is one of the sharers
    int stage, parity;
  };

  __device__ void add_folded(float (&sum)[kSums], Cursor& at, Factors& factors, int group,
                             int tile) const {
    const int lane = threadIdx.x % 32;
    uint32_t carried[kCarries ? kSums / 2 : 1] = {};
    // The groups carry at different times, so that the tensor core has another to work for.
    for (int k = first_k, lead = min(2 * group, a.spare);; lead = 0) {
      const int end = min(last_k, k + a.span + lead);
      int previous = -1;
      pin(sum);
#pragma unroll 1
      for (; k < end; ++k) {
        const uint32_t w = ring + at.stage * kStageBytes, x = w + kWeightBytes;
        const uint64_t rows = matrix_descriptor((FLIPPED ? x : w) + group * 64 * kBlockK);
        const uint64_t columns = matrix_descriptor(FLIPPED ? w : x);
        wait_barrier(full + 8 * at.stage, at.parity);
        begin_products();
#pragma unroll
        for (int i = 0; i < kBlockK / 32; ++i) multiply<WIDTH>(sum, rows + 2 * i, columns + 2 * i);
        commit_products();
        if (kWide && k == first_k) fetch(factors, tile);  // the tensor core need not wait for it
        wait_for_products<1>();
        if (previous >= 0 && lane < sharers) arrive(at.release + 8 * previous);
        previous = at.stage;
        if (++at.stage == a.stages) at.stage = 0, at.parity ^= 1;
      }
      wait_for_products<0>();
      pin(sum);
      if (lane < sharers) arrive(at.release + 8 * previous);
      if (!kCarries || k == last_k) break;
      if constexpr (kCarries) carry(sum, carried);
    }
    if constexpr (kCarries) {
      if (last_k - first_k > a.span) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sum[i] += carried_part(carried, i);
      }
    }
  }

  __device__ void add_decoded(float (&sum)[kSums], Cursor& at, Decoder<1>& decoder,
                              int group) const {
    const auto acquire = [&] {
      const int stage = at.stage;
      wait_barrier(full + 8 * stage, at.parity);
      if (++at.stage == a.stages) at.stage = 0, at.parity ^= 1;
      return stage;
    };
    const uint64_t tokens = matrix_descriptor(ring + kWeightBytes);
    const auto step = [&](int stage, int, const uint32_t(&decoded)[4], int i) {
      multiply<WIDTH>(sum, decoded, tokens + stage * (kStageBytes / 16) + 2 * i);
    };
    const auto release = [&](int stage) {
      if (threadIdx.x % 32 < sharers) arrive(at.release + 8 * stage);
    };
    pin(sum);
    decoder.add(last_k - first_k, ring + group * 64 * kBlockK, kStageBytes, acquire, step, release);
    pin(sum);
  }

  __device__ void consume() const {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
    Cursor at = {in_block(empty, sharers > 1 ? min(lane, sharers - 1) : rank), 0, 0};
    Decoder<1> decoder(a.w_scales, a.k_blocks);
    if constexpr (kDecodes) start(decoder, a.cluster.quotient(blockIdx.x));
    await_inputs();

    for_each_tile([&](int tile) {
      // Asked for early and used at the end, so that the products hide their latency.
      Factors factors = {};
      if (!kWide || kDecodes) fetch(factors, tile);
      float sum[kSums] = {};
      if constexpr (kDecodes) {
        add_decoded(sum, at, decoder, group);
        start(decoder, min(tile + a.clusters, a.tiles - 1));
      } else {
        add_folded(sum, at, factors, group, tile);
      }
      apply(factors, sum, group);
      const Corner corner = factors.corner;
      if constexpr (FLIPPED) {
        store_flipped(sum, group, corner.pair, corner.token);
      } else if (splits()) {
        add_splits(sum, corner.pair, corner.token);
      } else if (a.gated) {
        store<true>(sum, group, corner.pair, corner.token);
      } else {
        store<false>(sum, group, corner.pair, corner.token);
      }
    });
    if (threadIdx.x % 128 == 0) wait_until_stores_have_read();
  }

  __device__ uint32_t staging_of(int group) const {
    return ring + a.stages * kStageBytes + group * a.staging_bytes;
  }

  __device__ void store_box(int column, int token, uint32_t from) const {
    const bool second = column >= a.cut;
    store_2d(a.out[second], column - (second ? a.cut : 0), token, from);
  }

  // Lays a group's 64 tokens out in boxes of 32 columns, which the copy engine stores.
  __device__ void store_flipped(const float (&sum)[kSums], int group, int pair, int token) const {
    constexpr int kBoxBytes = 64 * 64;
    const uint32_t staging = staging_of(group);
    const int thread = threadIdx.x % 128, row = thread / 32 * 16 + thread % 16;
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const int unit = j % 4 ^ row / 2 % 4;  // the swizzle
      const float* s = sum + 4 * j;
      const uint32_t to = staging + j / 4 * kBoxBytes + 64 * row + 16 * unit;
      store_matrices(to, pack(s[0], s[1]), pack(s[2], s[3]));
    }
    publish_to_copy_engine();
    sync_warpgroup(group);
#pragma unroll 1
    for (int box = 0; thread == 0 && box < WIDTH / 32; ++box) {
      store_box(16 * pair + 32 * box, token + 64 * group, staging + box * kBoxBytes);
    }
  }

  // Transposes a group's 64 rows into shared memory, from where the copy engine stores them.
  template <bool GATED>
  __device__ void store(const float (&sum)[kSums], int group, int first_pair, int token) const {
    constexpr int kPitch = GATED ? 64 : 128, kHalf = kTokens / 16;
    const int thread = threadIdx.x % 128, warp = thread / 32, row = thread % 8;
    const int column = (first_pair + 4 * group) * (GATED ? 8 : 16);
    const uint32_t staging = staging_of(group);
    const int unit = GATED ? warp ^ (row / 2) : (2 * warp + thread / 8 % 2) ^ row;  // the swizzle
    uint32_t to = staging + row * kPitch + 16 * unit;
    auto flush = [&] {
      publish_to_copy_engine();
      sync_warpgroup(group);
      if (thread == 0) store_box(column, token, staging);
    };
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      if (j > 0 && j == kHalf && a.passes == 2) {
        flush();
        if (thread == 0) wait_until_stores_have_read();
        sync_warpgroup(group);
        token += 8 * kHalf, to -= 8 * kHalf * kPitch;
      }
      const float* s = sum + 4 * j;
      if constexpr (GATED) {
        store_transposed(to + 8 * j * kPitch, pack(swiglu(s[0], s[2]), swiglu(s[1], s[3])));
      } else {
        store_transposed(to + 8 * j * kPitch, pack(s[0], s[1]), pack(s[2], s[3]));
      }
    }
    flush();
  }

  // Each block lays out its partial tile, and then sums and stores a share of everybody's.
  __device__ void add_splits(const float (&sum)[kSums], int first_pair, int token) const {
    const int lane = threadIdx.x % 32;
    float* const own = reinterpret_cast<float*>(memory) + 2 * (lane % 4) * kPartialPitch +
                       16 * (threadIdx.x / 32) + lane / 4;
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      own[(i / 4 * 8 + i % 2) * kPartialPitch + i / 2 % 2 * 8] = sum[i];
    sync_cluster();

    constexpr int kPerToken = kRows / 8;  // an item is 4 rows from each half of a pair
    const int items = min(kTokens, a.m - token) * kPerToken;
#pragma unroll 1
    for (int item = rank * kConsumers + threadIdx.x; item < items;
         item += a.splits.value * kConsumers) {
      const int t = item / kPerToken, pair = item % kPerToken / 2, quad = item % 2 * 4;
      const uint32_t at = ring + 4 * (t * kPartialPitch + 16 * pair + quad);
      float4 parts[2] = {};
#pragma unroll 4
      for (int split = 0; split < a.splits.value; ++split) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float4 v = load_from_cluster(in_block(at + 32 * i, split));
          parts[i] = {parts[i].x + v.x, parts[i].y + v.y, parts[i].z + v.z, parts[i].w + v.w};
        }
      }
      if (16 * (first_pair + pair) >= a.n) continue;
      const int column = (first_pair + pair) * (a.gated ? 8 : 16) + quad;
      const bool second = column >= a.cut;
      const int64_t width = a.widths[second];
      uint2* const to = reinterpret_cast<uint2*>(a.out_data[second] + (token + t) * width + column -
                                                 (second ? a.cut : 0));
      const float4 p = parts[0], q = parts[1];
      if (a.gated) {
        to[0] = {pack(swiglu(p.x, q.x), swiglu(p.y, q.y)),
                 pack(swiglu(p.z, q.z), swiglu(p.w, q.w))};
      } else {
        to[0] = {pack(p.x, p.y), pack(p.z, p.w)};
        to[2] = {pack(q.x, q.y), pack(q.z, q.w)};
      }
    }
  }
};

template <int GROUPS, int WIDTH, bool FLIPPED>
__global__ void __launch_bounds__(DenseTile<GROUPS, WIDTH, FLIPPED>::kThreads,
                                  DenseTile<GROUPS, WIDTH, FLIPPED>::kBlocksPerSm)
    dense_gemm_kernel(const __grid_constant__ DenseArguments a) {
  using Tile = DenseTile<GROUPS, WIDTH, FLIPPED>;
  extern __shared__ __align__(1024) char shared[];
  const Tile tile(a, shared);
  tile.set_up();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells that it is uniform
  if (warp >= 4 * GROUPS) {
    if constexpr (Tile::kWide) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Tile::kProducerRegisters));
    }
    if (warp == 4 * GROUPS && elected()) tile.load_weights();
    if (warp == 4 * GROUPS + 1 && elected()) tile.load_tokens();
    __syncwarp();
    if (tile.splits()) sync_cluster();
    if (a.cluster.value > 1) meet_cluster();
  } else {
    if constexpr (Tile::kWide) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Tile::kConsumerRegisters));
    }
    tile.consume();
    // No block may leave while another can still reach into its shared memory.
    if (a.cluster.value > 1) meet_cluster();
  }
}

// What the launcher needs to know of one instantiation.
struct DenseKernel {
  void (*function)(DenseArguments);
  int groups, width, flipped, threads, stage_bytes, partial_bytes, small_bytes;
  bool carries;
};

template <int GROUPS, int WIDTH, bool FLIPPED>
DenseKernel describe_dense_kernel() {
  using Tile = DenseTile<GROUPS, WIDTH, FLIPPED>;
  return {dense_gemm_kernel<GROUPS, WIDTH, FLIPPED>,
          GROUPS,
          WIDTH,
          FLIPPED,
          Tile::kThreads,
          Tile::kStageBytes,
          Tile::kTokens * Tile::kPartialPitch * 4,
          Tile::kSmallBytes,
          Tile::kCarries};
}

void register_dense_kernel(const DenseKernel& kernel);

}  // namespace mxfp8
