// The parts of Hopper's GEMV kernels, which multiply a weight by at most four tokens.
//
// With so few tokens a layer's time is the time to read its weights plus the latency of each
// launch. So each CTA normalizes and quantizes the tokens for itself, which saves those launches,
// and it starts to load its weights before the previous kernel has finished.
//
// Work. A tile is two groups of 8 weight rows, and a step is 128 bytes of each of those rows. A CTA
// owns whole tiles, and its warps take equal, consecutive shares of their steps. Each warp streams
// its steps through a cp.async pipeline of its own, so the mainloop has no barrier. The warps'
// partial sums are added in warp order, so the result is deterministic.
//
// An SM loads about 35 GB/s this way, so the CTAs must be spread over the SMs. TMA is no faster,
// with boxes as small as one step.
//
// Arithmetic. The weights are converted to float16 and are the A operand of mma.m16n8k16, which
// accumulates in float32. A thread reads 16 consecutive bytes of a row, so one MMA spans two blocks
// of 32 weights. Columns 0 to 3 of B hold the tokens for the first block and columns 4 to 7 those
// for the second, with zeros elsewhere. Each accumulator thus belongs to one block and one scale.
#pragma once

#include <algorithm>

#include "common.cuh"
#include "rows.cuh"

namespace mxfp8 {

enum class Weights {
  kFolded,  // E4M3 with a float32 scale per row. The tokens are quantized to E4M3.
  kMxfp8,   // E4M3 in `layouts.Interleaved` with E8M0 block scales. The tokens keep their values.
  kHalf,    // the activations' own 16-bit type
  kFloat,   // float32
};

__host__ __device__ constexpr int bytes_of(Weights weights) {
  return weights == Weights::kFloat ? 4 : weights == Weights::kHalf ? 2 : 1;
}

constexpr int kWarps = 16, kThreads = 32 * kWarps, kStages = 3, kMaxTokens = 4;
constexpr int kRowStep = 128, kStepBytes = 16 * kRowStep;
constexpr int kMaxGemvSharedBytes = 200 << 10;
// An SM cannot hold two CTAs that ask for this much. It has room for two smaller ones, so that
// kernels overlap, but two CTAs of the same kernel on one SM take twice as long to load.
constexpr int kOverHalfSharedBytes = 113 << 10;
// A stage holds one step, and for MXFP8 then the four block scales of each of its rows.
__host__ __device__ constexpr int stage_bytes(Weights weights) {
  return kStepBytes + (weights == Weights::kMxfp8 ? kRowStep : 0);
}
// How many 16-byte vectors of the input a thread holds, without and with a norm.
template <bool NORM>
constexpr int kVectors = NORM ? 2 : 4;
// With MXFP8 weights a token is scaled to this multiple of E4M3's range. float16 then holds every
// bfloat16 value down to 2^-30 of the token's largest exactly.
constexpr float kHeadroom = 64.0f;

// How a CTA divides its work and its shared memory. The pipelines come first in that memory.
struct GemvLayout {
  int tiles;             // in a CTA
  Divisor steps, share;  // in a tile, and for a warp
  Divisor columns;       // the tokens that each tile is multiplied by
  int stages;
  int row_shift;  // log2 of the number of threads that prepare one row of the input
  int pitch;      // of the prepared rows, in bytes
  int rows_at, partials_at, bytes;

  GemvLayout(Weights weights, int tiles, int k, int rows, int tokens)
      : tiles(tiles),
        steps(k * bytes_of(weights) / kRowStep),
        share(ceil_div(tiles * steps.value, kWarps)),
        columns(tokens),
        stages(std::min(kStages, share.value)),
        row_shift(9),
        pitch(2 * k + 16) {  // the padding puts two tokens' loads on different banks
    while (rows << row_shift > kThreads) --row_shift;
    rows_at = kWarps * stages * stage_bytes(weights);
    partials_at = rows_at + rows * pitch;
    bytes = partials_at + (tiles + kWarps - 1) * tokens * 16 * 4;
  }

