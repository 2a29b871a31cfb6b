// The grouped (MoE) GEMM on Hopper: a persistent, warp-specialized kernel. For each row r of out,
// with e its expert and s the row of x (the token) that it reads:
//
//   W8A8:   out[r] = (x[s] @ w[e].T) * x_scales[s] * w_scales[e] + bias[e]
//   W8A16:  out[r] = x[s] @ dequantize(w[e], w_scales[e]).T + bias[e]
//   gated:  out[r] = gate(columns below N / 2, the other columns)
//
// Layouts. x [tokens, K], w [E, N, K], the float32 bias [E, N] and the 16-bit out are row-major. In
// W8A8, x and w are E4M3 with one float32 scale per row. In W8A16, x is 16-bit and w is MXFP8 as
// dequant.cuh describes. Weight rows are loaded in pairs (see `first_row_of` in gemm.cuh).
// GroupedArguments in grouped_launch.cuh says how e and s are found.
//
// Tiles. The weights are WGMMA's A operand, in slabs of 64 rows, and the tokens its B operand. Each
// tile runs the narrowest WGMMA that holds its tokens, up to WIDEST. Each CTA derives its tiles
// from the routing, so the host never reads the routing. With many tokens, the two CTAs of a
// cluster take different tokens and share the weights by multicast, which spares L2's bandwidth.
//
// Warp roles. One producer warp loads weights by TMA into a multi-stage shared-memory pipeline, and
// three more gather tokens into it with cp.async. GROUPS consumer warpgroups run WGMMA on SLABS
// slabs each, apply the scales and bias, and store the result.
//
// The kernel is built from CuTe's atoms and CUTLASS's barriers, because CUTLASS's own grouped GEMMs
// can neither gather rows nor vary the tile width.
#pragma once

#include <cute/tensor.hpp>
// CUTLASS's other headers need cute/tensor.hpp to come first.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/atom/mma_atom.hpp>
// The WGMMAs of the less common widths. CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED would bring in their
// sparse forms too, whose headers take as long again to compile.
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/atom/mma_traits_sm90_gmma_ext.hpp>

#include "dequant.cuh"
#include "grouped_launch.cuh"

namespace mxfp8 {

// `Wgmma<WIDTH>::Atom` is CuTe's WGMMA for that many tokens, in this library's mode and type.
template <int WIDTH>
struct Wgmma;
#if !defined(MXFP8_WEIGHT_ONLY)
#define MXFP8_ATOM(n) MMA_64x##n##x32_F32E4M3E4M3_SS_TN<>
#elif defined(MXFP8_FLOAT16)
#define MXFP8_ATOM(n) MMA_64x##n##x16_F32F16F16_RS<cute::GMMA::Major::K, cute::GMMA::Major::K>
#else
#define MXFP8_ATOM(n) MMA_64x##n##x16_F32BF16BF16_RS<cute::GMMA::Major::K, cute::GMMA::Major::K>
#endif
#define MXFP8_WGMMA(n)                            \
  template <>                                     \
  struct Wgmma<n> {                               \
    using Atom = cute::SM90::GMMA::MXFP8_ATOM(n); \
  };
#define MXFP8_WGMMAS(a, b, c, d) MXFP8_WGMMA(a) MXFP8_WGMMA(b) MXFP8_WGMMA(c) MXFP8_WGMMA(d)
MXFP8_WGMMAS(16, 32, 48, 64)
MXFP8_WGMMAS(80, 96, 112, 128)
MXFP8_WGMMAS(144, 160, 176, 192)
MXFP8_WGMMAS(208, 224, 240, 256)

// One output tile: a range of one expert's weight rows, and a range of that expert's tokens.
struct Work {
  int expert, pair;  // `pair` is the tile's first pair of weight rows
  int row, count;    // the tile's first row of out, and its number of rows
  int source;        // the first row of x, unless the rows are gathered
  bool exclusive;    // whether no other tile reads these weights
};

// Iterates over this CTA's tiles, each of PAIRS pairs of weight rows. All lanes of a warp must call
// it together, and all get the same tile.
template <int PAIRS, bool MAY_MULTICAST>
class TileScheduler {
 public:
  // Builds the table in shared memory, with one entry per group of rows. Its x is the number of
  // token tiles up to and including that group. Its y is the row past the group's last if the rows
  // are sorted, and otherwise the group's expert.
  __device__ static void fill(const GroupedArguments& a, int2* table) {
    const int* const routes = static_cast<const int*>(a.routes);
    const int own = threadIdx.x;
    if (a.id_bytes == 0) {
      // This load is issued early, so that its latency overlaps that of the loads in `tiles_of`.
      const int end = own < a.groups ? __ldcg(routes + own) : 0;
      const auto tiles_of = [&](int group) {
        const int rows = __ldcg(routes + group) - (group ? __ldcg(routes + group - 1) : 0);
        return a.capacity.quotient(rows + a.capacity.value - 1);
      };
      prefix_sums(a.groups, tiles_of, [&](int group, int tiles) {
        table[group] = {tiles, group == own ? end : __ldcg(routes + min(group, a.groups - 1))};
      });
    } else if (own < 32) {
      const int64_t id = own >= a.groups   ? -1
                         : a.id_bytes == 4 ? __ldcg(routes + own)
                                           : __ldcg(static_cast<const long long*>(a.routes) + own);
      table[own] = {__popc(__ballot_sync(~0u, id >= 0 && id < a.experts) << (31 - own)), int(id)};
    }
  }

