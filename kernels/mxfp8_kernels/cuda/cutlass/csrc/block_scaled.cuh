// The recipe (see collective.cuh) for MXFP8 on Blackwell, whose block-scaled MMA applies an E8M0
// scale to every 32 elements along K in hardware. The weights' scales arrive swizzled. The
// activations' scales arrive row-major, and the set-up kernel swizzles them.
//
// The weights are operand A, which needs 128 rows per CTA. The tokens are operand B, so a tile can
// be as narrow as 64 tokens on SM100, or 32 on SM120.
#pragma once

#include "collective.cuh"

namespace mxfp8 {

// The block-scaled MMA reads scales in swizzled atoms of 128 rows by 4 scales, and each expert must
// start on a new atom. This class rearranges the activations' scales into that layout in the
// workspace, and gathers the rows of x, because CUTLASS can do neither.
class SwizzledTokens {
 public:
  void reserve(const CollectiveCall& c, Arena& arena) {
    scales_ = arena.take<uint4>(int64_t(bands(c)) * atoms(c) * kLines);
    gathered_ = arena.take<uint4>(c.gather ? int64_t(c.rows) * (c.k / 16) : 0);
  }

  int64_t ctas(const CollectiveCall& c) const {
    return scale_ctas(c) + (c.gather ? ceil_div<int64_t>(c.rows, kWarps) : 0);
  }

  __host__ __device__ void rearrange(const CollectiveCall& c, int cta, int thread) const {
    if (cta >= scale_ctas(c))
      return gather_row(c, (cta - scale_ctas(c)) * kWarps + thread / 32, thread % 32);
    // Adjacent threads take adjacent atoms, so that both reads and writes cover whole sectors.
    const int per_band = ceil_div(atoms(c), kWarps);
    const int atom = cta % per_band * kWarps + thread % kWarps;
    if (atom < atoms(c)) swizzle_line(c, cta / per_band, atom, thread / kWarps);
  }

  __host__ __device__ OperandPointers tokens(const CollectiveCall& c, int expert, int start) const {
    const uint8_t* const values = c.gather ? reinterpret_cast<uint8_t*>(gathered_) : c.x;
    return {values + int64_t(start) * c.k,
            scales_ + int64_t(first_band(expert, start)) * atoms(c) * kLines};
  }

  __host__ __device__ const void* weight_scales(const CollectiveCall& c, int expert) const {
    return c.w_scales + int64_t(expert) * ceil_div(c.n, 128) * atoms(c) * kLines * sizeof(uint4);
  }

 private:
  static constexpr int kWarps = kSetUpThreads / 32;
  // 16-byte lines per atom. Line i holds the scales of rows i, i + 32, i + 64 and i + 96.
  static constexpr int kLines = 32;

  // A band is all the atoms of 128 rows. Reserving one spare band per expert lets an expert's first
  // band be computed from its first row, without a prefix sum.
  __host__ __device__ static int first_band(int expert, int start) { return start / 128 + expert; }
  __host__ __device__ static int bands(const CollectiveCall& c) {
    return first_band(c.experts, c.rows);
  }
  __host__ __device__ static int atoms(const CollectiveCall& c) { return ceil_div(c.k, 128); }
  __host__ __device__ static int64_t scale_ctas(const CollectiveCall& c) {
    return int64_t(bands(c)) * ceil_div(atoms(c), kWarps);
  }

  // Writes one line of an atom, padded with zeros. Values past K are zero, but a stale scale byte
  // of 255 is NaN and would make their contribution NaN.
  __host__ __device__ void swizzle_line(const CollectiveCall& c, int band, int atom,
                                        int line) const {
    int expert = 0;
    for (int past = c.experts; past - expert > 1;) {
      const int middle = (expert + past) / 2;
      (first_band(middle, c.start(middle)) <= band ? expert : past) = middle;
    }
    const int start = c.start(expert), columns = c.k / 32;
    const int64_t first = start + int64_t(band - first_band(expert, start)) * 128;
    const int64_t rows = c.ends[expert] - first;
    if (rows <= 0) return;
    uint32_t words[4] = {};
    for (int i = 0; i < 4; ++i) {
      if (line + kLines * i >= rows) continue;
      const int row = first + line + kLines * i;
      const uint8_t* const from = c.x_scales + int64_t(c.gather ? c.gather[row] : row) * columns;
      for (int j = 0; j < 4; ++j) {
        if (4 * atom + j < columns) words[i] |= uint32_t(from[4 * atom + j]) << 8 * j;
      }
    }
    scales_[(int64_t(band) * atoms(c) + atom) * kLines + line] = {words[0], words[1], words[2],
                                                                  words[3]};
  }

  __host__ __device__ void gather_row(const CollectiveCall& c, int64_t row, int lane) const {
    if (row >= c.ends[c.experts - 1]) return;
    const int units = c.k / 16;
    const uint4* const from = reinterpret_cast<const uint4*>(c.x) + int64_t(c.gather[row]) * units;
    for (int first = lane; first < units; first += 4 * 32) {
      uint4 held[4] = {};  // so that four loads are in flight
      for (int i = 0; i < 4; ++i) {
        if (first + 32 * i < units) held[i] = from[first + 32 * i];
      }
      for (int i = 0; i < 4; ++i) {
        if (first + 32 * i < units) gathered_[row * units + first + 32 * i] = held[i];
      }
    }
  }

  uint4 *scales_, *gathered_;
};

// FAMILY is 100 or 120, and WIDTH the tokens in a tile.
template <int FAMILY, int WIDTH>
struct BlockScaled : SwizzledTokens {
  static constexpr bool kWeightsFirst = true, kSm100 = FAMILY == 100;
  static constexpr int kWidth = WIDTH, kScaleAlignment = 16;
  // On SM100 two CTAs can run one MMA and share its tokens, which saves shared-memory traffic.
  static constexpr int kCtasPerMma = kSm100 && WIDTH >= 128 ? 2 : 1;

  using Arch = std::conditional_t<kSm100, cutlass::arch::Sm100, cutlass::arch::Sm120>;
  using Operation = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  using Scale = cutlass::float_ue8m0_t;
  using Scales = cutlass::detail::Sm1xxBlockScaledConfig<32>;
  using LayoutA = cutlass::layout::RowMajor*;
  using LayoutB = cutlass::layout::ColumnMajor*;
  using TileShape = cute::Shape<cute::Int<128 * kCtasPerMma>, cute::Int<WIDTH>, cute::_128>;
  using Cluster = cute::Shape<cute::Int<kCtasPerMma>, cute::_1, cute::_1>;

  template <class Sm120, class Alone, class Paired>
  using Pick =
      std::conditional_t<!kSm100, Sm120, std::conditional_t<kCtasPerMma == 1, Alone, Paired>>;
  using MainloopSchedule = Pick<cutlass::gemm::collective::KernelScheduleAuto,
                                cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                                cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100>;
  using EpilogueSchedule = Pick<cutlass::epilogue::collective::EpilogueScheduleAuto,
                                cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
                                cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>;
  template <class Built>
  using Mainloop = Built;
};

}  // namespace mxfp8