  bool holds_rows(int k, bool norm) const {
    return row_shift >= 5 && k / 8 <= (norm ? kVectors<true> : kVectors<false>) << row_shift;
  }
};

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Hides where a value came from, so that the compiler keeps it and does not recompute it in a loop.
__device__ inline uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ const T& shared_at(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

__device__ inline void cp_async_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void cp_async_4(void* to, const void* from) {
  cp_async_4(shared_address(to), from);
}

// It takes no L2 eviction hint, because ptxas encodes an illegal instruction if it combines one
// with a warp-uniform offset of the shared address.
__device__ inline void cp_async_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Reads each line of a kernel's parameter, so that no read after `pdl_wait` misses the cache.
template <typename Parameter>
__device__ void prefetch_parameter(const Parameter& parameter) {
  int any = 0;
#pragma unroll
  for (int at = 0; at < sizeof(Parameter) / 4; at += 8)
    any |= reinterpret_cast<const int*>(&parameter)[at];
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, 0; @p nanosleep.u32 0; }" ::"r"(any));
}

__device__ inline uint2 e4m3_to_f16(uint32_t four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

template <bool BFLOAT16>
__device__ void mma(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define MXFP8_MMA(type)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (BFLOAT16) {
    MXFP8_MMA("bf16");
  } else {
    MXFP8_MMA("f16");
  }
#undef MXFP8_MMA
}

// Two float32 weights of each of two rows, times two activations, which TF32 holds exactly. The
// weights go in as a TF32 part and its remainder, which together keep 21 bits.
__device__ inline void mma_float(float (&d)[4], uint4 a, float2 b) {
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const auto of = [&](uint32_t bits) {
      const uint32_t top = bits & 0xFFFFE000;
      return part ? __float_as_uint(__uint_as_float(bits) - __uint_as_float(top)) : top;
    };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(of(a.x)), "r"(of(a.y)), "r"(of(a.z)), "r"(of(a.w)), "r"(__float_as_uint(b.x)),
          "r"(__float_as_uint(b.y)));
  }
}

// The rows that a CTA multiplies: x, or with a norm, rmsnorm(x + residual) * (weight + offset) in
// the 16-bit type. Rows of x are `stride` vectors apart, and all other tensors are contiguous.
struct GemvInput {
  const uint4 *x, *residual, *weight;
  int64_t stride;
  int first_row, rows, k;
  float epsilon, offset;
  // With a norm, these receive x + residual, the norm's result and its quantized form, if not null.
  // The sum cannot replace the residual, because other CTAs may not have read that yet.
  uint4 *sum, *normalized;
  uint2* values;
  float* scales;

  __device__ void prefetch_weight() const {
    if (blockIdx.x == 0 && threadIdx.x == 0) prefetch_l2(weight, 2 * k);
  }
};

// Eight values of a row, in the form and the place in which the mainloop reads them.
template <Weights WEIGHTS>
__device__ uint4 as_operand(const uint4& packed, float factor) {
  if constexpr (bytes_of(WEIGHTS) > 1) return packed;
  float y[8];
  unpack8(packed, y);
  if constexpr (WEIGHTS == Weights::kFolded) {
    const uint2 low = e4m3_to_f16(quantize4(y, factor));
    const uint2 high = e4m3_to_f16(quantize4(y + 4, factor));
    return {low.x, low.y, high.x, high.y};
  }
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const __half2 pair =
        __floats2half2_rn(y[2 * i] * factor * kHeadroom, y[2 * i + 1] * factor * kHeadroom);
    pairs[i] = reinterpret_cast<const uint32_t&>(pair);
  }
  // The weights' layout interleaves the two halves of each 16 columns, which two lanes hold here.
  const bool odd = threadIdx.x % 2;
  uint32_t out[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t other = __shfl_xor_sync(~0u, odd ? pairs[i] : pairs[2 + i], 1);
    const uint32_t first = odd ? other : pairs[i], second = odd ? pairs[2 + i] : other;
    out[2 * i] = __byte_perm(first, second, 0x5410);
    out[2 * i + 1] = __byte_perm(first, second, 0x7632);
  }
  return {out[0], out[1], out[2], out[3]};
}

struct Nothing {
  __device__ void operator()() const {}
};

