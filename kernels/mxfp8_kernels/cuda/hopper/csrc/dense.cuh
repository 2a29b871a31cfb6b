// The dense GEMM on Hopper: a persistent, warp-specialized kernel.
//
//   W8A8:   out[M, N] = (x[M, K] @ w[N, K].T) * x_scales[M] * w_scales[N] + bias[N]
//   W8A16:  out[M, N] = x[M, K] @ dequantize(w[N, K], w_scales[N, K / 32]).T + bias[N]
//   gated:  out[M, N / 2] = gate(columns below N / 2, the other columns)
//
// Layouts. All matrices are row-major, and bias and out have the 16-bit type. In W8A8, x and w are
// E4M3 and the scales float32. In W8A16, x is 16-bit and w is MXFP8 as dequant.cuh describes. A row
// of x is called a token. Weight rows are loaded in pairs (see `first_row_of` in gemm.cuh).
//
// Tiles. The weights are WGMMA's A operand, 64 rows per warpgroup, and the tokens its B operand
// (swap-AB), so a tile's WIDTH can be any multiple of 8 tokens. With TOKENS_AS_A a tile instead has
// 64 tokens per warpgroup and WIDTH weight rows, which divides some shapes better among the SMs.
//
// Warp roles. Two producer threads, in separate warps, issue TMA loads into a multi-stage
// shared-memory pipeline: one loads weights and the other tokens. GROUPS consumer warpgroups run
// WGMMA on the stages, apply the scales and bias, and write the result with TMA stores.
//
// Clusters. The CTAs of a cluster either share their loads by TMA multicast, or split K. Split-K
// partial results are added through distributed shared memory in rank order, so the result is
// deterministic, and are written with ordinary stores.
#pragma once

#include "common.cuh"
#include "dequant.cuh"
#include "gemm.cuh"
#include "hopper.cuh"

namespace mxfp8 {

constexpr int kMaxStages = 32;
constexpr int kMaxClusterSize = 8;

// The kernel's parameters, which dense.cu derives from a DenseCall.
struct DenseArguments {
  CUtensorMap w, x;
  CUtensorMap out[2];  // the columns before `cut` and those from `cut` on are separate matrices
  const float *x_scales, *w_scales;
  const Half* bias;
  Half* out_data[2];
  int widths[2], cut;
  int m, n, k_blocks;
  int promote_every;  // K blocks between two promotions of the accumulators
  int promote_slack;  // K blocks by which an interval may exceed `promote_every`
  Gate gate;
  int stages;
  int lookahead;  // K blocks by which the weights' L2 prefetch runs ahead of their TMA loads
  int passes;     // 2 stores a tile in two halves, through a staging buffer of half the size
  // Shared memory for one warpgroup's output staging, and for the pipeline plus all staging.
  int staging_bytes, large_bytes;
  Divisor split_k, cluster_n, cluster;   // `cluster` is the number of CTAs in a cluster
  int cluster_m, own_pairs, own_tokens;  // own_*: this CTA's share of a multicast load
  int tiles, tiles_m, clusters;          // a tile here is a whole cluster's output
  // Tile order. Within a band of tiles along M, M varies fastest and then N, so that CTAs which run
  // at the same time find each other's operands in L2.
  Divisor band, last_band;  // heights in tiles
  Divisor per_band;         // the number of tiles in a full band
};

template <int GROUPS, int WIDTH, bool TOKENS_AS_A>
struct DenseTile {
  static constexpr int kRows = TOKENS_AS_A ? WIDTH : 64 * GROUPS;
  static constexpr int kTokens = TOKENS_AS_A ? 64 * GROUPS : WIDTH;
  static constexpr int kAccumulators = WIDTH / 2;
  static constexpr int kConsumers = 128 * GROUPS;
  // Wide tiles need the producers' registers. `setmaxnreg` moves registers only between whole
  // warpgroups, so those tiles launch a full producer warpgroup, with two idle warps.
  static constexpr bool kWide = GROUPS > 1 && WIDTH > 64;
  static constexpr int kThreads = kConsumers + (kWide ? 128 : 64);
  static constexpr int kConsumerRegisters = GROUPS == 2 ? 232 : WIDTH <= 128 ? 152 : 160;
  static constexpr int kProducerRegisters = GROUPS == 2 ? 40 : 512 - 3 * kConsumerRegisters;
  static constexpr int kCtasPerSm = WIDTH > 64                   ? 1
                                    : GROUPS == 1                ? 4
                                    : GROUPS == 2 || WIDTH <= 32 ? 2
                                                                 : 1;
  // The largest tiles have no registers left for promotion, so dense.cu limits their K.
  static constexpr bool kPromotes = !kW8A16 && (GROUPS < 3 || WIDTH <= 160);
  static constexpr int kWeightBytes = kRows * kBlockK;
  static constexpr int kStageBytes = kWeightBytes + kTokens * kTokenBytes;
  // Floats per token in a split-K partial tile. The extra 4 avoid bank conflicts.
  static constexpr int kPartialPitch = kRows + 4;
  // Each warpgroup keeps a scale per accumulator column in shared memory. With TOKENS_AS_A the
  // columns are weight rows, so it keeps their bias too.
  static constexpr int kColumnFloats = TOKENS_AS_A ? 2 * WIDTH : WIDTH;
  static constexpr int kSmallBytes = GROUPS * kColumnFloats * 4 + 2 * kMaxStages * 8;

