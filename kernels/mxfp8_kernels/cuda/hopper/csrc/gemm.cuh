// What the dense and the grouped GEMM share.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>

namespace mxfp8 {

// A library is built for folded operands, or for 16-bit tokens and weights that it decodes.
#ifdef MXFP8_WEIGHT_ONLY
constexpr bool kDecodes = true;
#else
constexpr bool kDecodes = false;
#endif

constexpr int kTokenElementBytes = kDecodes ? 2 : 1;
constexpr int kTokenBytes = 128;  // in one block of K
constexpr int kBlockK = kTokenBytes / kTokenElementBytes;
constexpr int kKMultiple = kDecodes ? kBlockK : 16;
constexpr int kMostSharedBytes = 227 * 1024;

// The first of the 8 weight rows in that half of a pair.
template <typename Arguments>
__device__ int first_row_of(const Arguments& a, int pair, int half) {
  return a.gated ? 8 * pair + half * (a.n / 2) : 16 * pair + 8 * half;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

__device__ inline float carried_part(const uint32_t* carried, int i) {
  return __uint_as_float(i % 2 ? carried[i / 2] & 0xFFFF0000 : carried[i / 2] << 16);
}

// The tensor core drops the low bits of what it adds to a large sum. So the sum's top 16 bits
// move aside, at half a register each, and it goes on from the small rest. Nothing is lost.
template <int SUMS>
__device__ void carry(float (&sum)[SUMS], uint32_t* carried) {
#pragma unroll
  for (int i = 0; i < SUMS; i += 2) {
    const float low = sum[i] + carried_part(carried, i);
    const float high = sum[i + 1] + carried_part(carried, i + 1);
    carried[i / 2] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    sum[i] = low - carried_part(carried, i);
    sum[i + 1] = high - carried_part(carried, i + 1);
  }
}

struct Extent {
  cuuint64_t size, stride;  // in elements, and in bytes
  cuuint32_t box;
};

// Describes a tensor to the copy engine, innermost dimension first.
inline bool describe(CUtensorMap& map, void* data, int element_bytes,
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