// The prologue. It leaves the rows in shared memory and their scales in `row_scales`, and ends with
// a barrier. Only the last CTA along x writes the input's outputs. `meanwhile` runs once the rows'
// loads are issued.
template <Weights WEIGHTS, bool NORM, typename Meanwhile = Nothing>
__device__ void prepare_rows(const GemvInput& in, const GemvLayout& layout, char* shared,
                             float* row_scales, Meanwhile meanwhile = {}) {
  constexpr int V = kVectors<NORM>;
  __shared__ uint32_t warp_amax[kWarps];
  __shared__ float warp_squares[kWarps];
  const int shift = layout.row_shift, own_row = threadIdx.x >> shift, lane = threadIdx.x % 32;
  const int first = threadIdx.x - (own_row << shift), vectors = own_row < in.rows ? in.k / 8 : 0;
  const int64_t row = in.first_row + own_row;
  const bool writes = NORM && blockIdx.x == gridDim.x - 1;

  uint4 x[V] = {}, residual[NORM ? V : 1] = {}, weight[NORM ? V : 1] = {};
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const int at = (v << shift) + first;
    if (at >= vectors) continue;
    x[v] = __ldcg(in.x + row * in.stride + at);
    if constexpr (NORM) {
      if (in.residual) residual[v] = __ldcg(in.residual + row * vectors + at);
      weight[v] = __ldcg(in.weight + at);
    }
  }

  meanwhile();

  float weighted[NORM ? V : 1][8], squares = 0.0f;
  uint32_t amax = 0;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const int at = (v << shift) + first;
    if (at - lane >= vectors) break;
    float sum[8];
    unpack8(x[v], sum);
    if constexpr (NORM) {
      float other[8];
      unpack8(residual[v], other);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += other[i], squares += sum[i] * sum[i];
      if (writes && in.sum && at < vectors) in.sum[row * vectors + at] = pack8(sum);
      unpack8(weight[v], other);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] = weighted[v][i] = sum[i] * (other[i] + in.offset);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) amax = max(amax, magnitude(sum[i]));
  }

  amax = __reduce_max_sync(~0u, amax);
#pragma unroll
  for (int step = 16; NORM && step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  if (lane == 0) warp_amax[threadIdx.x / 32] = amax, warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  const int warps = 1 << (shift - 5), other = own_row * warps + lane % kWarps;
  const bool counts = lane % kWarps < warps;
  amax = __reduce_max_sync(~0u, counts ? warp_amax[other] : 0);
  squares = NORM && counts ? warp_squares[other] : 0.0f;
#pragma unroll
  for (int step = kWarps / 2; NORM && step; step /= 2)
    squares += __shfl_xor_sync(~0u, squares, step);

  const float inverse_rms = NORM ? rsqrtf(__fdividef(squares, in.k) + in.epsilon) : 1.0f;
  const RowScale scale(NORM ? normalized_amax(amax, inverse_rms) : amax);
  if (first == 0 && vectors) {
    row_scales[own_row] = scale.scale;
    if (writes && in.scales) in.scales[row] = scale.scale;
  }
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const int at = (v << shift) + first;
    if (at - lane >= vectors) break;
    if constexpr (NORM) {
      float y[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] = weighted[v][i] * inverse_rms;
      x[v] = pack8(y);
      if (writes && in.normalized && at < vectors) in.normalized[row * vectors + at] = x[v];
      if (writes && in.values && at < vectors) {
        unpack8(x[v], y);
        in.values[row * vectors + at] = {quantize4(y, scale.factor),
                                         quantize4(y + 4, scale.factor)};
      }
    }
    const uint4 operand = as_operand<WEIGHTS>(x[v], scale.factor);
    if (at < vectors)
      reinterpret_cast<uint4*>(shared + layout.rows_at + own_row * layout.pitch)[at] = operand;
  }
  __syncthreads();
}

struct GemvTile {
  int weight_row;  // the first of the tile's first 8 rows, or negative to leave the tile out
  int input_row;   // the first of the prepared rows that it is multiplied by
};

// One warp's share of the mainloop. tile_of(index) returns the CTA's `GemvTile` of that index, and
// a tile's second 8 rows lie `gap` rows after its first.
template <Weights WEIGHTS, typename TileOf>
class GemvWarp {
 public:
  // `tiles` is the number of tiles that this CTA really has.
  __device__ GemvWarp(const GemvLayout& layout, char* shared, const void* w, const void* w_scales,
                      int gap, int tiles, TileOf tile_of)
      : layout_(layout),
        shared_(shared),
        w_(static_cast<const char*>(w)),
        w_scales_(static_cast<const uint32_t*>(w_scales)),
        gap_(gap),
        tile_of_(tile_of),
        warp_(__shfl_sync(~0u, threadIdx.x / 32, 0)) {
    const int first = warp_ * layout.share.value;
    unloaded_ = count_ = min(layout.share.value, tiles * layout.steps.value - first);
    load_tile_ = tile_ = layout.steps.quotient(first);
    load_step_ = step_ = layout.steps.remainder(first);
    to_ = pinned(piece(threadIdx.x % 32 / 8, threadIdx.x % 8));
    prefetch_parameter(layout);
  }