  const DenseArguments& a;
  char* const memory;
  // Shared-memory addresses of the stages and of their mbarriers. The producers complete a stage's
  // `full` barrier, and the consumer warps of every CTA in the multicast its `empty` barrier.
  const uint32_t pipeline, full, empty;
  const int rank, multicast_ctas, first_k, last_k;

  __device__ DenseTile(const DenseArguments& arguments, char* shared)
      : a(arguments),
        memory(shared),
        pipeline(uint32_t(__cvta_generic_to_shared(shared))),
        full(pipeline + a.large_bytes + GROUPS * kColumnFloats * 4),
        empty(full + kMaxStages * 8),
        rank(cluster_cta_rank()),
        multicast_ctas(a.cluster_n.value * a.cluster_m),
        first_k(is_split_k() ? a.split_k.quotient(rank * a.k_blocks) : 0),
        last_k(is_split_k() ? a.split_k.quotient((rank + 1) * a.k_blocks) : a.k_blocks) {}

  __device__ bool is_split_k() const { return a.split_k.value > 1; }
  __device__ int rank_n() const { return a.cluster_n.remainder(rank); }
  __device__ int rank_m() const { return is_split_k() ? 0 : a.cluster_n.quotient(rank); }

  struct Origin {
    int pair, token;  // a tile's first pair of weight rows, and its first token
  };

