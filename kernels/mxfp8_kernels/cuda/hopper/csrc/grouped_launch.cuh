// What the grouped GEMM's launcher and its kernels agree on. Needs none of CUTLASS's headers.
#pragma once

#include "common.cuh"
#include "gemm.cuh"

namespace mxfp8 {

constexpr int kWidthStep = 16;  // tokens, between one instruction and the next wider
// A decoding stage is a quarter of what L2 fetches for a row. Two such fetches ahead time best.
constexpr int kMostGroupedStages = kDecodes ? 8 : 24;

struct GroupedArguments {
  CUtensorMap w;
  const char* x;
  const float *x_scales, *w_scales, *bias;
  Half* out;
  // Rows come in groups. With `id_bytes`, each row is a group and this holds its expert; without,
  // each expert has a group, and this holds the row past its last.
  const void* routes;
  int id_bytes, groups, experts;
  int routed_earlier;  // so that `routes` may be read before the kernel ahead has ended
  const int* gather;
  Divisor repeat;    // with `id_bytes`, how many rows in turn read the same row of x
  Divisor capacity;  // the most tokens in a tile
  int n, k, k_blocks, tiles_n, gated;
  int span;  // blocks of K that the tensor core may sum before the sum is carried
  int stages, stage_bytes;
};

// What the launcher needs to know of one instantiation.
struct GroupedKernel {
  void (*function)(GroupedArguments);
  int groups, slabs, widest, threads, small_bytes;
};

void register_grouped_kernel(const GroupedKernel& kernel);

}  // namespace mxfp8