  __device__ void fill_pipeline() {
    if (count_ > 0) seek();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) load(stage * kStageBytes);
  }

  // The next kernel may start when this one has nearly issued its last loads, so that the next
  // one's loads fill the gap between the two. One thread signals for its whole CTA.
  __device__ void wait_for_inputs() const {
    pdl_wait();
    if (layout_.share.value <= kStages + kSignalLead) pdl_launch_dependents();
  }

  // Leaves the partial sums for `total`, and ends with a barrier.
  __device__ void multiply(int tokens) {
    const int lane = threadIdx.x % 32, column = lane / 4, quad = lane % 4;
    const bool supplies = column / kMaxTokens == quad / 2 && column % kMaxTokens < tokens;
    const uint32_t w = pinned(piece(column, quad));
    for (int stage = 0; count_ > 0; ++tile_, step_ = 0) {
      const int row = tile_of_(tile_).input_row + column % kMaxTokens;
      const uint32_t start = shared_address(shared_ + layout_.rows_at + row * layout_.pitch);
      uint32_t x = pinned(supplies ? start + (8 * step_ + quad) * kInput : 0);
      const uint32_t advance = pinned(supplies ? 8 * kInput : 0);
      float acc[4] = {};
#pragma unroll 1
      for (; step_ < layout_.steps.value && count_ > 0; ++step_, --count_) {
        asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
        __syncwarp();
        accumulate(acc, w + stage, stage, x, advance != 0);
        __syncwarp();
        if (warp_ == 0 && unloaded_ == kSignalLead + 1) pdl_launch_dependents();
        load(stage);
        stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes, x += advance;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float both_blocks = acc[i] + __shfl_xor_sync(~0u, acc[i], 2);
        const int token = 2 * quad + i % 2;
        if (token < tokens) partials(tile_, warp_, token)[column + i / 2 * 8] = both_blocks;
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }

  // The product of one of a tile's 16 rows and a token, before their scales.
  __device__ float total(int tile, int token, int row) const {
    const int begin = tile * layout_.steps.value;
    const int last = layout_.share.quotient(begin + layout_.steps.value - 1);
    float sum = 0.0f;
#pragma unroll 4
    for (int warp = layout_.share.quotient(begin); warp <= last; ++warp)
      sum += partials(tile, warp, token)[row];
    return sum;
  }

 private:
  static constexpr int kSignalLead = 1;  // in steps
  static constexpr int kStageBytes = stage_bytes(WEIGHTS);
  // The bytes of a prepared row that go with a piece, which is 16 bytes of a weight row.
  static constexpr int kInput = 32 / bytes_of(WEIGHTS);

  // Tiles and warps both rise along the steps, so their sum is different for each partial sum.
  __device__ float* partials(int tile, int warp, int token) const {
    return reinterpret_cast<float*>(shared_ + layout_.partials_at) +
           16 * ((tile + warp) * layout_.columns.value + token);
  }

  // The address of this warp's first stage. A `stage` below is an offset from it, in bytes.
  __device__ uint32_t pipeline() const {
    return shared_address(shared_) + warp_ * layout_.stages * kStageBytes;
  }

  // Piece p of a row is stored at p ^ 4 in odd rows, which avoids bank conflicts.
  __device__ uint32_t piece(int row, int index) const {
    return pipeline() + row * kRowStep + 16 * (index ^ row % 2 * 4);
  }

  // Points this lane at its first piece, and its row's scales, of the step that is loaded next.
  __device__ void seek() {
    const int lane = threadIdx.x % 32, row = tile_of_(load_tile_).weight_row;
    const int64_t steps = layout_.steps.value;
    from_ = row < 0 ? nullptr
                    : w_ + ((row + lane / 8) * steps + load_step_) * kRowStep + lane % 8 * 16;
    scales_from_ = w_scales_ + (row + lane / 2 + lane % 2 * gap_) * steps + load_step_;
  }

  __device__ void load(int stage) {
    const int lane = threadIdx.x % 32, pitch = layout_.steps.value * kRowStep;
    if (unloaded_-- > 0) {
      if (load_step_ == layout_.steps.value) load_step_ = 0, ++load_tile_, seek();
      if (from_) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          cp_async_16(to_ + stage + 4 * i * kRowStep,
                      from_ + int64_t(i / 2 * gap_ + i % 2 * 4) * pitch);
        }
        if (WEIGHTS == Weights::kMxfp8 && lane < 16)
          cp_async_4(pipeline() + stage + kStepBytes + 4 * lane, scales_from_);
        from_ += kRowStep, ++scales_from_;
      }
      ++load_step_;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // `w` and `x` are the addresses of this lane's first piece and of the input that goes with it.
  __device__ void accumulate(float (&acc)[4], uint32_t w, int stage, uint32_t x,
                             bool supplies) const {
    using Vector = std::conditional_t<WEIGHTS == Weights::kFloat, uint2, uint4>;
    const int row = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 top = shared_at<uint4>(w ^ 64 * half);
      const uint4 bottom = shared_at<uint4>((w ^ 64 * half) + 8 * kRowStep);
      Vector b[kInput / sizeof(Vector)] = {};
#pragma unroll
      for (int i = 0; supplies && i < kInput / sizeof(Vector); ++i)
        b[i] = shared_at<Vector>(x + 4 * half * kInput + i * sizeof(Vector));
      float unscaled[4] = {};
      float (&sum)[4] = WEIGHTS == Weights::kMxfp8 ? unscaled : acc;
      if constexpr (WEIGHTS == Weights::kFloat) {
        mma_float(sum, {top.x, bottom.x, top.y, bottom.y}, unpack(b[0].x));
        mma_float(sum, {top.z, bottom.z, top.w, bottom.w}, unpack(b[0].y));
      } else if constexpr (WEIGHTS == Weights::kHalf) {
        constexpr bool kBfloat16 = std::is_same_v<Half, __nv_bfloat16>;
        mma<kBfloat16>(sum, {top.x, bottom.x, top.y, bottom.y}, b[0].x, b[0].y);
        mma<kBfloat16>(sum, {top.z, bottom.z, top.w, bottom.w}, b[0].z, b[0].w);
      } else {
        const auto four = [&](uint32_t upper, uint32_t lower, uint32_t b0, uint32_t b1) {
          const uint2 first = e4m3_to_f16(upper), second = e4m3_to_f16(lower);
          mma<false>(sum, {first.x, second.x, first.y, second.y}, b0, b1);
        };
        four(top.x, bottom.x, b[0].x, b[0].y), four(top.y, bottom.y, b[0].z, b[0].w);
        four(top.z, bottom.z, b[1].x, b[1].y), four(top.w, bottom.w, b[1].z, b[1].w);
      }
      if constexpr (WEIGHTS == Weights::kMxfp8) {
        const uint2 bytes = shared_at<uint2>(pipeline() + stage + kStepBytes + 8 * row);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t word = i / 2 ? bytes.y : bytes.x;
          const uint32_t byte = __byte_perm(word, 0, 0x4440 + 2 * half + quad / 2);
          acc[i] = fmaf(unscaled[i], __uint_as_float(max(byte << 23, 0x400000u)), acc[i]);
        }
      }
    }
  }

  const GemvLayout& layout_;
  char* const shared_;
  const char* const w_;
  const uint32_t* const w_scales_;
  const int gap_;
  const TileOf tile_of_;
  const int warp_;
  int tile_, step_, count_;  // the next step to multiply, and how many are left
  int load_tile_, load_step_, unloaded_;
  uint32_t to_;
  const char* from_ = nullptr;  // null in a tile that is left out
  const uint32_t* scales_from_ = nullptr;
};

// Launches a kernel whose parameters are a call and its layout. Returns null or an error message.
template <auto KERNEL, typename Call>
const char* launch_gemv(const Call& call, const GemvLayout& layout, int extra_bytes, dim3 grid,
                        bool one_per_sm, int cluster = 1) {
  const int bytes = std::max(layout.bytes + extra_bytes, one_per_sm ? kOverHalfSharedBytes : 0);
  if (bytes > kMaxGemvSharedBytes) return "it needs too much shared memory";
  const DeviceGuard device_guard(call.device);
  static thread_local int configured_for = -1;
  if (configured_for != call.device) {
    // With the largest carve-out, an SM can hold one CTA of this kernel and one of the next.
    cudaFuncSetAttribute(KERNEL, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxGemvSharedBytes);
    cudaFuncSetAttribute(KERNEL, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    configured_for = call.device;
  }
  Launch launch(1, kThreads, bytes, cluster, call.stream);
  launch.config.gridDim = grid;
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, KERNEL, call, layout);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace mxfp8