  __device__ Origin origin_of(int tile) const {
    const int top = a.per_band.quotient(tile) * a.band.value, within = a.per_band.remainder(tile);
    const Divisor height = top + a.band.value > a.tiles_m ? a.last_band : a.band;
    return {(height.quotient(within) * a.cluster_n.value + rank_n()) * (kRows / 16),
            ((top + height.remainder(within)) * a.cluster_m + rank_m()) * kTokens};
  }

  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int tile = a.cluster.quotient(blockIdx.x); tile < a.tiles; tile += a.clusters) visit(tile);
  }

  __device__ void set_up() const {
    if (threadIdx.x == kConsumers)
      prefetch_tensor_map(a.w), prefetch_tensor_map(a.x), prefetch_tensor_map(a.out[0]);
    if (threadIdx.x < a.stages) {
      mbarrier_init(full + 8 * threadIdx.x, 2);
      mbarrier_init(empty + 8 * threadIdx.x, 4 * GROUPS * multicast_ctas);
      fence_mbarrier_init();
    }
    __syncthreads();
    if (multicast_ctas > 1) cluster_sync_relaxed();
  }

  // A producer's loop over one tile. For each K block it waits for a free stage, and then calls
  // load(the stage's address, its `full` barrier, k).
  template <typename Load>
  __device__ void fill(int& stage, int& parity, int bytes, Load load) const {
#pragma unroll 1
    for (int k = first_k; k < last_k; ++k) {
      mbarrier_wait(empty + 8 * stage, parity);
      mbarrier_arrive_expect_tx(full + 8 * stage, bytes);
      load(pipeline + stage * kStageBytes, full + 8 * stage, k);
      if (++stage == a.stages) stage = 0, parity ^= 1;
    }
  }

  // The weight producer. It skips `pdl_wait`, because earlier kernels do not write weights. With
  // multicast, each CTA loads its share of a weight tile for all the CTAs that use that tile.
  __device__ void load_weights() const {
    const int offset = rank_m() * a.own_pairs;
    uint16_t cta_mask = 0;
#pragma unroll 1
    for (int i = 0; a.cluster_m > 1 && i < a.cluster_m; ++i)
      cta_mask |= 1 << (i * a.cluster_n.value + rank_n());
    const uint64_t policy = a.tiles_m == 1 ? kEvictFirst : kEvictNormal;
    int stage = 0, parity = 1;
    for_each_tile([&](int tile) {
      const int pair = origin_of(tile).pair + offset;
      // The L2 prefetch leaves out the K blocks that the pipeline's first fill loads anyway.
      const int ahead_from = a.lookahead ? first_k + max(0, a.stages - a.lookahead) : last_k;
      fill(stage, parity, kWeightBytes, [&](uint32_t to, uint32_t barrier, int k) {
        tma_load_4d(to + offset * 16 * kBlockK, a.w, k * kBlockK, pair, barrier, cta_mask, policy);
        if (k >= ahead_from && k + a.lookahead < last_k) {
          tma_prefetch_4d(a.w, (k + a.lookahead) * kBlockK, pair);
        }
      });
    });
  }

  __device__ void load_tokens() const {
    const int offset = rank_n() * a.own_tokens;
    const int count = a.cluster_n.value;
    const uint16_t cta_mask = count > 1 ? ((1 << count) - 1) << rank_m() * count : 0;
    int stage = 0, parity = 1;
    for_each_tile([&](int tile) {
      const int token = origin_of(tile).token + offset;
      pdl_wait();
      // The signal follows the wait, so the next kernel can overlap this GEMM but no earlier one.
      pdl_launch_dependents();
      fill(stage, parity, kTokens * kTokenBytes, [&](uint32_t to, uint32_t barrier, int k) {
        tma_load_2d(to + kWeightBytes + offset * kTokenBytes, a.x, k * kBlockK, token, barrier,
                    cta_mask);
      });
    });
  }

  // A thread's epilogue inputs: the scale and bias of its two accumulator rows, and of the columns
  // that it loads on behalf of its warpgroup.
  struct Factors {
    static constexpr int kColumns = ceil_div(WIDTH, 128);
    Origin origin;
    float row_scale[2], column_scale[kColumns];
    Half row_bias[2], column_bias[kColumns];
  };

  __device__ void start_dequantizer(Dequantizer<1>& dequantizer, int tile) const {
    const int pair = origin_of(tile).pair + threadIdx.x / 32;
    dequantizer.start(first_k, false, [&](int, int half) {
      return 16 * pair < a.n ? first_row_of(a, pair, half) + threadIdx.x % 32 / 4 : 0;
    });
  }

  __device__ void load_factors(Factors& f, int tile) const {
    f.origin = origin_of(tile);
    const auto of_weight = [&](int index, float& scale, Half& bias) {
      const int pair = f.origin.pair + index / 16;
      const int row = first_row_of(a, pair, index / 8 % 2) + index % 8;
      if (!kW8A16 && 16 * pair < a.n) scale = a.w_scales[row];
      if (16 * pair < a.n && a.bias && first_k == 0) bias = a.bias[row];
    };
    const auto of_token = [&](int index, float& scale) {
      if (f.origin.token + index < a.m) scale = __ldcg(a.x_scales + f.origin.token + index);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x / 32 * 16 + 8 * i + threadIdx.x % 32 / 4;
      TOKENS_AS_A ? of_token(row, f.row_scale[i]) : of_weight(row, f.row_scale[i], f.row_bias[i]);
    }
#pragma unroll
    for (int i = 0; !kW8A16 && i < Factors::kColumns; ++i) {
      const int column = 128 * i + threadIdx.x % 128;
      TOKENS_AS_A ? of_weight(column, f.column_scale[i], f.column_bias[i])
              : of_token(column, f.column_scale[i]);
    }
  }

  // Scales the accumulators and adds the bias. Its barrier also ensures that the staging buffer, or
  // with split-K the whole pipeline, may be overwritten.
  __device__ void apply_factors(const Factors& f, float (&acc)[kAccumulators], int group) const {
    const int thread = threadIdx.x % 128;
    float* const columns = reinterpret_cast<float*>(memory + a.large_bytes) + group * kColumnFloats;
#pragma unroll
    for (int i = 0; i < Factors::kColumns; ++i) {
      if (kW8A16 || 128 * i + thread >= WIDTH) continue;
      columns[128 * i + thread] = f.column_scale[i];
      if (TOKENS_AS_A) columns[WIDTH + 128 * i + thread] = float(f.column_bias[i]);
    }
    if (thread == 0) tma_store_wait_read();
    is_split_k() ? named_barrier_sync<1, kConsumers>() : sync_warpgroup(group);
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const float2* const own = reinterpret_cast<const float2*>(columns) + 4 * j + thread % 4;
      const float2 scales = own[0], biases = own[TOKENS_AS_A ? WIDTH / 2 : 0];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float bias = TOKENS_AS_A ? (i % 2 ? biases.y : biases.x) : float(f.row_bias[i / 2]);
        float& value = acc[4 * j + i];
        value = kW8A16 ? value + bias
                       : fmaf(value * (i % 2 ? scales.y : scales.x), f.row_scale[i / 2], bias);
      }
    }
  }

  // A consumer's position in the pipeline.
  struct PipelineState {
    uint32_t release;  // stage 0's `empty` barrier in the CTA that this lane signals
    int stage, parity;
  };

  __device__ void mainloop_w8a8(float (&acc)[kAccumulators], PipelineState& state, Factors& factors,
                                int group, int tile) const {
    const int lane = threadIdx.x % 32;
    uint32_t promoted[kPromotes ? kAccumulators / 2 : 1] = {};
    // `lead` staggers the warpgroups' promotions, so that one's WGMMAs keep the tensor cores busy
    // while another promotes.
    for (int k = first_k, lead = min(2 * group, a.promote_slack);; lead = 0) {
      const int end = min(last_k, k + a.promote_every + lead);
      int previous = -1;
      fence_registers(acc);
#pragma unroll 1
      for (; k < end; ++k) {
        const uint32_t w = pipeline + state.stage * kStageBytes, x = w + kWeightBytes;
        const uint64_t rows = wgmma_descriptor((TOKENS_AS_A ? x : w) + group * 64 * kBlockK);
        const uint64_t columns = wgmma_descriptor(TOKENS_AS_A ? w : x);
        mbarrier_wait(full + 8 * state.stage, state.parity);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBlockK / 32; ++i) wgmma<WIDTH>(acc, rows + 2 * i, columns + 2 * i);
        wgmma_commit();
        // Wide tiles load the epilogue's factors here, so that the first WGMMAs are not delayed.
        if (kWide && k == first_k) load_factors(factors, tile);
        wgmma_wait<1>();
        if (previous >= 0 && lane < multicast_ctas) mbarrier_arrive(state.release + 8 * previous);
        previous = state.stage;
        if (++state.stage == a.stages) state.stage = 0, state.parity ^= 1;
      }
      wgmma_wait<0>();
      fence_registers(acc);
      if (lane < multicast_ctas) mbarrier_arrive(state.release + 8 * previous);
      if (!kPromotes || k == last_k) break;
      if constexpr (kPromotes) promote(acc, promoted);
    }
    if constexpr (kPromotes) {
      if (last_k - first_k > a.promote_every) {
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) acc[i] += promoted_part(promoted, i);
      }
    }
  }

  __device__ void mainloop_w8a16(float (&acc)[kAccumulators], PipelineState& state,
                                 Dequantizer<1>& dequantizer, int group) const {
    const auto acquire = [&] {
      const int stage = state.stage;
      mbarrier_wait(full + 8 * stage, state.parity);
      if (++state.stage == a.stages) state.stage = 0, state.parity ^= 1;
      return stage;
    };
    const uint64_t tokens = wgmma_descriptor(pipeline + kWeightBytes);
    const auto step = [&](int stage, int, const uint32_t (&fragment)[4], int i) {
      wgmma<WIDTH>(acc, fragment, tokens + stage * (kStageBytes / 16) + 2 * i);
    };
    const auto release = [&](int stage) {
      if (threadIdx.x % 32 < multicast_ctas) mbarrier_arrive(state.release + 8 * stage);
    };
    fence_registers(acc);
    dequantizer.mainloop(last_k - first_k, pipeline + group * 64 * kBlockK, kStageBytes, acquire,
                         step, release);
    fence_registers(acc);
  }

  __device__ void consume() const {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
    PipelineState state = {
        map_to_cta(empty, multicast_ctas > 1 ? min(lane, multicast_ctas - 1) : rank), 0, 0};
    Dequantizer<1> dequantizer(a.w_scales, a.k_blocks);
    if constexpr (kW8A16) start_dequantizer(dequantizer, a.cluster.quotient(blockIdx.x));
    pdl_wait();

    for_each_tile([&](int tile) {
      // The epilogue's factors are loaded before the mainloop, which hides their latency.
      Factors factors = {};
      if (!kWide || kW8A16) load_factors(factors, tile);
      float acc[kAccumulators] = {};
      if constexpr (kW8A16) {
        mainloop_w8a16(acc, state, dequantizer, group);
        start_dequantizer(dequantizer, min(tile + a.clusters, a.tiles - 1));
      } else {
        mainloop_w8a8(acc, state, factors, group, tile);
      }
      apply_factors(factors, acc, group);
      const Origin origin = factors.origin;
      if constexpr (TOKENS_AS_A) {
        store_tokens_as_a(acc, group, origin.pair, origin.token);
      } else if (is_split_k()) {
        reduce_split_k(acc, origin.pair, origin.token);
      } else if (a.gate.kind == kUngated) {
        store<kUngated>(acc, group, origin.pair, origin.token);
      } else if (a.gate.kind == kSwiglu) {
        store<kSwiglu>(acc, group, origin.pair, origin.token);
      } else {
        store<kGeneralGate>(acc, group, origin.pair, origin.token);
      }
    });
    if (threadIdx.x % 128 == 0) tma_store_wait_read();
  }

  __device__ uint32_t staging_of(int group) const {
    return pipeline + a.stages * kStageBytes + group * a.staging_bytes;
  }

  __device__ void store_box(int column, int token, uint32_t from) const {
    const bool second = column >= a.cut;
    tma_store_2d(a.out[second], column - (second ? a.cut : 0), token, from);
  }

  // The TOKENS_AS_A epilogue. A warpgroup writes its 64 tokens to shared memory in boxes of 32
  // columns, and TMA stores each box.
  __device__ void store_tokens_as_a(const float (&acc)[kAccumulators], int group, int pair,
                                    int token) const {
    constexpr int kBoxBytes = 64 * 64;
    const uint32_t staging = staging_of(group);
    const int thread = threadIdx.x % 128, row = thread / 32 * 16 + thread % 16;
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const int unit = j % 4 ^ row / 2 % 4;  // the swizzle
      const float* s = acc + 4 * j;
      const uint32_t to = staging + j / 4 * kBoxBytes + 64 * row + 16 * unit;
      stmatrix(to, pack(s[0], s[1]), pack(s[2], s[3]));
    }
    fence_proxy_async();
    sync_warpgroup(group);