  __device__ TileScheduler(const GroupedArguments& arguments, const int2* table)
      : a(arguments), table_(table), total_(uniform(table[a.groups - 1].x * a.tiles_n)) {}

  // Returns the next tile, or one with a count of 0 after the last. The token tiles that read the
  // same weights are numbered consecutively, so they run at the same time and share them in L2.
  __device__ Work next() {
    if (tile_ >= total_) return {};
    uint32_t past;
    while (!(past = __ballot_sync(~0u, table_[first_ + threadIdx.x % 32].x * a.tiles_n > tile_)))
      first_ += 32;
    const int group = first_ + __ffs(past) - 1;
    const int2 end = table_[group], begin = group ? table_[group - 1] : int2{};
    const uint32_t tiles = end.x - begin.x, within = tile_ - begin.x * a.tiles_n;
    tile_ += gridDim.x >> multicasts();
    Work work = {group, int(within) * PAIRS, begin.y, end.y - begin.y, begin.y, true};
    if (a.id_bytes) {
      work = {end.y, work.pair, group, 1, a.repeat.quotient(group), true};
    } else if (const uint32_t parts = tiles << multicasts(); parts > 1) {
      const int width = ceil_div<uint32_t>(work.count, kWidthStep * parts) * kWidthStep;
      const int part = (within % tiles << multicasts()) + (blockIdx.x & multicasts());
      // A CTA with no tokens left must still serve its cluster, so it computes the last one again.
      const int skipped = min(part * width, work.count - 1), row = work.row + skipped;
      work = {group, int(within / tiles) * PAIRS, row, min(width, work.count - skipped), row};
    }
    if (a.masked_rows) work.row += group * a.masked_rows - begin.y;
    work.count = uniform(work.count);
    return work;
  }

  // Sets sources[i] to the row of x for the tile's token first + STEP * i, or to -1 past the last.
  template <int STEP, int COUNT>
  __device__ void find_sources(int (&sources)[COUNT], const Work& work, int first) const {
    const int* const gather = a.gather + work.row + first;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const bool exists = STEP * i < work.count - first;
      sources[i] = exists ? work.source + first + STEP * i : -1;
      if (exists && a.gather) sources[i] = __ldcg(gather + STEP * i);
    }
  }

 private:
  __device__ int multicasts() const { return MAY_MULTICAST ? a.multicasts : 0; }
  __device__ static int uniform(int value) { return __shfl_sync(~0u, value, 0); }

  const GroupedArguments& a;
  const int2* const table_;
  const int total_;
  int tile_ = blockIdx.x >> multicasts(), first_ = 0;
};

