// Shared by all the CUDA kernels: the 16-bit activation type, programmatic dependent launch (PDL),
// integer helpers and the launch configuration.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define MXFP8_EXPORT extern "C" __attribute__((visibility("default")))

namespace mxfp8 {

// Each library is compiled for one activation type. `pack` rounds two floats to that type and puts
// them in one register, and `unpack` widens them again.
#ifdef MXFP8_FLOAT16
using Half = __half;
__device__ inline uint32_t pack(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}
__device__ inline float2 unpack(uint32_t pair) {
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}
#else
using Half = __nv_bfloat16;
__device__ inline uint32_t pack(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}
__device__ inline float2 unpack(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}
#endif

// With PDL a kernel may start while earlier kernels of its stream still run. `pdl_wait` blocks
// until they have finished. Before it, a kernel may read only what they do not write, such as
// weights.
__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Allows the next kernel of the stream to start, if that kernel was launched with PDL.
__device__ inline void pdl_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Both the address and the size are multiples of 16.
__device__ inline void prefetch_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Division by a run-time constant, as a multiplication by its reciprocal. A real integer division
// costs the GPU a few hundred cycles, which is measurable in a short kernel.
struct Divisor {
  static constexpr int kMaxDividend = 1 << 21;
  uint64_t reciprocal;
  int value;

  Divisor() = default;
  Divisor(int divisor) : reciprocal(ceil_div<uint64_t>(1ull << 42, divisor)), value(divisor) {}
  __device__ int quotient(int x) const { return x * reciprocal >> 42; }
  __device__ int remainder(int x) const { return x - quotient(x) * value; }
};

// Inclusive prefix sum: calls store(i, count(0) + ... + count(i)) for each i below `size` rounded
// up to 32. Each warp of the CTA takes 32 entries at a time and adds up all earlier counts itself,
// so the warps need no barrier.
template <typename Count, typename Store>
__device__ void prefix_sums(int size, Count count, Store store) {
  const int lane = threadIdx.x % 32;
  for (int first = threadIdx.x - lane; first < size; first += blockDim.x) {
    int sum = first + lane < size ? count(first + lane) : 0, before = 0;
#pragma unroll 4
    for (int i = lane; i < first; i += 32) before += count(i);
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += other;
    }
    store(first + lane, sum + __reduce_add_sync(~0u, before));
  }
}

// Makes a device current for a scope. A new thread has no CUDA context until it sets a device, and
// the driver's own functions, such as the one that encodes TMA descriptors, fail without one.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    static thread_local bool has_context = false;
    cudaGetDevice(&before_);
    if (before_ != device_ || !has_context) has_context = cudaSetDevice(device_) == cudaSuccess;
  }
  ~DeviceGuard() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_ = 0;
};

// The configuration of a launch with PDL enabled, and in clusters if `cluster` > 1.
struct Launch {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};

  Launch(int ctas, int threads, int shared_bytes, int cluster, cudaStream_t stream) {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
    config = {dim3(ctas), dim3(threads), size_t(shared_bytes),
              stream,     attributes,    1u + (cluster > 1)};
  }
  Launch(const Launch&) = delete;
};

}  // namespace mxfp8