#pragma unroll 1
    for (int box = 0; thread == 0 && box < WIDTH / 32; ++box) {
      store_box(16 * pair + 32 * box, token + 64 * group, staging + box * kBoxBytes);
    }
  }

  // The usual epilogue. A warpgroup transposes its 64 weight rows into shared memory, so that each
  // token's results are contiguous, and TMA stores them.
  template <GateKind GATED>
  __device__ void store(const float (&acc)[kAccumulators], int group, int first_pair,
                        int token) const {
    constexpr int kPitch = GATED ? 64 : 128, kHalf = kTokens / 16;
    const int thread = threadIdx.x % 128, warp = thread / 32, row = thread % 8;
    const int column = (first_pair + 4 * group) * (GATED ? 8 : 16);
    const uint32_t staging = staging_of(group);
    const int unit = GATED ? warp ^ (row / 2) : (2 * warp + thread / 8 % 2) ^ row;  // the swizzle
    uint32_t to = staging + row * kPitch + 16 * unit;
    auto flush = [&] {
      fence_proxy_async();
      sync_warpgroup(group);
      if (thread == 0) store_box(column, token, staging);
    };
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      if (j > 0 && j == kHalf && a.passes == 2) {
        flush();
        if (thread == 0) tma_store_wait_read();
        sync_warpgroup(group);
        token += 8 * kHalf, to -= 8 * kHalf * kPitch;
      }
      const float* s = acc + 4 * j;
      if constexpr (GATED != kUngated) {
        stmatrix_trans(to + 8 * j * kPitch,
                       pack(a.gate.apply<GATED>(s[0], s[2]), a.gate.apply<GATED>(s[1], s[3])));
      } else {
        stmatrix_trans(to + 8 * j * kPitch, pack(s[0], s[1]), pack(s[2], s[3]));
      }
    }
    flush();
  }

  // The split-K epilogue. Each CTA writes its float32 partial tile to its own shared memory. It
  // then adds up a share of the tile across all the cluster's CTAs, in rank order, and stores that
  // share.
  __device__ void reduce_split_k(const float (&acc)[kAccumulators], int first_pair,
                                 int token) const {
    const int lane = threadIdx.x % 32;
    float* const own = reinterpret_cast<float*>(memory) + 2 * (lane % 4) * kPartialPitch +
                       16 * (threadIdx.x / 32) + lane / 4;
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i)
      own[(i / 4 * 8 + i % 2) * kPartialPitch + i / 2 % 2 * 8] = acc[i];
    cluster_sync();

    constexpr int kPerToken = kRows / 8;  // an item is 4 rows from each half of a pair
    const int items = min(kTokens, a.m - token) * kPerToken;
