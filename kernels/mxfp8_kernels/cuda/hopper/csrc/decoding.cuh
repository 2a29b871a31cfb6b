// MXFP8 weights against 16-bit tokens: each warp decodes its rows into the tensor core's registers.
//
// The elements are in `layouts.Interleaved`, so that a word of them holds the two registers that a
// thread gives one instruction for one row.
#pragma once

#include "common.cuh"
#include "gemm.cuh"

namespace mxfp8 {

// That byte of each half of `word`, times that half of `factors`. Only a float16 result rounds.
__device__ inline uint32_t decode_pair(uint32_t word, int slot, uint32_t factors, int half) {
  using Pair = __nv_bfloat162;
  uint32_t bits;  // each byte with its sign extended, which the shift leaves in the top bit
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(word), "r"(0xA280 + 0x1111 * slot));
  bits = bits << 4 & 0x87F087F0;
  const uint32_t gap = 0x7B807B80;  // 2^120, between E4M3's exponent bias and bfloat16's
  const Pair both = reinterpret_cast<const Pair&>(factors);
  const Pair element = reinterpret_cast<const Pair&>(bits) * reinterpret_cast<const Pair&>(gap);
  const Pair weight = element * (half ? __high2bfloat162(both) : __low2bfloat162(both));
  bits = reinterpret_cast<const uint32_t&>(weight);
#ifdef MXFP8_FLOAT16
  bits = pack(__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000));
#endif
  return bits;
}

// Two E8M0 scales as bfloat16. The least is subnormal.
__device__ inline uint32_t factors_of(uint32_t scales) {
  return __vmaxu2(__byte_perm(scales, 0, 0x4140) << 7, 0x00400040);
}

// Walks along K for a thread's two rows in each of SLABS slabs of 64.
template <int SLABS>
class Decoder {
 public:
  __device__ Decoder(const void* scales, int k_blocks)
      : scales_(static_cast<const uint16_t*>(scales)), k_blocks_(k_blocks) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16;
    place_ = row * kBlockK + 16 * (threadIdx.x / 16 % 2 ^ row / 2 % 4);  // swizzled
    if constexpr (kDecodes) asm volatile("" : "+r"(place_));  // or each block would work it out
  }

  // row_of(slab, half) counts through all experts. `alone` says that no other tile reads those
  // rows. Best called a while before the first `add`.
  template <typename RowOf>
  __device__ void start(int first_block, bool alone, RowOf row_of) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) rows_[i] = uint32_t(row_of(i / 2, i % 2)) * k_blocks_;
    block_ = first_block, turn_ = 0, alone_ = alone;
    fetch();
  }

  // Adds that many blocks of K. `acquire` waits for the next stage and gives its number, and
  // multiply(stage, slab, registers, step) is called four times for each slab of it.
  //
  // The tensor core reads one half's registers while the other half's are decoded. No product is
  // left running into the next turn, since then no two such loops could share their registers.
  template <typename Acquire, typename Multiply, typename Release>
  __device__ void add(int blocks, uint32_t weights, int stage_bytes, Acquire acquire,
                      Multiply multiply, Release release) {
    Block block;
    Registers decoded[2];
    int coming_stage;
    const auto begin_block = [&] {
      coming_stage = acquire();
      read(block, weights + coming_stage * stage_bytes);
      decode(decoded[0], block, 0);
    };
    begin_block();
#pragma unroll 1
    do {
      const int stage = coming_stage;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == 1) decode(decoded[1], block, 1);
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i)
          multiply(stage, i % SLABS, decoded[half][i % SLABS][i / SLABS], 2 * half + i / SLABS);
        commit_products();
      }
      wait_for_products<1>();
      if (--blocks) begin_block();
      wait_for_products<0>();
      release(stage);
    } while (blocks);
  }

 private:
  struct Block {
    uint32_t words[2][SLABS][4], factors[2 * SLABS];
  };
  using Registers = uint32_t[SLABS][2][4];  // for the two steps in half of a block

  __device__ void read(Block& block, uint32_t weights) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      uint32_t(&to)[4] = block.words[i / SLABS][i % SLABS];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(weights + i % SLABS * 64 * kBlockK + (place_ ^ i / SLABS * 32))
                   : "memory");
    }
    take_factors(block.factors);
  }

  __device__ static void decode(Registers& decoded, const Block& block, int half) {
#pragma unroll
    for (int i = 0; i < 8 * SLABS; ++i) {
      const int slab = i / 8, step = i / 4 % 2, slot = i / 2 % 2, lower = i % 2;
      const uint32_t word = block.words[half][slab][2 * step + lower];
      uint32_t& pair = decoded[slab][step][i % 4];
      pair = decode_pair(word, slot, block.factors[2 * slab + lower], half);
      asm volatile("" : "+r"(pair)::"memory");
    }
  }

  // The four threads that share a row each load the scales of one block, four blocks ahead.
  // With a row's last 32 bytes L2 is told to let it go, or spent scales would crowd out the tokens.
  __device__ void fetch() {
    constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;
    const uint64_t policy = alone_ && k_blocks_ - block_ <= 16 ? kEvictFirst : kEvictNormal;
    const int own_block = min(block_ + int(threadIdx.x % 4), k_blocks_ - 1);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      asm volatile("ld.global.nc.L2::cache_hint.u16 %0, [%1], %2;"
                   : "=r"(coming_[i])
                   : "l"(scales_ + (rows_[i] + own_block)), "l"(policy));
    }
    block_ += 4;
  }

  __device__ void take_factors(uint32_t (&factors)[2 * SLABS]) {
    if (turn_ == 0) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) held_[i] = factors_of(coming_[i]);
      fetch();
    }
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) factors[i] = __shfl_sync(~0u, held_[i], turn_, 4);
    turn_ = (turn_ + 1) & 3;
  }

  const uint16_t* const scales_;
  const int k_blocks_;
  uint32_t place_, rows_[2 * SLABS], coming_[2 * SLABS], held_[2 * SLABS] = {};
  int block_, turn_;
  bool alone_;
};

}  // namespace mxfp8
