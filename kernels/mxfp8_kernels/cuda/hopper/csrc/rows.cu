// Quantizes each row of a 16-bit matrix to E4M3 with one scale, optionally after a fused RMSNorm.
//
//   y = x, or with NORM, rmsnorm(x + residual) * weight rounded to the 16-bit type
//   scales[r] = the smallest power of two, at least 2^-127, with max |y[r]| / scales[r] <= 448
//   values[r] = e4m3(y[r] / scales[r])
//
// A row that holds Inf or NaN gets NaN for its scale and values. Rows of x are `stride` elements
// apart, and all other tensors are contiguous.
//
// One CTA holds a whole row in registers, VECTORS times 16 bytes per thread, so each input is read
// once. Many short rows would be limited by the rate at which CTAs launch, so in that case a CTA
// takes several rows, one per warp.
#include <cuda_fp8.h>

#include "common.cuh"

namespace mxfp8 {
namespace {

constexpr int kMaxThreads = 512, kShortRowsPerCta = 8;

// Packed by rows.py, and passed to the kernel as it is.
struct RowsCall {
  const uint4* x;
  uint4* residual;      // if not null, x is added to it in place, and that sum is normalized
  const uint4* weight;  // of the norm, or null if there is no norm
  uint4* normalized;    // if not null, receives the norm's 16-bit output too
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

__device__ uint32_t quantize4(const float* v, float factor) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({v[i] * factor, v[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

template <bool NORM>
__device__ void reduce_cta(uint32_t& amax, float& squares) {
  __shared__ uint32_t warp_amax[32];
  __shared__ float warp_squares[32];
  const auto reduce_warp = [&] {
    amax = __reduce_max_sync(~0u, amax);
#pragma unroll
    for (int step = 16; NORM && step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  };
  const int lane = threadIdx.x % 32;
  reduce_warp();
  if (blockDim.x == 32) return;
  if (lane == 0) warp_amax[threadIdx.x / 32] = amax, warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  const bool exists = lane < blockDim.x / 32;
  amax = exists ? warp_amax[lane] : 0, squares = exists ? warp_squares[lane] : 0.0f;
  reduce_warp();
}

template <int VECTORS, bool NORM>
__global__ void __launch_bounds__(kMaxThreads) quantize_rows_kernel(const RowsCall c) {
  // The signal precedes the wait, so the GEMM that follows can already load its weights while the
  // kernel before this one still runs.
  pdl_launch_dependents();
  const int vectors = c.k / 8;
  const int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
  if (NORM && row == 0) {
    for (int at = 8 * threadIdx.x; at < vectors; at += 8 * blockDim.x) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(c.weight + at));
    }
  }
  pdl_wait();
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
  uint32_t amax = 0;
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
    for (int i = 0; i < 8; ++i) amax = max(amax, magnitude(sum[i]));
  }
  reduce_cta<NORM>(amax, squares);

  // Scaling by `inverse_rms` and rounding are both monotonic, so the normalized row's amax follows
  // from the amax before them, without a second reduction.
  const float inverse_rms = NORM ? rsqrtf(squares / c.k + c.epsilon) : 1.0f;
  if (NORM) amax = magnitude(unpack(pack(__uint_as_float(amax) * inverse_rms, 0.0f)).x);
  const int exponent = max(0, int(amax >> 23) - 8 + ((amax & 0x7FFFFF) > 0x600000));
  const bool finite = amax < 0x7F800000;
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
    c.values[row * vectors + at] = {quantize4(y, factor), quantize4(y + 4, factor)};
  }
}

template <int VECTORS, bool NORM>
const char* launch_rows(const RowsCall& c) {
  const int threads = ceil_div(c.k / 8, 32 * VECTORS) * 32;
  // A few rows are latency-bound and run best with many threads each. Many rows run best with more
  // loads per thread, so this function recurses to a larger VECTORS.
  const int rows_per_cta = !NORM && c.rows > 1024 && c.k <= 1024 ? kShortRowsPerCta : 1;
  if (threads > (rows_per_cta > 1 ? 32 : kMaxThreads) ||
      (c.rows > 256 && threads > 128 && VECTORS < (NORM ? 2 : 4))) {
    if constexpr (VECTORS < (NORM ? 4 : 16)) return launch_rows<2 * VECTORS, NORM>(c);
    return "the row is too long";
  }
  const DeviceGuard device_guard(c.device);
  Launch launch(ceil_div(c.rows, rows_per_cta), threads, 0, 1, c.stream);
  launch.config.blockDim.y = rows_per_cta;
  const cudaError_t error =
      cudaLaunchKernelEx(&launch.config, quantize_rows_kernel<VECTORS, NORM>, c);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace
}  // namespace mxfp8

// Returns null on success, or an error message.
MXFP8_EXPORT const char* mxfp8_rows(const void* call) {
  const auto& c = *static_cast<const mxfp8::RowsCall*>(call);
  return c.weight ? mxfp8::launch_rows<1, true>(c) : mxfp8::launch_rows<1, false>(c);
}