#pragma unroll 1
    for (int item = rank * kConsumers + threadIdx.x; item < items;
         item += a.split_k.value * kConsumers) {
      const int t = item / kPerToken, pair = item % kPerToken / 2, quad = item % 2 * 4;
      const uint32_t at = pipeline + 4 * (t * kPartialPitch + 16 * pair + quad);
      float4 parts[2] = {};
#pragma unroll 4
      for (int split = 0; split < a.split_k.value; ++split) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float4 v = ld_shared_cluster(map_to_cta(at + 32 * i, split));
          parts[i] = {parts[i].x + v.x, parts[i].y + v.y, parts[i].z + v.z, parts[i].w + v.w};
        }
      }
      if (16 * (first_pair + pair) >= a.n) continue;
      const int column = (first_pair + pair) * (a.gate.kind ? 8 : 16) + quad;
      const bool second = column >= a.cut;
      const int64_t width = a.widths[second];
      uint2* const to = reinterpret_cast<uint2*>(a.out_data[second] + (token + t) * width + column -
                                                 (second ? a.cut : 0));
      const float4 p = parts[0], q = parts[1];
      if (a.gate.kind) {
        to[0] = {pack(a.gate(p.x, q.x), a.gate(p.y, q.y)),
                 pack(a.gate(p.z, q.z), a.gate(p.w, q.w))};
      } else {
        to[0] = {pack(p.x, p.y), pack(p.z, p.w)};
        to[2] = {pack(q.x, q.y), pack(q.z, q.w)};
      }
    }
  }
};

