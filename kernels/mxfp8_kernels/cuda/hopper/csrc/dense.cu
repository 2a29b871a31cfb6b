// Checks a dense GEMM's tile, describes its tensors to the copy engine, and launches it.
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

// As dense.py packs it.
struct DenseCall {
  void *x, *x_scales, *w, *w_scales, *bias;
  Half* out[2];
  cudaStream_t stream;
  int m, n, k, gated, cut, device, multiprocessors, longest_sum;
  int groups, width, flipped, stages, splits, cluster_n, cluster_m, passes, blocks_per_sm,
      lookahead;
};

std::vector<DenseKernel>& kernels() {
  static std::vector<DenseKernel> all;
  return all;
}

// How many clusters run at once. They cannot span the chip's partitions, so only the driver knows.
cudaError_t resident_clusters(const DenseKernel& kernel, int device, int cluster, int bytes,
                              int& count) {
  static std::mutex mutex;
  static std::map<std::tuple<const DenseKernel*, int, int, int>, int> known;
  const std::lock_guard lock(mutex);
  int& entry = known[{&kernel, device, cluster, bytes}];
  if (entry == 0) {
    const auto most = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel.function, most, kMostSharedBytes)) return error;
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
    return k.groups == c.groups && k.width == c.width && k.flipped == c.flipped;
  });
  if (kernel == kernels().end()) return "no kernel has that tile";
  const int rows = c.flipped ? c.width : 64 * c.groups,
            tokens = c.flipped ? 64 * c.groups : c.width;
  const int sharers = c.cluster_n * c.cluster_m, cluster = sharers * c.splits;
  const int k_blocks = ceil_div(c.k, kBlockK), own_blocks = ceil_div(k_blocks, c.splits);
  const int spans = ceil_div(own_blocks, c.longest_sum / kBlockK);
  if (c.n % 16 || c.k % kKMultiple || c.stages < 2 || c.stages > kMostStages ||
      cluster > kMostSplits || (c.splits > 1 && sharers > 1) || c.splits > k_blocks ||
      rows / 16 % c.cluster_m || tokens % (8 * c.cluster_n) || c.passes > 2 ||
      tokens % (8 * c.passes) || (c.flipped && (c.gated || c.splits > 1 || c.passes > 1)) ||
      c.cut % 64 || c.cut >= c.n || (c.cut && c.gated) || (spans > 1 && !kernel->carries)) {
    return "the tile does not suit the shape";
  }

  DenseArguments a = {};
  a.x_scales = static_cast<float*>(c.x_scales), a.w_scales = static_cast<float*>(c.w_scales);
  a.bias = static_cast<Half*>(c.bias), a.out_data[0] = c.out[0], a.out_data[1] = c.out[1];
  a.cut = c.cut ? c.cut : INT_MAX;
  a.widths[0] = c.cut ? c.cut : c.gated ? c.n / 2 : c.n, a.widths[1] = c.n - c.cut;
  a.m = c.m, a.n = c.n, a.k_blocks = k_blocks, a.span = ceil_div(own_blocks, spans),
  a.gated = c.gated;
  a.stages = c.stages, a.lookahead = c.lookahead, a.passes = c.gated ? 1 : c.passes;
  a.spare = c.longest_sum / kBlockK - a.span;
  a.splits = c.splits, a.cluster_n = c.cluster_n, a.cluster_m = c.cluster_m, a.cluster = cluster;
  a.own_pairs = rows / 16 / c.cluster_m, a.own_tokens = tokens / c.cluster_n;
  const int tiles_n = ceil_div(c.n, rows * c.cluster_n);
  a.tiles_m = ceil_div(c.m, tokens * c.cluster_m);
  if (int64_t(tiles_n) * a.tiles_m * cluster > Divisor::kMostDividend)
    return "there are too many tiles";
  const int band = ceil_div(a.tiles_m, ceil_div(a.tiles_m * tokens * c.cluster_m, kBandTokens));
  a.tiles = tiles_n * a.tiles_m, a.band = band, a.per_band = band * tiles_n;
  a.last_band = (a.tiles_m - 1) % band + 1;
  if (c.splits > 1) {  // the partial sums reuse the ring
    a.large_bytes = std::max(c.stages * kernel->stage_bytes, kernel->partial_bytes);
  } else {
    a.staging_bytes = ceil_div(c.width / a.passes * (c.gated ? 64 : 128), 1024) * 1024;
    a.large_bytes = c.stages * kernel->stage_bytes + c.groups * a.staging_bytes;
  }
  const int bytes = a.large_bytes + kernel->small_bytes;
  if (bytes > kMostSharedBytes) return "the tile needs too much shared memory";

  const OnDevice on_device(c.device);
  int clusters = 0;
  if (auto error = resident_clusters(*kernel, c.device, cluster, bytes, clusters)) {
    return cudaGetErrorString(error);
  }
  clusters = std::min({clusters, a.tiles, c.blocks_per_sm * c.multiprocessors / cluster});
  a.clusters = c.splits > 1 ? a.tiles : clusters;  // a split leaves no ring for a second tile

  const cuuint64_t m = c.m, n = c.n, k = c.k;
  const auto describe_out = [&](int part) {
    const cuuint64_t width = a.widths[part];
    const cuuint32_t columns = c.gated || c.flipped ? 32 : 64,
                     height = c.flipped ? 64 : tokens / a.passes;
    return describe(a.out[part], c.out[part], 2, {{width, 2, columns}, {m, 2 * width, height}});
  };
  const bool described =
      describe(a.w, c.w, 1,
               {{k, 1, kBlockK},
                {8, k, 8},
                {2, (c.gated ? n / 2 : 8) * k, 2},
                {n / 16, (c.gated ? 8 : 16) * k, cuuint32_t(rows / 16 / c.cluster_m)}}) &&
      describe(a.x, c.x, kTokenElementBytes,
               {{k, kTokenElementBytes, kBlockK},
                {m, k * kTokenElementBytes, cuuint32_t(tokens / c.cluster_n)}}) &&
      describe_out(0) && (!c.cut || describe_out(1));
  if (!described) return "the driver refused a tensor's address or size";

  const Launch launch(a.clusters * cluster, kernel->threads, bytes, cluster, c.stream);
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, kernel->function, a);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace

void register_dense_kernel(const DenseKernel& kernel) { kernels().push_back(kernel); }

}  // namespace mxfp8

// Returns null, or what went wrong.
MXFP8_EXPORT const char* mxfp8_dense(const void* call) {
  return mxfp8::run(*static_cast<const mxfp8::DenseCall*>(call));
}

// The same for whether this driver can run the library at all.
MXFP8_EXPORT const char* mxfp8_probe(const void*) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, mxfp8::kernels().front().function);
  return error ? cudaGetErrorString(error) : nullptr;
}