template <int GROUPS, int SLABS, int WIDEST>
struct GroupedTile {
  using Wide = std::conditional_t<std::is_same_v<Half, __half>, cute::half_t, cute::bfloat16_t>;
  using Element = std::conditional_t<kW8A16, Wide, cutlass::float_e4m3_t>;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  static constexpr int kRows = 64 * GROUPS * SLABS, kWeightBytes = kRows * kBlockK;
  static constexpr bool kMayMulticast = !kW8A16 && SLABS == 2;  // it gains nothing elsewhere
  using Scheduler = TileScheduler<kRows / 16, kMayMulticast>;
  static constexpr int kAccumulators = SLABS * WIDEST / 2;
  // The largest tiles have no registers left for promotion, so grouped.cu limits their K.
  static constexpr bool kPromotes = !kW8A16 && kAccumulators <= 128;
  // Whether the consumers need to take registers from the producers.
  static constexpr bool kWide = WIDEST > 32;
  static constexpr int kConsumers = 128 * GROUPS, kGatherers = 96, kThreads = kConsumers + 128;
  static constexpr int kPitch = 128 * SLABS;  // bytes per token in the output staging buffer
  static constexpr int kColumns = ceil_div(WIDEST, 128);

  // The shared memory after the pipeline's stages. The scheduler's table follows it.
  struct Small {
    uint4 staging[GROUPS][2][kWidthStep * kPitch / 16];
    float token_scales[GROUPS][WIDEST];
    uint64_t full[kMaxGroupedStages], empty[kMaxGroupedStages];
  };

  struct PipelineState {
    int stage, parity;
    __device__ void advance(int stages) {
      if (++stage == stages) stage = 0, parity ^= 1;
    }
  };

  const GroupedArguments& a;
  char* const pipeline;
  Small& small;

  __device__ GroupedTile(const GroupedArguments& arguments, char* shared)
      : a(arguments),
        pipeline(shared),
        small(*reinterpret_cast<Small*>(shared + a.stages * a.stage_bytes)) {}

  __device__ int2* table() const { return reinterpret_cast<int2*>(&small + 1); }
  __device__ Scheduler scheduler() const { return {a, table()}; }

  // A CTA's barriers must exist for as long as the other CTA of its cluster may signal them.
  __device__ void sync_cluster() const {
    __syncwarp();
    if (kMayMulticast && a.multicasts) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  }

