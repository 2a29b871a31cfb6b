// MXFP8 on Blackwell's tensor cores, which apply an E8M0 scale to every 32 columns themselves.
//
// The weights take the 128-row side, so a tile can be as narrow as 64 tokens, or 32 on SM120.
#pragma once

#include "stock.cuh"

namespace mxfp8 {

// The tensor cores read scales in atoms of 128 rows by 4, and each expert starts an atom. Here
// the activations' are put that way, and the rows are gathered, since CUTLASS can do neither.
class SwizzledTokens {
 public:
  void reserve(const StockCall& c, Arena& arena) {
    scales_ = arena.take<uint4>(int64_t(bands(c)) * atoms(c) * kLines);
    gathered_ = arena.take<uint4>(c.gather ? int64_t(c.rows) * (c.k / 16) : 0);
  }

  int64_t blocks(const StockCall& c) const {
    return scale_blocks(c) + (c.gather ? ceil_div<int64_t>(c.rows, kWarps) : 0);
  }

  __host__ __device__ void rearrange(const StockCall& c, int block, int thread) const {
    if (block >= scale_blocks(c))
      return gather_row(c, (block - scale_blocks(c)) * kWarps + thread / 32, thread % 32);
    // Neighbours read along a row, which fills whole sectors both ways.
    const int per_band = ceil_div(atoms(c), kWarps);
    const int atom = block % per_band * kWarps + thread % kWarps;
    if (atom < atoms(c)) swizzle_line(c, block / per_band, atom, thread / kWarps);
  }

  __host__ __device__ Side tokens(const StockCall& c, int expert, int start) const {
    const uint8_t* const values = c.gather ? reinterpret_cast<uint8_t*>(gathered_) : c.x;
    return {values + int64_t(start) * c.k,
            scales_ + int64_t(first_band(expert, start)) * atoms(c) * kLines};
  }

  __host__ __device__ const void* weight_scales(const StockCall& c, int expert) const {
    return c.w_scales + int64_t(expert) * ceil_div(c.n, 128) * atoms(c) * kLines * sizeof(uint4);
  }

 private:
  static constexpr int kWarps = kSetUpThreads / 32;
  static constexpr int kLines = 32;  // of an atom: line i holds rows i, i + 32, i + 64 and i + 96

  // A band is the atoms of 128 rows. Leaving each expert one to spare saves a running sum.
  __host__ __device__ static int first_band(int expert, int start) { return start / 128 + expert; }
  __host__ __device__ static int bands(const StockCall& c) { return first_band(c.experts, c.rows); }
  __host__ __device__ static int atoms(const StockCall& c) { return ceil_div(c.k, 128); }
  __host__ __device__ static int64_t scale_blocks(const StockCall& c) {
    return int64_t(bands(c)) * ceil_div(atoms(c), kWarps);
  }

  // Pads with zeros: past K the values are zero, and a stale byte 255 would make that NaN.
  __host__ __device__ void swizzle_line(const StockCall& c, int band, int atom, int line) const {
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

  __host__ __device__ void gather_row(const StockCall& c, int64_t row, int lane) const {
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
  // Two of SM100's multiprocessors can share a tile's tokens, which relieves shared memory.
  static constexpr int kPeers = kSm100 && WIDTH >= 128 ? 2 : 1;

  using Arch = std::conditional_t<kSm100, cutlass::arch::Sm100, cutlass::arch::Sm120>;
  using Operation = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  using Scale = cutlass::float_ue8m0_t;
  using Scales = cutlass::detail::Sm1xxBlockScaledConfig<32>;
  using LayoutA = cutlass::layout::RowMajor*;
  using LayoutB = cutlass::layout::ColumnMajor*;
  using TileShape = cute::Shape<cute::Int<128 * kPeers>, cute::Int<WIDTH>, cute::_128>;
  using Cluster = cute::Shape<cute::Int<kPeers>, cute::_1, cute::_1>;

  template <class Sm120, class Alone, class Paired>
  using Pick = std::conditional_t<!kSm100, Sm120, std::conditional_t<kPeers == 1, Alone, Paired>>;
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
