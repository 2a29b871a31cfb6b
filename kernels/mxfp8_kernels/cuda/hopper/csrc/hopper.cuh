// Hopper's instructions by name. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace mxfp8 {

// L2 policies, as `createpolicy` encodes them for a fraction of 1.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

__device__ inline uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in one thread of the warp. Unlike a test of the lane, the compiler knows that it is one.
__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

__device__ inline uint32_t in_block(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Orders no memory, and so does not wait for stores to drain.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int BARRIER, int THREADS>
__device__ inline void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
}

// A barrier named by a register would make the kernel reserve all sixteen.
__device__ inline void sync_warpgroup(int group) {
  group == 0   ? sync_threads<1, 128>()
  : group == 1 ? sync_threads<2, 128>()
               : sync_threads<3, 128>();
}

__device__ inline void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void expect_bytes(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// `barrier` comes from `in_block`.
__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void wait_barrier(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ inline void fetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The loads take a mask of the cluster's blocks that get the box, or 0 for this block alone.
__device__ inline void load_2d(uint32_t to, const CUtensorMap& map, int column, int row,
                               uint32_t barrier, uint16_t blocks) {
  if (blocks) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
  }
}

__device__ inline void load_4d(uint32_t to, const CUtensorMap& map, int first, int last,
                               uint32_t barrier, uint16_t blocks, uint64_t policy) {
  if (blocks) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %7, %7, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(&map), "r"(first), "r"(last), "r"(barrier), "h"(blocks), "l"(policy), "r"(0)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %6, %6, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(first), "r"(last), "r"(barrier), "l"(policy), "r"(0)
        : "memory");
  }
}

__device__ inline void prefetch_4d(const CUtensorMap& map, int first, int last) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %3, %3, %2}];" ::"l"(&map),
               "r"(first), "r"(last), "r"(0));
}

__device__ inline void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_2d(const CUtensorMap& map, int column, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

__device__ inline void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// These store 8x8 matrices of 16-bit values. Lane i gives the address of row i.
__device__ inline void store_matrices(uint32_t row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first),
               "r"(second)
               : "memory");
}

__device__ inline void store_transposed(uint32_t row, uint32_t matrix) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(matrix)
               : "memory");
}

__device__ inline void store_transposed(uint32_t row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(first), "r"(second)
               : "memory");
}

// `address` comes from `in_block`.
__device__ inline float4 load_from_cluster(uint32_t address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Rows of 128 bytes, swizzled in groups of eight.
__device__ inline uint64_t matrix_descriptor(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | uint64_t(1024 >> 4) << 32 | 1ull << 62;
}

// sum[64, COLUMNS] += a[64, 32] times b[COLUMNS, 32] transposed, in E4M3. The build writes one
// for each width, since the instruction spells out its registers.
template <int COLUMNS>
__device__ void multiply(float (&sum)[COLUMNS / 2], uint64_t a, uint64_t b);

// The same with a[64, 16] in registers, and 16-bit operands.
template <int COLUMNS>
__device__ void multiply(float (&sum)[COLUMNS / 2], const uint32_t (&a)[4], uint64_t b);

// Keeps the compiler from moving uses of these registers across this point.
template <int COUNT>
__device__ inline void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace mxfp8
