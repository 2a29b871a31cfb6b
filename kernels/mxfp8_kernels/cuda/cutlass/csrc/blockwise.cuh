// The recipe (see collective.cuh) for blockwise FP8: one float32 scale per 1x128 block of the
// activations and per 128x128 block of the weights. Both kinds of scales are row-major.
#pragma once

#include "collective.cuh"

namespace mxfp8 {

// CUTLASS 4.5's blockwise mainloop for SM120 replaces its TMA descriptors with the next expert's
// without waiting for loads that still use the old ones. This wrapper adds that wait, which the
// other mainloops used here already have.
template <class Mainloop>
struct Draining : Mainloop {
  template <class Maps>
  __device__ __forceinline__ void tensormaps_cp_fence_release(
      typename Mainloop::TensorMapStorage& staged, const Maps& maps) {
    if (cute::elect_one_sync()) cute::tma_desc_commit_group(), cute::tma_desc_wait_group();
    __syncwarp();
    Mainloop::tensormaps_cp_fence_release(staged, maps);
  }
};

// FAMILY is 90, 100 or 120, and WIDTH the tokens in a tile.
template <int FAMILY, int WIDTH>
struct Blockwise {
  // The tokens are operand A. A thread's accumulators span few rows and many columns, so it then
  // needs few of the per-token scales.
  static constexpr bool kWeightsFirst = false;
  static constexpr int kWidth = WIDTH, kScaleAlignment = sizeof(float);

  template <class Sm90, class Sm100, class Sm120>
  using Pick =
      std::conditional_t<FAMILY == 90, Sm90, std::conditional_t<FAMILY == 100, Sm100, Sm120>>;
  using Arch = Pick<cutlass::arch::Sm90, cutlass::arch::Sm100, cutlass::arch::Sm120>;
  using Operation = cutlass::arch::OpClassTensorOp;
  using Element = cutlass::float_e4m3_t;
  using Scale = float;
  // The scales are row-major. SM100 loads column-major scales four rows at a time, which would
  // require each expert's row count to be a multiple of four.
  using Scales = cutlass::detail::Sm1xxBlockwiseScaleConfig<1, 128, 128, cute::UMMA::Major::K,
                                                            cute::UMMA::Major::K>;
  using LayoutA = cute::tuple<cutlass::layout::RowMajor*, typename Scales::LayoutSFA*>;
  using LayoutB = cute::tuple<cutlass::layout::ColumnMajor*, typename Scales::LayoutSFB*>;
  using TileShape = cute::Shape<cute::Int<WIDTH>, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using MainloopSchedule =
      Pick<cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise,
           cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100,
           cutlass::gemm::KernelScheduleSm120Blockwise>;
  using EpilogueSchedule = Pick<cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
                                cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
                                cutlass::epilogue::collective::EpilogueScheduleAuto>;
  template <class Built>
  using Mainloop = Pick<Built, Built, Draining<Built>>;

  // CUTLASS reads these operands in place, so the set-up kernel has nothing to rearrange.
  void reserve(const CollectiveCall&, Arena&) {}
  int64_t ctas(const CollectiveCall&) const { return 0; }
  __host__ __device__ void rearrange(const CollectiveCall&, int, int) const {}

  __host__ __device__ OperandPointers tokens(const CollectiveCall& c, int, int start) const {
    return {c.x + int64_t(start) * c.k, c.x_scales + int64_t(start) * (c.k / 128) * sizeof(float)};
  }

  __host__ __device__ const void* weight_scales(const CollectiveCall& c, int expert) const {
    return c.w_scales + int64_t(expert) * ceil_div(c.n, 128) * (c.k / 128) * sizeof(float);
  }
};

}  // namespace mxfp8