template <int GROUPS, int WIDTH, bool TOKENS_AS_A>
__global__ void __launch_bounds__(DenseTile<GROUPS, WIDTH, TOKENS_AS_A>::kThreads,
                                  DenseTile<GROUPS, WIDTH, TOKENS_AS_A>::kCtasPerSm)
    dense_gemm_kernel(const __grid_constant__ DenseArguments a) {
  using Tile = DenseTile<GROUPS, WIDTH, TOKENS_AS_A>;
  extern __shared__ __align__(1024) char shared[];
  const Tile tile(a, shared);
  tile.set_up();
  // The shuffle tells the compiler that the warp index is uniform across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= 4 * GROUPS) {
    if constexpr (Tile::kWide) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Tile::kProducerRegisters));
    }
    if (warp == 4 * GROUPS && elect_one()) tile.load_weights();
    if (warp == 4 * GROUPS + 1 && elect_one()) tile.load_tokens();
    __syncwarp();
    if (tile.is_split_k()) cluster_sync();
    if (a.cluster.value > 1) cluster_sync_relaxed();
  } else {
    if constexpr (Tile::kWide) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Tile::kConsumerRegisters));
    }
    tile.consume();
    // A CTA must not exit while another CTA of its cluster may still access its shared memory.
    if (a.cluster.value > 1) cluster_sync_relaxed();
  }
}

// What the launcher in dense.cu needs to know about one instantiation of the kernel.
struct DenseKernel {
  void (*function)(DenseArguments);
  int groups, width, tokens_as_a, threads, stage_bytes, partial_bytes, small_bytes;
  bool promotes;
};

template <int GROUPS, int WIDTH, bool TOKENS_AS_A>
DenseKernel describe_dense_kernel() {
  using Tile = DenseTile<GROUPS, WIDTH, TOKENS_AS_A>;
  return {dense_gemm_kernel<GROUPS, WIDTH, TOKENS_AS_A>,
          GROUPS,
          WIDTH,
          TOKENS_AS_A,
          Tile::kThreads,
          Tile::kStageBytes,
          Tile::kTokens * Tile::kPartialPitch * 4,
          Tile::kSmallBytes,
          Tile::kPromotes};
}

void register_dense_kernel(const DenseKernel& kernel);

}  // namespace mxfp8
