// Sorts slots by expert, stably. Each block counts every slot and then places its own, so that no
// block waits for another.
#include <algorithm>

#include "common.cuh"

namespace mxfp8 {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostExperts = 1023;

// As routing.py packs it.
struct RouteCall {
  const void* ids;
  int *ends, *tokens, *rows;
  cudaStream_t stream;
  int slots, top_k, experts, id_bytes, device;
};

// Skipped slots count as one more expert, and each table is padded to whole warps.
__host__ __device__ int table_size(int experts) { return ceil_div(experts + 1, 32) * 32; }

template <typename Id>
__global__ void __launch_bounds__(kMostThreads) route_kernel(const RouteCall c) {
  extern __shared__ int tables[];
  const int size = table_size(c.experts), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int *const earlier = tables, *const later = earlier + size, *const starts = later + size;
  uint8_t* const in_warp = reinterpret_cast<uint8_t*>(starts + size);
  for (int i = threadIdx.x; i < 3 * size + size / 4 * (blockDim.x / 32); i += blockDim.x)
    tables[i] = 0;
  __syncthreads();
  await_inputs();
  let_next_kernel_start();

  const auto expert_of = [&](int slot) -> int {
    return min(uint64_t(__ldcg(static_cast<const Id*>(c.ids) + slot)), uint64_t(c.experts));
  };
  const int slot = blockIdx.x * blockDim.x + threadIdx.x;
  const int expert = slot < c.slots ? expert_of(slot) : -1;
  constexpr int kBatch = 8;  // loads in flight
  for (int first = threadIdx.x; first < c.slots; first += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = expert_of(min(first + i * blockDim.x, c.slots - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int other = first + i * blockDim.x;
      if (other < c.slots) atomicAdd((other < slot ? earlier : later) + experts[i], 1);
    }
  }
  const uint32_t same = __match_any_sync(~0u, expert);
  int place = __popc(same & ((1u << lane) - 1));
  if (expert >= 0 && place == 0) in_warp[warp * size + expert] = __popc(same);
  __syncthreads();

  running_sums(
      size, [&](int e) { return earlier[e] + later[e]; },
      [&](int e, int end) {
        starts[e] = end - later[e];
        if (blockIdx.x == 0 && e < c.experts) c.ends[e] = end;
      });
  for (int other = 0; expert >= 0 && other < warp; ++other) place += in_warp[other * size + expert];
  __syncthreads();
  if (expert < 0) return;
  const int row = starts[expert] + place;
  c.tokens[row] = slot / c.top_k;
  c.rows[slot] = expert < c.experts ? row : -1;
}

}  // namespace
}  // namespace mxfp8

// Returns null, or what went wrong.
MXFP8_EXPORT const char* mxfp8_route(const void* call) {
  using namespace mxfp8;
  const auto& c = *static_cast<const RouteCall*>(call);
  if (c.experts > kMostExperts) return "there are too many experts";
  const int size = table_size(c.experts);
  const int threads = std::clamp(ceil_div(c.slots, 32) * 32, size, kMostThreads);
  const OnDevice on_device(c.device);
  const Launch launch(ceil_div(c.slots, threads), threads, size * (12 + threads / 32), 1, c.stream);
  const auto kernel = c.id_bytes == 4 ? route_kernel<int> : route_kernel<long long>;
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, kernel, c);
  return error ? cudaGetErrorString(error) : nullptr;
}
