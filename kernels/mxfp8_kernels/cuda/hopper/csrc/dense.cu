// The dense GEMM's launcher: it validates the tile against the shape, encodes the TMA descriptors
// and launches the kernel of dense.cuh.
#include <algorithm>
#include <climits>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "dense.cuh"

namespace mxfp8 {
namespace {

constexpr int kBandTokens = 2048;

// Packed by dense.py. The fields from `groups` on are those of `HopperTile`.
struct DenseCall {
  void *x, *x_scales, *w, *w_scales, *bias;
  Half* out[2];
  cudaStream_t stream;
  int m, n, k, gated, cut, device, sm_count, max_accumulation;
  int groups, width, swap_ab, stages, split_k, cluster_n, cluster_m, passes, ctas_per_sm, lookahead;
};

std::vector<DenseKernel>& kernels() {
  static std::vector<DenseKernel> all;
  return all;
}

// Finds how many clusters can be resident at once. A cluster cannot span GPCs, so the SM count does
// not give that number and the driver is asked, once per configuration.
cudaError_t resident_clusters(const DenseKernel& kernel, int device, int cluster, int bytes,
                              int& count) {
  static std::mutex mutex;
  static std::map<std::tuple<const DenseKernel*, int, int, int>, int> known;
  const std::lock_guard lock(mutex);
  int& entry = known[{&kernel, device, cluster, bytes}];
  if (entry == 0) {
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel.function, attribute, kMaxSharedBytes))
      return error;
    Launch launch(cluster, kernel.threads, bytes, cluster, nullptr);
    launch.config.attrs = launch.attributes + 1, launch.config.numAttrs = 1;
    if (auto error = cudaOccupancyMaxActiveClusters(&entry, kernel.function, &launch.config))
      return error;
  }
  count = entry;
  return cudaSuccess;
}