  // Hands a stage back to the producers of each CTA that loads into it.
  __device__ void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if constexpr (kMayMulticast) {
      Empty::arrive(small.empty + stage, lane, lane <= a.multicasts);
    } else if (lane == 0) {
      Empty::arrive(small.empty + stage);
    }
  }

  // DRAM is idle while the router and the sort run. If most experts will be chosen, that time can
  // load the first ones.
  __device__ void prefetch_first_experts() const {
    if (blockIdx.x >= a.prefetching_ctas || threadIdx.x >= 32) return;
    for (int chunk = threadIdx.x * a.prefetching_ctas + blockIdx.x; chunk < a.prefetched_chunks;
         chunk += 32 * a.prefetching_ctas) {
      prefetch_l2(a.weights + chunk * kPrefetchChunk, kPrefetchChunk);
    }
  }

  __device__ void set_up() const {
    if (threadIdx.x == kConsumers) cute::prefetch_tma_descriptor(&a.w);
    if (threadIdx.x < a.stages) {
      Full::init(small.full + threadIdx.x, 1 + kGatherers);
      Empty::init(small.empty + threadIdx.x, 4 * GROUPS << a.multicasts);
      cutlass::arch::fence_barrier_init();
    }
    sync_cluster();
    if (!a.routed_earlier) prefetch_first_experts(), pdl_wait();
    Scheduler::fill(a, table());
    __syncthreads();
  }

  // Prefetches a W8A16 tile's weight scales into L2, so that its mainloop does not begin by waiting
  // for DRAM. Each lane prefetches the scales of 8 rows.
  __device__ void prefetch_scales(const Work& work) const {
    const int lane = threadIdx.x % 32, pair = work.pair + lane / 2, pitch = a.k / 32;
    if (lane < kRows / 8 && 16 * pair < a.n) {
      const char* const first =
          reinterpret_cast<const char*>(a.w_scales) + first_row(work, pair, lane % 2) * pitch;
#pragma unroll 1
      for (int i = 0; i < 8 * pitch; i += 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + i));
    }
    __syncwarp();
  }

  // The weight producer. With `routed_earlier` it has not passed a `pdl_wait`, so its loads overlap
  // the preceding kernels.
  __device__ void load_weights() const {
    using Hint = cute::TMA::CacheHintSm90;
    const int rank = blockIdx.x & a.multicasts;
    auto tiles = scheduler();
    PipelineState state = {0, 1};
    for (Work work = tiles.next(); work.count; work = tiles.next()) {
      const auto hint = uint64_t(work.exclusive ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
      if constexpr (kW8A16) prefetch_scales(work);
#pragma unroll 1
      for (int k = 0; k < a.k; k += kBlockK, state.advance(a.stages)) {
        Empty::wait(small.empty + state.stage, state.parity);
        if (!cute::elect_one_sync()) continue;
        Full::arrive_and_expect_tx(small.full + state.stage, kWeightBytes);
        char* const to = pipeline + state.stage * a.stage_bytes + rank * kWeightBytes / 2;
        uint64_t* const full = small.full + state.stage;
        const int pair = work.pair + rank * kRows / 32;
        if (kMayMulticast && a.multicasts) {
          cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&a.w, full, 0b11, hint, to, k, 0, 0, pair,
                                                 work.expert);
        } else {
          cute::SM90_TMA_LOAD_5D::copy(&a.w, full, hint, to, k, 0, 0, pair, work.expert);
        }
      }
    }
  }

  // The token producers. Eight threads copy one token's 128 bytes of a K block. A stage's rows past
  // the tile's count keep stale data, which reaches only accumulators that are never stored.
  __device__ void gather_tokens() const {
    constexpr int kPerPass = kGatherers / 8, kPasses = ceil_div(WIDEST, kPerPass);
    using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;
    const int thread = threadIdx.x - kConsumers - 32, token = thread / 8, unit = thread % 8;
    const int pitch = a.k * kTokenElementBytes;
    auto tiles = scheduler();
    PipelineState state = {0, 1};
    Work work = tiles.next();
    pdl_wait();
    // The signal follows the wait, so later kernels find the routing complete, even under PDL.
    pdl_launch_dependents();
    for (; work.count; work = tiles.next()) {
      int sources[kPasses];
      tiles.template find_sources<kPerPass>(sources, work, token);
#pragma unroll 1
      for (int k = 16 * unit; k < pitch + 16 * unit; k += kTokenBytes, state.advance(a.stages)) {
        const char* const from = a.x + (k < pitch ? k : 0);
        char* const to =
            pipeline + state.stage * a.stage_bytes + kWeightBytes + token * kTokenBytes;
        char* const swizzled[2] = {to + 16 * (unit ^ token % 8), to + 16 * (unit ^ token % 8 ^ 4)};
        Empty::wait(small.empty + state.stage, state.parity);
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (i % 4 == 2 && kPerPass * i >= work.count) break;
          // The address is computed in asm. Otherwise the compiler would keep every row's address
          // across the K loop, and run out of registers.
          const uint4* row;
          asm volatile("mad.wide.s32 %0, %1, %2, %3;"
                       : "=l"(row)
                       : "r"(sources[i]), "r"(pitch), "l"(from));
          uint4& place = *reinterpret_cast<uint4*>(swizzled[i % 2] + kPerPass * i * kTokenBytes);
          if (sources[i] >= 0) Copy::copy(*row, place, k < pitch);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(small.full + state.stage);
      }
    }
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
  }

  template <int ROWS>
  __device__ static auto operand(char* address) {
    using namespace cute;
    const auto layout =
        tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<ROWS>, Int<kBlockK>>{});
    return make_tensor(make_smem_ptr(reinterpret_cast<Element*>(address)), layout);
  }

  template <int WIDTH>
  __device__ static auto as_acc_tensor(float (&acc)[kAccumulators]) {
    using namespace cute;
    return make_tensor(make_rmem_ptr(acc),
                       Layout<Shape<Shape<_2, _2, Int<WIDTH / 8>>, Int<SLABS>, _1>,
                              Stride<Stride<_1, _2, _4>, Int<WIDEST / 2>, _0>>{});
  }

  // Runs the WGMMAs of `k_blocks` stages, with the narrowest instruction that holds `count` tokens.
  // With `overwrites`, the first WGMMA replaces the accumulators instead of adding to them.
  template <int WIDTH = kWidthStep>
  __device__ void accumulate(float (&acc)[kAccumulators], PipelineState& state, int group,
                             int count, int k_blocks, bool overwrites) const {
    using namespace cute;
    if constexpr (WIDTH < WIDEST) {
      if (count > WIDTH)
        return accumulate<WIDTH + kWidthStep>(acc, state, group, count, k_blocks, overwrites);
    }
    auto mma = make_tiled_mma(typename Wgmma<WIDTH>::Atom{});
    const auto slice = mma.get_slice(0);
    const auto w =
        slice.partition_fragment_A(operand<64 * SLABS>(pipeline + group * kWeightBytes / GROUPS));
    const auto x = slice.partition_fragment_B(operand<WIDTH>(pipeline + kWeightBytes));
    auto acc_tensor = as_acc_tensor<WIDTH>(acc);
    mma.accumulate_ = overwrites ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
    int previous = -1;
    warpgroup_fence_operand(acc_tensor);
#pragma unroll 1
    do {
      const int offset = state.stage * a.stage_bytes / 16;
      const auto stage_w = make_tensor(w.data() + offset, w.layout());
      const auto stage_x = make_tensor(x.data() + offset, x.layout());
      Full::wait(small.full + state.stage, state.parity);
      warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBlockK / 32; ++i) {
        gemm(mma, stage_w(_, _, i), stage_x(_, _, i), acc_tensor);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (previous >= 0) release(previous);
      previous = state.stage;
      state.advance(a.stages);
    } while (--k_blocks);
    warpgroup_wait<0>();
    warpgroup_fence_operand(acc_tensor);
    release(previous);
  }

  __device__ void mainloop_w8a8(float (&acc)[kAccumulators], PipelineState& state, int group,
                                int count) const {
    if constexpr (!kPromotes) return accumulate(acc, state, group, count, a.k_blocks, true);
    uint32_t promoted[kAccumulators / 2] = {};
#pragma unroll 1
    for (int left = a.k_blocks;; left -= a.promote_every) {
      accumulate(acc, state, group, count, min(left, a.promote_every), left == a.k_blocks);
      if (left <= a.promote_every) break;
      promote(acc, promoted);
    }
    if (a.k_blocks > a.promote_every) {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] += promoted_part(promoted, i);
    }
  }

  template <int WIDTH = kWidthStep>
  __device__ __forceinline__ void mainloop_w8a16(float (&acc)[kAccumulators], PipelineState& state,
                                                 int group, int count,
                                                 Dequantizer<SLABS>& dequantizer) const {
    using namespace cute;
    if constexpr (WIDTH < WIDEST) {
      if (count > WIDTH)
        return mainloop_w8a16<WIDTH + kWidthStep>(acc, state, group, count, dequantizer);
    }
    auto mma = make_tiled_mma(typename Wgmma<WIDTH>::Atom{});
    const auto x = mma.get_slice(0).partition_fragment_B(operand<WIDTH>(pipeline + kWeightBytes));
    auto acc_tensor = as_acc_tensor<WIDTH>(acc);
    mma.accumulate_ = GMMA::ScaleOut::Zero;
    const auto acquire = [&] {
      const int stage = state.stage;
      Full::wait(small.full + stage, state.parity);
      state.advance(a.stages);
      return stage;
    };
    const auto step = [&](int stage, int slab, uint32_t (&fragment)[4], int i) {
      const auto stage_x = make_tensor(x.data() + stage * (a.stage_bytes / 16), x.layout());
      const auto w = make_tensor(make_rmem_ptr<Element>(fragment), Shape<_8>{});
      gemm(mma, w, stage_x(_, 0, i), acc_tensor(_, slab, 0));
      if (slab == SLABS - 1) mma.accumulate_ = GMMA::ScaleOut::One;
    };
    const auto finish = [&](int stage) { release(stage); };
    const uint32_t weights = cast_smem_ptr_to_uint(pipeline + group * kWeightBytes / GROUPS);
    warpgroup_fence_operand(acc_tensor);
    dequantizer.mainloop(a.k_blocks, weights, a.stage_bytes, acquire, step, finish);
    warpgroup_fence_operand(acc_tensor);
  }

  __device__ static int pair_of(const Work& work, int group, int slab) {
    return work.pair + 4 * (SLABS * group + slab) + threadIdx.x / 32 % 4;
  }

  // The first weight row in that half of a pair, counted across all experts.
  __device__ int64_t first_row(const Work& work, int pair, int half) const {
    return int64_t(work.expert) * a.n + first_row_of(a, pair, half);
  }

  __device__ int64_t own_row(const Work& work, int pair, int half) const {
    return first_row(work, pair, half) + threadIdx.x % 32 / 4;
  }

  __device__ void start_dequantizer(Dequantizer<SLABS>& dequantizer, const Work& work,
                                    int group) const {
    dequantizer.start(0, work.exclusive, [&](int slab, int half) {
      const int pair = pair_of(work, group, slab);
      return 16 * pair < a.n ? own_row(work, pair, half) : 0;
    });
  }

  // A thread's epilogue inputs: the scale and bias of its two weight rows in each slab.
  struct Factors {
    float scale[SLABS][2], bias[SLABS][2];
  };

  __device__ Factors load_factors(const Work& work, int group) const {
    Factors f = {};
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const int pair = pair_of(work, group, i / 2), half = i % 2;
      const int64_t at = own_row(work, pair, half);
      if (!kW8A16 && 16 * pair < a.n) f.scale[i / 2][half] = a.w_scales[at];
      if (16 * pair < a.n && a.bias) f.bias[i / 2][half] = a.bias[at];
    }
    return f;
  }

  // The barrier ids are constants: an id in a register would make the kernel reserve all sixteen.
  __device__ static void sync_group(int group) {
    using Id = cutlass::arch::ReservedNamedBarriers;
    group == 0 ? cutlass::arch::NamedBarrier::sync(128, Id::EpilogueBarrier)
               : cutlass::arch::NamedBarrier::sync(128, Id::TransposeBarrier);
  }

  // The epilogue. It scales the accumulators, adds the bias and transposes 16 tokens at a time
  // through shared memory. It uses ordinary stores, because a TMA store writes a whole box and
  // would run past an expert's last row.
  template <GateKind GATED>
  __device__ void store(const float (&acc)[kAccumulators], const Factors& f, const Work& work,
                        int group) const {
    constexpr int kUnits = (GATED ? 4 : 8) * SLABS;  // 16-byte units per token
    constexpr int kTokensAtOnce = 128 / kUnits, kStores = ceil_div(kWidthStep, kTokensAtOnce);
    const int thread = threadIdx.x % 128, warp = thread / 32, lane = thread % 32;
    const int token = thread / kUnits, unit = thread % kUnits, width = GATED ? a.n / 2 : a.n;
    const int column = (work.pair + 4 * SLABS * group) * (GATED ? 8 : 16) + 8 * unit;
    const int own_tokens = column < width && token < kWidthStep ? work.count - token : 0;
    Half* out = a.out + int64_t(work.row + token) * width + column;
    uint4 read[kStores];
    const auto write = [&](int first) {
#pragma unroll
      for (int i = 0; i < kStores; ++i) {
        if (first + i * kTokensAtOnce < own_tokens)
          *reinterpret_cast<uint4*>(out + int64_t(first + i * kTokensAtOnce) * width) = read[i];
      }
    };
    const auto place = [&](int chunk, int row, int unit) -> uint4& {
      return small.staging[group][chunk % 2][row * kPitch / 16 + (unit ^ row % 8)];
    };
    int chunk = 0;
#pragma unroll
    for (; chunk < WIDEST / kWidthStep; ++chunk) {
      if (chunk && kWidthStep * chunk >= work.count) break;
      const float2* const scales =
          reinterpret_cast<const float2*>(small.token_scales[group] + kWidthStep * chunk) +
          lane % 4;
      const float2 token_scales[2] = {scales[0], scales[4]};
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        float v[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float scale = i % 2 ? token_scales[i / 4].y : token_scales[i / 4].x;
          const float value = acc[slab * WIDEST / 2 + 8 * chunk + i];
          const float bias = f.bias[slab][i / 2 % 2];
          v[i] = kW8A16 ? value + bias : fmaf(value * scale, f.scale[slab][i / 2 % 2], bias);
        }
        if constexpr (GATED != kUngated) {
          cute::SM90_U16x4_STSM_T::copy(
              pack(a.gate.apply<GATED>(v[0], v[2]), a.gate.apply<GATED>(v[1], v[3])),
              pack(a.gate.apply<GATED>(v[4], v[6]), a.gate.apply<GATED>(v[5], v[7])),
              reinterpret_cast<cute::uint128_t&>(place(chunk, lane % 16, 4 * slab + warp)));
        } else {
          uint4& to = place(chunk, lane / 16 * 8 + lane % 8, 8 * slab + 2 * warp + lane / 8 % 2);
          cute::SM90_U16x8_STSM_T::copy(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]),
                                        pack(v[6], v[7]), reinterpret_cast<cute::uint128_t&>(to));
        }
      }
      // The previous chunk is stored only now, which hides the latency of its shared-memory read.
      if (chunk) write(kWidthStep * (chunk - 1));
      sync_group(group);
