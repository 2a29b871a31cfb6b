// The grouped GEMM's launcher: it validates the tile against the shape, encodes the weights' TMA
// descriptor and launches the kernel of grouped.cuh.
#include <algorithm>
#include <climits>
#include <vector>

#include "grouped_launch.cuh"

namespace mxfp8 {
namespace {

constexpr int kMaxExperts = 1024, kMaxUnsorted = 32, kMaxRows = 1 << 25;

// Packed by grouped.py. The fields from `groups` on are those of `GroupedTile`.
struct GroupedCall {
  void *x, *x_scales, *w, *w_scales, *bias, *out, *routes, *gather;
  cudaStream_t stream;
  int rows, experts, n, k, id_bytes, repeat, routed_earlier, gated;
  int device, sm_count, max_accumulation;
  int groups, slabs, widest, capacity, shared_kib, ctas_per_sm;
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
  const int intervals = ceil_div(k_blocks, c.max_accumulation / kBlockK);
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
  a.n = c.n, a.k = c.k, a.k_blocks = k_blocks, a.promote_every = ceil_div(k_blocks, intervals);
  a.tiles_n = ceil_div(c.n, weight_rows), a.gated = c.gated;
  // Only the device knows each expert's rows, so the grid is sized by an upper bound on the tiles.
  const int busy = std::min(c.rows, a.groups);
  const int64_t max_tiles = int64_t(busy + (c.rows - busy) / c.capacity) * a.tiles_n;
  if (a.groups > (c.id_bytes ? kMaxUnsorted : kMaxExperts) || c.rows > kMaxRows ||
      max_tiles > INT_MAX / 2)
    return "there are too many rows or experts";

  const int rest = kernel->small_bytes + ceil_div(a.groups, 32) * 32 * sizeof(int2);
  a.stage_bytes = weight_rows * kBlockK + c.capacity * kTokenBytes;
  a.stages = std::min((c.shared_kib * 1024 - rest) / a.stage_bytes, kMaxGroupedStages);
  if (a.stages < 2) return "the tile needs more shared memory";

  const DeviceGuard device_guard(c.device);
  const cuuint64_t n = c.n, k = c.k;
  if (!encode_tensor_map(a.w, c.w, 1,
                         {{k, 1, kBlockK},
                          {8, k, 8},
                          {2, (c.gated ? n / 2 : 8) * k, 2},
                          {n / 16, (c.gated ? 8 : 16) * k, cuuint32_t(weight_rows / 16)},
                          {cuuint64_t(c.experts), n * k, 1}})) {
    return "the driver refused a tensor's address or size";
  }

  const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  cudaError_t error = cudaFuncSetAttribute(kernel->function, attribute, kMaxSharedBytes);
  const int ctas = std::min<int64_t>(max_tiles, c.ctas_per_sm * c.sm_count);
  const Launch launch(ctas, kernel->threads, a.stages * a.stage_bytes + rest, 1, c.stream);
  if (!error) error = cudaLaunchKernelEx(&launch.config, kernel->function, a);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace

void register_grouped_kernel(const GroupedKernel& kernel) { kernels().push_back(kernel); }

}  // namespace mxfp8

// Returns null on success, or an error message.
MXFP8_EXPORT const char* mxfp8_grouped(const void* call) {
  return mxfp8::run(*static_cast<const mxfp8::GroupedCall*>(call));
}

// Returns null if this driver can run the library's kernels, or an error message.
MXFP8_EXPORT const char* mxfp8_probe(const void*) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, mxfp8::kernels().front().function);
  return error ? cudaGetErrorString(error) : nullptr;
}