const char* run(const DenseCall& c) {
  const auto kernel = std::find_if(kernels().begin(), kernels().end(), [&](const DenseKernel& k) {
    return k.groups == c.groups && k.width == c.width && k.swap_ab == c.swap_ab;
  });
  if (kernel == kernels().end()) return "no kernel has that tile";
  const int rows = c.swap_ab ? c.width : 64 * c.groups,
            tokens = c.swap_ab ? 64 * c.groups : c.width;
  const int multicast_ctas = c.cluster_n * c.cluster_m, cluster = multicast_ctas * c.split_k;
  const int k_blocks = ceil_div(c.k, kBlockK), own_k_blocks = ceil_div(k_blocks, c.split_k);
  const int intervals = ceil_div(own_k_blocks, c.max_accumulation / kBlockK);
  if (c.n % 16 || c.k % kKMultiple || c.stages < 2 || c.stages > kMaxStages ||
      cluster > kMaxClusterSize || (c.split_k > 1 && multicast_ctas > 1) || c.split_k > k_blocks ||
      rows / 16 % c.cluster_m || tokens % (8 * c.cluster_n) || c.passes > 2 ||
      tokens % (8 * c.passes) || (c.swap_ab && (c.gated || c.split_k > 1 || c.passes > 1)) ||
      c.cut % 64 || c.cut >= c.n || (c.cut && c.gated) || (intervals > 1 && !kernel->promotes)) {
    return "the tile does not suit the shape";
  }

  DenseArguments a = {};
  a.x_scales = static_cast<float*>(c.x_scales), a.w_scales = static_cast<float*>(c.w_scales);
  a.bias = static_cast<Half*>(c.bias), a.out_data[0] = c.out[0], a.out_data[1] = c.out[1];
  a.cut = c.cut ? c.cut : INT_MAX;
  a.widths[0] = c.cut ? c.cut : c.gated ? c.n / 2 : c.n, a.widths[1] = c.n - c.cut;
  a.m = c.m, a.n = c.n, a.k_blocks = k_blocks, a.promote_every = ceil_div(own_k_blocks, intervals),
  a.gated = c.gated;
  a.stages = c.stages, a.lookahead = c.lookahead, a.passes = c.gated ? 1 : c.passes;
  a.promote_slack = c.max_accumulation / kBlockK - a.promote_every;
  a.split_k = c.split_k, a.cluster_n = c.cluster_n, a.cluster_m = c.cluster_m, a.cluster = cluster;
  a.own_pairs = rows / 16 / c.cluster_m, a.own_tokens = tokens / c.cluster_n;
  const int tiles_n = ceil_div(c.n, rows * c.cluster_n);
  a.tiles_m = ceil_div(c.m, tokens * c.cluster_m);
  if (int64_t(tiles_n) * a.tiles_m * cluster > Divisor::kMaxDividend)
    return "there are too many tiles";
  const int band = ceil_div(a.tiles_m, ceil_div(a.tiles_m * tokens * c.cluster_m, kBandTokens));
  a.tiles = tiles_n * a.tiles_m, a.band = band, a.per_band = band * tiles_n;
  a.last_band = (a.tiles_m - 1) % band + 1;
  if (c.split_k > 1) {  // the partial results reuse the pipeline's shared memory
    a.large_bytes = std::max(c.stages * kernel->stage_bytes, kernel->partial_bytes);
  } else {
    a.staging_bytes = ceil_div(c.width / a.passes * (c.gated ? 64 : 128), 1024) * 1024;
    a.large_bytes = c.stages * kernel->stage_bytes + c.groups * a.staging_bytes;
  }
  const int bytes = a.large_bytes + kernel->small_bytes;
  if (bytes > kMaxSharedBytes) return "the tile needs too much shared memory";

  const DeviceGuard device_guard(c.device);
  int clusters = 0;
  if (auto error = resident_clusters(*kernel, c.device, cluster, bytes, clusters)) {
    return cudaGetErrorString(error);
  }
  clusters = std::min({clusters, a.tiles, c.ctas_per_sm * c.sm_count / cluster});
  // Split-K is not persistent: its partial results overwrite the pipeline that a second tile needs.
  a.clusters = c.split_k > 1 ? a.tiles : clusters;

  const cuuint64_t m = c.m, n = c.n, k = c.k;
  const auto encode_out = [&](int part) {
    const cuuint64_t width = a.widths[part];
    const cuuint32_t columns = c.gated || c.swap_ab ? 32 : 64,
                     height = c.swap_ab ? 64 : tokens / a.passes;
    return encode_tensor_map(a.out[part], c.out[part], 2,
                             {{width, 2, columns}, {m, 2 * width, height}});
  };
  const bool encoded =
      encode_tensor_map(a.w, c.w, 1,
                        {{k, 1, kBlockK},
                         {8, k, 8},
                         {2, (c.gated ? n / 2 : 8) * k, 2},
                         {n / 16, (c.gated ? 8 : 16) * k, cuuint32_t(rows / 16 / c.cluster_m)}}) &&
      encode_tensor_map(a.x, c.x, kTokenElementBytes,
                        {{k, kTokenElementBytes, kBlockK},
                         {m, k * kTokenElementBytes, cuuint32_t(tokens / c.cluster_n)}}) &&
      encode_out(0) && (!c.cut || encode_out(1));
  if (!encoded) return "the driver refused a tensor's address or size";

  const Launch launch(a.clusters * cluster, kernel->threads, bytes, cluster, c.stream);
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, kernel->function, a);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace

void register_dense_kernel(const DenseKernel& kernel) { kernels().push_back(kernel); }

}  // namespace mxfp8

// Returns null on success, or an error message.
MXFP8_EXPORT const char* mxfp8_dense(const void* call) {
  return mxfp8::run(*static_cast<const mxfp8::DenseCall*>(call));
}

// Returns null if this driver can run the library's kernels, or an error message.
MXFP8_EXPORT const char* mxfp8_probe(const void*) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, mxfp8::kernels().front().function);
  return error ? cudaGetErrorString(error) : nullptr;
}
