// Quantizes each row to E4M3 under one power of two, alone or after RMSNorm with its residual.
// A block keeps a whole row in registers, so everything is read once. Many short rows would be
// bound by the rate at which blocks start, so there each warp of a block takes a row.
#include <cuda_fp8.h>

#include "common.cuh"

namespace mxfp8 {
namespace {

constexpr int kMostThreads = 512, kShortRowsPerBlock = 8;

// As rows.py packs it.
struct RowsCall {
  const uint4* x;
  uint4* residual;  // x is added to it in place, and the sum is what is normalized
  const uint4* weight;
  uint4* normalized;  // also store the norm's own output here
  uint2* values;
  float* scales;
  cudaStream_t stream;
  int64_t stride;  // of x, in elements
  int rows, k, device;
  float epsilon;
};

// Magnitudes are compared as integers, because a float maximum would drop NaN.
__device__ uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

__device__ void unpack8(const uint4& packed, float* to) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) to[2 * i] = unpack(words[i]).x, to[2 * i + 1] = unpack(words[i]).y;
}

__device__ uint4 pack8(const float* v) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

__device__ uint32_t encode4(const float* v, float factor) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({v[i] * factor, v[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

template <bool NORM>
__device__ void reduce_block(uint32_t& largest, float& squares) {
  __shared__ uint32_t largests[32];
  __shared__ float sums[32];
  const auto reduce_warp = [&] {
    largest = __reduce_max_sync(~0u, largest);
#pragma unroll
    for (int step = 16; NORM && step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  };
  const int lane = threadIdx.x % 32;
  reduce_warp();
  if (blockDim.x == 32) return;
  if (lane == 0) largests[threadIdx.x / 32] = largest, sums[threadIdx.x / 32] = squares;
  __syncthreads();
  const bool exists = lane < blockDim.x / 32;
  largest = exists ? largests[lane] : 0, squares = exists ? sums[lane] : 0.0f;
  reduce_warp();
}

template <int VECTORS, bool NORM>
__global__ void __launch_bounds__(kMostThreads) quantize_rows_kernel(const RowsCall c) {
  // Before the wait, so that the GEMM after this loads its weights while the one before still runs.
  let_next_kernel_start();
  const int vectors = c.k / 8;
  const int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
  if (NORM && row == 0) {
    for (int at = 8 * threadIdx.x; at < vectors; at += 8 * blockDim.x) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(c.weight + at));
    }
  }
  await_inputs();
  if (row >= c.rows) return;

  uint4 x[VECTORS] = {}, residual[NORM ? VECTORS : 1] = {}, weight[NORM ? VECTORS : 1] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int at = v * blockDim.x + threadIdx.x;
    if (at >= vectors) continue;
    x[v] = __ldcg(c.x + row * (c.stride / 8) + at);
    if constexpr (NORM) {
      if (c.residual) residual[v] = __ldcg(c.residual + row * vectors + at);
      weight[v] = c.weight[at];
    }
  }

  float weighted[NORM ? VECTORS : 1][8], squares = 0.0f;
  uint32_t largest = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    float sum[8];
    unpack8(x[v], sum);
    if constexpr (NORM) {
      const int at = v * blockDim.x + threadIdx.x;
      float other[8];
      unpack8(residual[v], other);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += other[i], squares += sum[i] * sum[i];
      if (c.residual && at < vectors) c.residual[row * vectors + at] = pack8(sum);
      unpack8(weight[v], other);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] = weighted[v][i] = sum[i] * other[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, magnitude(sum[i]));
  }
  reduce_block<NORM>(largest, squares);

  // Scaling and rounding keep the order of magnitudes, so the largest is known without a second
  // pass.
  const float inverse_rms = NORM ? rsqrtf(squares / c.k + c.epsilon) : 1.0f;
  if (NORM) largest = magnitude(unpack(pack(__uint_as_float(largest) * inverse_rms, 0.0f)).x);
  const int exponent = max(0, int(largest >> 23) - 8 + ((largest & 0x7FFFFF) > 0x600000));
  const bool finite = largest < 0x7F800000;
  const float factor = __uint_as_float(finite ? (254 - exponent) << 23 : 0x7FC00000);
  if (threadIdx.x == 0) {
    c.scales[row] = __uint_as_float(finite ? max(exponent << 23, 0x400000) : 0x7FC00000);
  }

#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int at = v * blockDim.x + threadIdx.x;
    if (at >= vectors) continue;
    float y[8];
    if constexpr (NORM) {
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] = weighted[v][i] * inverse_rms;
      x[v] = pack8(y);
      if (c.normalized) c.normalized[row * vectors + at] = x[v];
    }
    unpack8(x[v], y);
    c.values[row * vectors + at] = {encode4(y, factor), encode4(y + 4, factor)};
  }
}

template <int VECTORS, bool NORM>
const char* launch_rows(const RowsCall& c) {
  const int threads = ceil_div(c.k / 8, 32 * VECTORS) * 32;
  // Few rows are bound by latency and want many threads; many rows want more loads per thread.
  const int per_block = !NORM && c.rows > 1024 && c.k <= 1024 ? kShortRowsPerBlock : 1;
  if (threads > (per_block > 1 ? 32 : kMostThreads) ||
      (c.rows > 256 && threads > 128 && VECTORS < (NORM ? 2 : 4))) {
    if constexpr (VECTORS < (NORM ? 4 : 16)) return launch_rows<2 * VECTORS, NORM>(c);
    return "the row is too long";
  }
  const OnDevice on_device(c.device);
  Launch launch(ceil_div(c.rows, per_block), threads, 0, 1, c.stream);
  launch.config.blockDim.y = per_block;
  const cudaError_t error =
      cudaLaunchKernelEx(&launch.config, quantize_rows_kernel<VECTORS, NORM>, c);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace
}  // namespace mxfp8

// Returns null, or what went wrong.
MXFP8_EXPORT const char* mxfp8_rows(const void* call) {
  const auto& c = *static_cast<const mxfp8::RowsCall*>(call);
  return c.weight ? mxfp8::launch_rows<1, true>(c) : mxfp8::launch_rows<1, false>(c);
}