#pragma unroll
      for (int i = 0; i < kStores; ++i)
        read[i] = place(chunk, (token + i * kTokensAtOnce) % kWidthStep, unit);
    }
    write(kWidthStep * (chunk - 1));
  }

  __device__ void consume() const {
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
    auto tiles = scheduler();
    PipelineState state = {0, 0};
    // The next tile's gather indices are loaded one tile ahead, so the mainloop hides their
    // latency.
    Work next;
    int sources[kColumns];
    const auto look_ahead = [&] {
      next = tiles.next();
      if (!kW8A16) tiles.template find_sources<128>(sources, next, thread);
    };
    look_ahead();
    Dequantizer<SLABS> dequantizer(a.w_scales, a.k_blocks);
    if constexpr (kW8A16) start_dequantizer(dequantizer, next, group);
    pdl_wait();
    // With a short K, a head start lets each warpgroup's WGMMAs overlap the other's epilogue.
    if (kMayMulticast && a.multicasts && group && a.k_blocks <= 8) __nanosleep(400);
    float acc[kAccumulators] = {};
    while (next.count) {
      const Work work = next;
      const Factors factors = load_factors(work, group);
      float scales[kColumns];
#pragma unroll
      for (int i = 0; !kW8A16 && i < kColumns; ++i)
        scales[i] = sources[i] < 0 ? 0.0f : __ldcg(a.x_scales + sources[i]);
      look_ahead();

      if constexpr (kW8A16) {
        mainloop_w8a16(acc, state, group, work.count, dequantizer);
        start_dequantizer(dequantizer, next, group);
      } else {
        mainloop_w8a8(acc, state, group, work.count);
      }

#pragma unroll
      for (int i = 0; !kW8A16 && i < kColumns; ++i) {
        if (128 * i + thread < WIDEST) small.token_scales[group][128 * i + thread] = scales[i];
      }
      sync_group(group);
      if (a.gate.kind == kUngated) {
        store<kUngated>(acc, factors, work, group);
      } else if (a.gate.kind == kSwiglu) {
        store<kSwiglu>(acc, factors, work, group);
      } else {
        store<kGeneralGate>(acc, factors, work, group);
      }
    }
  }
};

