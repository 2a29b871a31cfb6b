// The types that the grouped GEMM's launcher and kernels share. They are apart from grouped.cuh so
// that the launcher compiles without CUTLASS's headers.
#pragma once

#include "common.cuh"
#include "gemm.cuh"

namespace mxfp8 {

constexpr int kWidthStep = 16;  // a tile's WGMMA width is a multiple of this many tokens
// A W8A16 stage holds 64 bytes of each weight row, and L2 fetches 256 at a time. Loading two such
// fetches ahead, which is eight stages, is fastest.
constexpr int kMaxGroupedStages = kW8A16 ? 8 : 24;
constexpr int kPrefetchChunk = 4096;  // in bytes

struct GroupedArguments {
  CUtensorMap w;
  const char* x;
  const float *x_scales, *w_scales, *bias;
  Half* out;
  // The rows of `out` form `groups` groups (not warpgroups), each with one expert. If `id_bytes` is
  // 0, the rows are sorted: group e is expert e's rows, and routes[e] is the row past its last.
  // Otherwise each row is its own group, and `routes` holds the rows' expert ids, of that size.
  const void* routes;
  int id_bytes, groups, experts;
  int routed_earlier;  // whether `routes` is already complete, and may be read before `pdl_wait`
  const int* gather;   // if not null, the row of x that each sorted row reads
  int masked_rows;     // if not 0, expert e's rows of `out` begin at e * masked_rows instead
  Divisor repeat;      // with `id_bytes`, how many consecutive rows read the same row of x
  Divisor capacity;    // the most tokens in the tiles of one cluster
  int multicasts;      // 1 if two CTAs form a cluster, and each loads half of the weights for both
  Gate gate;
  const char* weights;  // their first `prefetched_chunks` go to L2 before the routing is known
  int prefetched_chunks, prefetching_ctas;
  int n, k, k_blocks, tiles_n;
  int promote_every;  // steps along K between two calls of `promote` (see gemm.cuh)
  int stages, stage_bytes;
};

// What the launcher in grouped.cu needs to know about one instantiation of the kernel.
struct GroupedKernel {
  void (*function)(GroupedArguments);
  int groups, slabs, widest, threads, small_bytes;
  bool promotes, may_multicast;
};

void register_grouped_kernel(const GroupedKernel& kernel);

}  // namespace mxfp8
