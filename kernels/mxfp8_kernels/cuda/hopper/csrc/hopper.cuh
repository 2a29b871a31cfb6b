// Thin wrappers around Hopper's PTX: clusters, mbarriers, TMA, stmatrix and WGMMA. Shared memory is
// addressed by 32-bit offsets.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace mxfp8 {

// L2 eviction policies, as `createpolicy` encodes them for a fraction of 1.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

__device__ inline uint32_t cluster_cta_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in exactly one thread of the warp. Unlike with `lane == 0`, the compiler then knows that a
// single thread takes the branch.
__device__ inline bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Maps a shared-memory address to the same offset in the cluster's CTA of that rank.
__device__ inline uint32_t map_to_cta(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A cluster barrier that orders no memory accesses, and so does not wait for stores to drain.
__device__ inline void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int BARRIER, int THREADS>
__device__ inline void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
}

// The barrier ids are constants, because an id in a register makes the kernel reserve all sixteen.
__device__ inline void sync_warpgroup(int group) {
  group == 0   ? named_barrier_sync<1, 128>()
  : group == 1 ? named_barrier_sync<2, 128>()
               : named_barrier_sync<3, 128>();
}

__device__ inline void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// `barrier` is a cluster address from `map_to_cta`, so it may lie in another CTA.
__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// In both TMA loads, `cta_mask` selects the cluster's CTAs that receive the box by multicast. A
// mask of 0 loads for this CTA alone.
__device__ inline void tma_load_2d(uint32_t to, const CUtensorMap& map, int column, int row,
                                   uint32_t barrier, uint16_t cta_mask) {
  if (cta_mask) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(cta_mask)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
  }
}

// Loads the box at coordinates (first, 0, 0, last).
__device__ inline void tma_load_4d(uint32_t to, const CUtensorMap& map, int first, int last,
                                   uint32_t barrier, uint16_t cta_mask, uint64_t policy) {
  if (cta_mask) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %7, %7, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(&map), "r"(first), "r"(last), "r"(barrier), "h"(cta_mask), "l"(policy), "r"(0)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %6, %6, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(first), "r"(last), "r"(barrier), "l"(policy), "r"(0)
        : "memory");
  }
}

__device__ inline void tma_prefetch_4d(const CUtensorMap& map, int first, int last) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %3, %3, %2}];" ::"l"(&map),
               "r"(first), "r"(last), "r"(0));
}

// Makes this thread's writes to shared memory visible to a TMA store that follows.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void tma_store_2d(const CUtensorMap& map, int column, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// Waits until this thread's TMA stores have read their shared memory, which may then be reused.
__device__ inline void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// These store 8x8 matrices of 16-bit values. Lane i gives the address of row i.
__device__ inline void stmatrix(uint32_t row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first),
               "r"(second)
               : "memory");
}

__device__ inline void stmatrix_trans(uint32_t row, uint32_t matrix) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(matrix)
               : "memory");
}

__device__ inline void stmatrix_trans(uint32_t row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(first), "r"(second)
               : "memory");
}

// `address` is a cluster address from `map_to_cta`.
__device__ inline float4 ld_shared_cluster(uint32_t address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// The WGMMA descriptor of a K-major operand in shared memory: rows of 128 bytes, with the 128-byte
// swizzle over groups of eight rows.
__device__ inline uint64_t wgmma_descriptor(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | uint64_t(1024 >> 4) << 32 | 1ull << 62;
}

// acc[64, COLUMNS] += a[64, 32] @ b[COLUMNS, 32].T, for E4M3 operands given by descriptors. The
// instruction lists every accumulator register, so library.py generates a definition for each
// width.
template <int COLUMNS>
__device__ void wgmma(float (&acc)[COLUMNS / 2], uint64_t a, uint64_t b);

// The WGMMA for 16-bit operands: a[64, 16] is in registers, and b[COLUMNS, 16] in shared memory.
template <int COLUMNS>
__device__ void wgmma(float (&acc)[COLUMNS / 2], const uint32_t (&a)[4], uint64_t b);

// Keeps the compiler from moving accesses to these registers across this point, since it does not
// know that a WGMMA writes them asynchronously.
template <int COUNT>
__device__ inline void fence_registers(float (&registers)[COUNT]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace mxfp8