template <int GROUPS, int SLABS, int WIDEST>
__global__ void __launch_bounds__(GroupedTile<GROUPS, SLABS, WIDEST>::kThreads,
                                  GroupedTile<GROUPS, SLABS, WIDEST>::kWide ? 1 : 4 - GROUPS)
    grouped_gemm_kernel(const __grid_constant__ GroupedArguments a) {
  using Tile = GroupedTile<GROUPS, SLABS, WIDEST>;
  static_assert(GROUPS <= 2 && Tile::kAccumulators <= 144);
  extern __shared__ __align__(1024) char shared[];
  const Tile tile(a, shared);
  tile.set_up();
  const int warp = cutlass::canonical_warp_idx_sync();
  if (warp >= 4 * GROUPS) {
    if constexpr (Tile::kWide) cutlass::arch::warpgroup_reg_dealloc<56>();
    warp == 4 * GROUPS ? tile.load_weights() : tile.gather_tokens();
    tile.sync_cluster();
  } else {
    if constexpr (Tile::kWide) cutlass::arch::warpgroup_reg_alloc<224>();
    tile.consume();
    tile.sync_cluster();
  }
}

template <int GROUPS, int SLABS, int WIDEST>
GroupedKernel describe_grouped_kernel() {
  using Tile = GroupedTile<GROUPS, SLABS, WIDEST>;
  return {grouped_gemm_kernel<GROUPS, SLABS, WIDEST>,
          GROUPS,
          SLABS,
          WIDEST,
          Tile::kThreads,
          sizeof(typename Tile::Small),
          Tile::kPromotes,
          Tile::kMayMulticast};
}

}  // namespace mxfp8
