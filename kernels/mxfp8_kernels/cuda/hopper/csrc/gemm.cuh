// Shared by the dense and the grouped GEMM: the K block, the order of weight rows, WGMMA
// synchronization, accumulator promotion and TMA descriptors.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>

#include "gate.cuh"

namespace mxfp8 {

// A library is compiled for one of two modes. W8A8 ("folded") takes E4M3 operands with one float32
// scale per row. W8A16 takes 16-bit activations, and MXFP8 weights that it dequantizes.
#ifdef MXFP8_WEIGHT_ONLY
constexpr bool kW8A16 = true;
#else
constexpr bool kW8A16 = false;
#endif

// A K block is the slice of K that one pipeline stage holds: 128 bytes of each token (a row of x),
// which is 128 elements in W8A8 and 64 in W8A16.
constexpr int kTokenElementBytes = kW8A16 ? 2 : 1;
constexpr int kTokenBytes = 128;
constexpr int kBlockK = kTokenBytes / kTokenElementBytes;
constexpr int kKMultiple = kW8A16 ? kBlockK : 16;
constexpr int kMaxSharedBytes = 227 * 1024;

// Both GEMMs load weight rows in "pairs": two halves of 8 rows, which make up one warp's 16 rows of
// a WGMMA. A thread's accumulators hold row i of both halves. In a gated GEMM the halves are the
// same 8 rows of the gate and of the up projection, so `Gate` needs no exchange between threads.
// Otherwise a pair is 16 consecutive rows. Returns the first weight row of that half.
template <typename Arguments>
__device__ int first_row_of(const Arguments& a, int pair, int half) {
  return a.gate.kind ? 8 * pair + half * (a.n / 2) : 16 * pair + 8 * half;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The part of accumulator i that `promote` has set aside.
__device__ inline float promoted_part(const uint32_t* promoted, int i) {
  return __uint_as_float(i % 2 ? promoted[i / 2] & 0xFFFF0000 : promoted[i / 2] << 16);
}

// Hopper's FP8 WGMMA accumulates in fewer bits than float32, so it drops the low bits of what it
// adds to a large accumulator. Promotion moves the top 16 bits of each running total to `promoted`,
// two per register, and leaves the small remainder in the accumulator. That split is exact.
template <int COUNT>
__device__ void promote(float (&acc)[COUNT], uint32_t* promoted) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    const float low = acc[i] + promoted_part(promoted, i);
    const float high = acc[i + 1] + promoted_part(promoted, i + 1);
    promoted[i / 2] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    acc[i] = low - promoted_part(promoted, i);
    acc[i + 1] = high - promoted_part(promoted, i + 1);
  }
}

struct Extent {
  cuuint64_t size, stride;  // size in elements, stride in bytes
  cuuint32_t box;
};

// Encodes a TMA descriptor, with dimensions given innermost first. A row of the box has 128 or 64
// bytes, and gets the swizzle of that size. Returns false if the driver refuses.
inline bool encode_tensor_map(CUtensorMap& map, void* data, int element_bytes,
                              std::initializer_list<Extent> dims) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1}, rank = 0;
  for (const Extent& dim : dims)
    sizes[rank] = dim.size, strides[rank] = dim.stride, box[rank++] = dim.box;
  const auto type =
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle =
      box[0] * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode &&
         encode(&map, type, rank, data, sizes, strides + 1, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace mxfp8
