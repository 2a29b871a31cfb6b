// Checks a grouped GEMM's tile, describes its weights to the copy engine, and launches it.
#include <algorithm>
#include <climits>
#include <vector>

#include "grouped_launch.cuh"

namespace mxfp8 {
namespace {

constexpr int kMostExperts = 1024, kMostUnsorted = 32, kMostRows = 1 << 25;

// As grouped.py packs it.
struct GroupedCall {
  void *x, *x_scales, *w, *w_scales, *bias, *out, *routes, *gather;
  cudaStream_t stream;
  int rows, experts, n, k, id_bytes, repeat, routed_earlier, gated;
  int device, multiprocessors, longest_sum;
  int groups, slabs, widest, capacity, shared_kib, blocks_per_sm;
};

std::vector<GroupedKernel>& kernels() {
  static std::vector<GroupedKernel> all;
  return all;
}

const char* run(const GroupedCall& c) {
  const auto kernel = std::find_if(kernels().begin(), kernels().end(), [&](const GroupedKernel& k) {
    return k.groups == c.groups && k.slabs == c.slabs && k.widest == c.widest;
  });
  if (kernel == kernels().end()) return "no kernel has that tile";
  const int weight_rows = 64 * c.groups * c.slabs, k_blocks = ceil_div(c.k, kBlockK);
  const int spans = ceil_div(k_blocks, c.longest_sum / kBlockK);
  if (c.n % 16 || c.k % kKMultiple || c.capacity % kWidthStep || c.capacity < kWidthStep ||
      c.capacity > c.widest) {
    return "the tile does not suit the shape";
  }

  GroupedArguments a = {};
  a.x = static_cast<char*>(c.x), a.x_scales = static_cast<float*>(c.x_scales);
  a.w_scales = static_cast<float*>(c.w_scales), a.bias = static_cast<float*>(c.bias);
  a.out = static_cast<Half*>(c.out), a.routes = c.routes, a.gather = static_cast<int*>(c.gather);
  a.id_bytes = c.id_bytes, a.groups = c.id_bytes ? c.rows : c.experts, a.experts = c.experts;
  a.routed_earlier = c.routed_earlier, a.repeat = c.repeat, a.capacity = c.capacity;
  a.n = c.n, a.k = c.k, a.k_blocks = k_blocks, a.span = ceil_div(k_blocks, spans);
  a.tiles_n = ceil_div(c.n, weight_rows), a.gated = c.gated;
  const int busy = std::min(c.rows, a.groups);
  const int64_t most_tiles = int64_t(busy + (c.rows - busy) / c.capacity) * a.tiles_n;
  if (a.groups > (c.id_bytes ? kMostUnsorted : kMostExperts) || c.rows > kMostRows ||
      most_tiles > INT_MAX / 2)
    return "there are too many rows or experts";

  const int rest = kernel->small_bytes + ceil_div(a.groups, 32) * 32 * sizeof(int2);
  a.stage_bytes = weight_rows * kBlockK + c.capacity * kTokenBytes;
  a.stages = std::min((c.shared_kib * 1024 - rest) / a.stage_bytes, kMostGroupedStages);
  if (a.stages < 2) return "the tile needs more shared memory";

  const OnDevice on_device(c.device);
  const cuuint64_t n = c.n, k = c.k;
  if (!describe(a.w, c.w, 1,
                {{k, 1, kBlockK},
                 {8, k, 8},
                 {2, (c.gated ? n / 2 : 8) * k, 2},
                 {n / 16, (c.gated ? 8 : 16) * k, cuuint32_t(weight_rows / 16)},
                 {cuuint64_t(c.experts), n * k, 1}})) {
    return "the driver refused a tensor's address or size";
  }

  const auto most = cudaFuncAttributeMaxDynamicSharedMemorySize;
  cudaError_t error = cudaFuncSetAttribute(kernel->function, most, kMostSharedBytes);
  const int blocks = std::min<int64_t>(most_tiles, c.blocks_per_sm * c.multiprocessors);
  const Launch launch(blocks, kernel->threads, a.stages * a.stage_bytes + rest, 1, c.stream);
  if (!error) error = cudaLaunchKernelEx(&launch.config, kernel->function, a);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace

void register_grouped_kernel(const GroupedKernel& kernel) { kernels().push_back(kernel); }

}  // namespace mxfp8

// Returns null, or what went wrong.
MXFP8_EXPORT const char* mxfp8_grouped(const void* call) {
  return mxfp8::run(*static_cast<const mxfp8::GroupedCall*>(call));
}

// The same for whether this driver can run the library at all.
MXFP8_EXPORT const char* mxfp8_probe(const void*) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, mxfp8::kernels().front().function);
  return error ? cudaGetErrorString(error) : nullptr;
}
