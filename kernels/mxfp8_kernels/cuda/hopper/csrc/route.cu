// A stable counting sort of token-expert pairs by expert. Pair p is token p / top_k, and its expert
// is ids[p]. A pair whose id is outside [0, experts) is skipped, and sorts last.
//
//   ends[e]    the sorted row past expert e's last
//   tokens[r]  the token in sorted row r
//   rows[p]    the sorted row of pair p, or -1 if the pair is skipped
//
// `ids` is int32 or int64, and the results are int32. Each thread places one pair. Every CTA builds
// the histogram of all pairs for itself, so no CTA waits for another.
#include <algorithm>

#include "common.cuh"

namespace mxfp8 {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxExperts = 1023;

// Packed by routing.py, and passed to the kernel as it is.
struct RouteCall {
  const void* ids;
  int *ends, *tokens, *rows;
  cudaStream_t stream;
  int pairs, top_k, experts, id_bytes, device;
};

// Entries in a per-expert table: one more for the skipped pairs, rounded up to a multiple of 32.
__host__ __device__ int table_size(int experts) { return ceil_div(experts + 1, 32) * 32; }

template <typename Id>
__global__ void __launch_bounds__(kMaxThreads) route_kernel(const RouteCall c) {
  extern __shared__ int tables[];
  const int size = table_size(c.experts), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Per expert: the pairs in earlier CTAs, the pairs in this and later CTAs, the row of this CTA's
  // first pair, and the pairs in each of this CTA's warps.
  int *const earlier = tables, *const later = earlier + size, *const starts = later + size;
  uint8_t* const in_warp = reinterpret_cast<uint8_t*>(starts + size);
  for (int i = threadIdx.x; i < 3 * size + size / 4 * (blockDim.x / 32); i += blockDim.x)
    tables[i] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  const auto expert_of = [&](int pair) -> int {
    return min(uint64_t(__ldcg(static_cast<const Id*>(c.ids) + pair)), uint64_t(c.experts));
  };
  const int pair = blockIdx.x * blockDim.x + threadIdx.x;
  const int expert = pair < c.pairs ? expert_of(pair) : -1;
  constexpr int kBatch = 8;  // loads in flight
  for (int first = threadIdx.x; first < c.pairs; first += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = expert_of(min(first + i * blockDim.x, c.pairs - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int other = first + i * blockDim.x;
      if (other < c.pairs) atomicAdd((other < pair ? earlier : later) + experts[i], 1);
    }
  }
  const uint32_t same = __match_any_sync(~0u, expert);
  int place = __popc(same & ((1u << lane) - 1));
  if (expert >= 0 && place == 0) in_warp[warp * size + expert] = __popc(same);
  __syncthreads();

  prefix_sums(
      size, [&](int e) { return earlier[e] + later[e]; },
      [&](int e, int end) {
        starts[e] = end - later[e];
        if (blockIdx.x == 0 && e < c.experts) c.ends[e] = end;
      });
  for (int other = 0; expert >= 0 && other < warp; ++other) place += in_warp[other * size + expert];
  __syncthreads();
  if (expert < 0) return;
  const int row = starts[expert] + place;
  c.tokens[row] = pair / c.top_k;
  c.rows[pair] = expert < c.experts ? row : -1;
}

}  // namespace
}  // namespace mxfp8

// Returns null on success, or an error message.
MXFP8_EXPORT const char* mxfp8_route(const void* call) {
  using namespace mxfp8;
  const auto& c = *static_cast<const RouteCall*>(call);
  if (c.experts > kMaxExperts) return "there are too many experts";
  const int size = table_size(c.experts);
  const int threads = std::clamp(ceil_div(c.pairs, 32) * 32, size, kMaxThreads);
  const DeviceGuard device_guard(c.device);
  const Launch launch(ceil_div(c.pairs, threads), threads, size * (12 + threads / 32), 1, c.stream);
  const auto kernel = c.id_bytes == 4 ? route_kernel<int> : route_kernel<long long>;
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, kernel, c);
  return error ? cudaGetErrorString(error) : nullptr;
}
