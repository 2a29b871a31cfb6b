// Shared by the kernels that quantize rows of activations: 16-byte vectors and the row's scale.
#pragma once

#include <cuda_fp8.h>

#include "common.cuh"

namespace mxfp8 {

// Magnitudes are compared as integers, because a float maximum would drop NaN.
__device__ inline uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

__device__ inline void unpack8(const uint4& packed, float* to) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) to[2 * i] = unpack(words[i]).x, to[2 * i + 1] = unpack(words[i]).y;
}

__device__ inline uint4 pack8(const float* v) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

__device__ inline uint32_t quantize4(const float* v, float factor) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({v[i] * factor, v[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

// The smallest power of two, at least 2^-127, under which a row fits E4M3, and its reciprocal. Both
// are NaN for a row that holds Inf or NaN.
struct RowScale {
  float scale, factor;

  __device__ explicit RowScale(uint32_t amax) {
    const int exponent = max(0, int(amax >> 23) - 8 + ((amax & 0x7FFFFF) > 0x600000));
    const bool finite = amax < 0x7F800000;
    factor = __uint_as_float(finite ? (254 - exponent) << 23 : 0x7FC00000);
    scale = __uint_as_float(finite ? max(exponent << 23, 0x400000) : 0x7FC00000);
  }
};

// Scaling by `inverse_rms` and rounding are both monotonic, so a normalized row's amax follows from
// the amax before them, without a second reduction.
__device__ inline uint32_t normalized_amax(uint32_t amax, float inverse_rms) {
  return magnitude(unpack(pack(__uint_as_float(amax) * inverse_rms, 0.0f)).x);
}

}  // namespace mxfp8
