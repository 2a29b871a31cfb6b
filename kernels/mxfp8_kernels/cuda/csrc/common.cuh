// What every kernel here shares: the 16-bit type, dependent launch, and how a launch is made.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define MXFP8_EXPORT extern "C" __attribute__((visibility("default")))

namespace mxfp8 {

// A library is built for one type of activations.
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

// Through tanh, which takes one slow instruction where the sigmoid takes two.
__device__ inline float swiglu(float gate, float up) {
  const float half = 0.5f * gate;
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(half));
  return fmaf(half, t, half) * up;
}

// Until this returns the kernels before may still run, so only weights may be read.
__device__ inline void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A division takes the GPU a few hundred cycles, which a short kernel would notice.
struct Divisor {
  static constexpr int kMostDividend = 1 << 21;
  uint64_t reciprocal;
  int value;

  Divisor() = default;
  Divisor(int divisor) : reciprocal(ceil_div<uint64_t>(1ull << 42, divisor)), value(divisor) {}
  __device__ int quotient(int x) const { return x * reciprocal >> 42; }
  __device__ int remainder(int x) const { return x - quotient(x) * value; }
};

// Calls store(i, count(0) + ... + count(i)) for each i below `size` rounded up to 32. The block's
// warps share the work, and none waits for another.
template <typename Count, typename Store>
__device__ void running_sums(int size, Count count, Store store) {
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
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    static thread_local bool has_context = false;
    cudaGetDevice(&before_);
    if (before_ != device_ || !has_context) has_context = cudaSetDevice(device_) == cudaSuccess;
  }
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_ = 0;
};

// A launch that may begin before the kernel ahead of it has ended.
struct Launch {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};

  Launch(int blocks, int threads, int shared_bytes, int cluster, cudaStream_t stream) {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
    config = {dim3(blocks), dim3(threads), size_t(shared_bytes),
              stream,       attributes,    1u + (cluster > 1)};
  }
  Launch(const Launch&) = delete;
};

}  // namespace mxfp8
