// The W8A16 mainloop of both GEMMs: acc += dequantize(w) @ x.T. Each consumer warp reads its E4M3
// weight rows from shared memory, multiplies them by their E8M0 scales, and passes the 16-bit
// results to WGMMA in registers, as the A operand.
//
// The weight's elements are in the order of `layouts.Interleaved`, in which one 32-bit word holds
// the four elements (two registers) that a thread supplies to one WGMMA for one row. The scales are
// row-major [N, K / 32], two per K block. They are read directly from global memory, because a
// stage's two bytes per row are too few for TMA.
#pragma once

#include "common.cuh"
#include "gemm.cuh"

namespace mxfp8 {

// Dequantizes two E4M3 elements: byte `slot` of each 16-bit half of `word`. `factors` holds two
// bfloat16 scales, of which `half` selects one. The arithmetic is in bfloat16, and only the
// conversion to float16 rounds.
__device__ inline uint32_t dequantize_pair(uint32_t word, int slot, uint32_t factors, int half) {
  using Pair = __nv_bfloat162;
  uint32_t bits;  // both bytes sign-extended to 16 bits, so the shift keeps the sign on top
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(word), "r"(0xA280 + 0x1111 * slot));
  bits = bits << 4 & 0x87F087F0;
  const uint32_t gap = 0x7B807B80;  // 2^120, the gap between E4M3's and bfloat16's exponent biases
  const Pair both = reinterpret_cast<const Pair&>(factors);
  const Pair element = reinterpret_cast<const Pair&>(bits) * reinterpret_cast<const Pair&>(gap);
  const Pair weight = element * (half ? __high2bfloat162(both) : __low2bfloat162(both));
  bits = reinterpret_cast<const uint32_t&>(weight);
#ifdef MXFP8_FLOAT16
  bits = pack(__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000));
#endif
  return bits;
}

// Converts two E8M0 scales to bfloat16. The smallest scale, 2^-127, becomes a subnormal.
__device__ inline uint32_t scales_to_bf16(uint32_t scales) {
  return __vmaxu2(__byte_perm(scales, 0, 0x4140) << 7, 0x00400040);
}

// One thread's state along K. The thread has two weight rows in each of SLABS slabs of 64 rows.
template <int SLABS>
class Dequantizer {
 public:
  __device__ Dequantizer(const void* scales, int k_blocks)
      : scales_(static_cast<const uint16_t*>(scales)), k_blocks_(k_blocks) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16;
    smem_offset_ = row * kBlockK + 16 * (threadIdx.x / 16 % 2 ^ row / 2 % 4);  // 64-byte swizzle
    // The empty asm keeps the compiler from recomputing the offset for every K block.
    if constexpr (kW8A16) asm volatile("" : "+r"(smem_offset_));
  }

  // Begins a tile by loading its first scales, so call it well before `mainloop` to hide that
  // latency. row_of(slab, half) returns the thread's weight row, counted across all experts.
  // `exclusive` says that no other tile reads those rows.
  template <typename RowOf>
  __device__ void start(int first_block, bool exclusive, RowOf row_of) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) rows_[i] = uint32_t(row_of(i / 2, i % 2)) * k_blocks_;
    block_ = first_block, owner_ = 0, exclusive_ = exclusive;
    prefetch_scales();
  }

  // Accumulates `k_blocks` K blocks. acquire() waits for the next pipeline stage and returns its
  // index, mma(stage, slab, fragment, step) issues one of the stage's four WGMMAs for a slab, and
  // release(stage) hands the stage back to the producers.
  //
  // The WGMMAs of one half of a K block run while the other half is dequantized. No WGMMA stays in
  // flight from one iteration to the next, because the compiler could then not give the same
  // registers to several instances of this loop.
  template <typename Acquire, typename Mma, typename Release>
  __device__ void mainloop(int k_blocks, uint32_t weights, int stage_bytes, Acquire acquire,
                           Mma mma, Release release) {
    Block block;
    Fragments fragments[2];
    int next_stage;
    const auto begin_block = [&] {
      next_stage = acquire();
      read(block, weights + next_stage * stage_bytes);
      dequantize(fragments[0], block, 0);
    };
    begin_block();
#pragma unroll 1
    do {
      const int stage = next_stage;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == 1) dequantize(fragments[1], block, 1);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i)
          mma(stage, i % SLABS, fragments[half][i % SLABS][i / SLABS], 2 * half + i / SLABS);
        wgmma_commit();
      }
      wgmma_wait<1>();
      if (--k_blocks) begin_block();
      wgmma_wait<0>();
      release(stage);
    } while (k_blocks);
  }

 private:
  struct Block {
    uint32_t words[2][SLABS][4], factors[2 * SLABS];
  };
  using Fragments = uint32_t[SLABS][2][4];  // A operands for the two WGMMA steps in half a K block

  __device__ void read(Block& block, uint32_t weights) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      uint32_t (&to)[4] = block.words[i / SLABS][i % SLABS];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(weights + i % SLABS * 64 * kBlockK + (smem_offset_ ^ i / SLABS * 32))
                   : "memory");
    }
    take_factors(block.factors);
  }

  __device__ static void dequantize(Fragments& fragments, const Block& block, int half) {
#pragma unroll
    for (int i = 0; i < 8 * SLABS; ++i) {
      const int slab = i / 8, step = i / 4 % 2, slot = i / 2 % 2, lower = i % 2;
      const uint32_t word = block.words[half][slab][2 * step + lower];
      uint32_t& pair = fragments[slab][step][i % 4];
      pair = dequantize_pair(word, slot, block.factors[2 * slab + lower], half);
      asm volatile("" : "+r"(pair)::"memory");
    }
  }

  // Loads the scales of the next four K blocks: each of the four threads that share a row loads one
  // block's. If no other tile reads the row, its last 32 bytes are marked evict-first, so that used
  // scales do not push the activations out of L2.
  __device__ void prefetch_scales() {
    constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;
    const uint64_t policy = exclusive_ && k_blocks_ - block_ <= 16 ? kEvictFirst : kEvictNormal;
    const int own_block = min(block_ + int(threadIdx.x % 4), k_blocks_ - 1);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      asm volatile("ld.global.nc.L2::cache_hint.u16 %0, [%1], %2;"
                   : "=r"(prefetched_[i])
                   : "l"(scales_ + (rows_[i] + own_block)), "l"(policy));
    }
    block_ += 4;
  }

  // Broadcasts the current K block's scales from the thread that loaded them, `owner_`.
  __device__ void take_factors(uint32_t (&factors)[2 * SLABS]) {
    if (owner_ == 0) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) held_[i] = scales_to_bf16(prefetched_[i]);
      prefetch_scales();
    }
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) factors[i] = __shfl_sync(~0u, held_[i], owner_, 4);
    owner_ = (owner_ + 1) & 3;
  }

  const uint16_t* const scales_;
  const int k_blocks_;
  uint32_t smem_offset_, rows_[2 * SLABS], prefetched_[2 * SLABS], held_[2 * SLABS] = {};
  int block_, owner_;
  bool exclusive_;
};

}  // namespace mxfp8
