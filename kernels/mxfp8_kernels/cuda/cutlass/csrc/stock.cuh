// Launches one of CUTLASS's stock grouped GEMMs: out[r] = x[r] @ w[e].T, where row r belongs to
// expert e. A set-up kernel turns the experts' ends into CUTLASS's tables, so the host never looks.
//
// A recipe names the builders' arguments, says where an expert's operands lie, and may add blocks
// to the set-up kernel that rearrange the activations. All of that runs on the host too, for tests.
#pragma once

#include <cutlass/version.h>
static_assert(CUTLASS_VERSION >= 450, "these kernels need CUTLASS 4.5 or newer");

#include <cute/tensor.hpp>
// The rest depends on that one.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <climits>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <type_traits>

#include "common.cuh"

namespace mxfp8 {

constexpr int kSetUpThreads = 256;

// As stock.py packs it.
struct StockCall {
  const uint8_t *x, *x_scales, *w, *w_scales;
  const int *ends, *gather;
  Half* out;
  uint8_t* workspace;
  int64_t* sizes;  // on the host, for `measure`
  cudaStream_t stream;
  int rows, experts, n, k, width, device, multiprocessors;

  __host__ __device__ int start(int expert) const { return expert ? ends[expert - 1] : 0; }
};

struct Side {
  const void *values, *scales;
};

// Hands out the workspace piece by piece.
struct Arena {
  uintptr_t next;

  template <typename T>
  T* take(int64_t count) {
    T* const piece = reinterpret_cast<T*>(next);
    next += ceil_div<int64_t>(count * sizeof(T), 256) * 256;
    return piece;
  }
};

template <class Recipe>
struct StockKernel {
  using Out =
      std::conditional_t<std::is_same_v<Half, __half>, cutlass::half_t, cutlass::bfloat16_t>;
  // With the weights first CUTLASS computes the transpose. Pointers select the grouped kernels.
  using OutLayout = std::conditional_t<Recipe::kWeightsFirst, cutlass::layout::ColumnMajor*,
                                       cutlass::layout::RowMajor*>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Recipe::Arch, typename Recipe::Operation, typename Recipe::TileShape,
      typename Recipe::Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      OutLayout, 8, Out, OutLayout, 8, typename Recipe::EpilogueSchedule>::CollectiveOp;
  using Built = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Recipe::Arch, typename Recipe::Operation, typename Recipe::Element,
      typename Recipe::LayoutA, 16, typename Recipe::Element, typename Recipe::LayoutB, 16, float,
      typename Recipe::TileShape, typename Recipe::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Recipe::MainloopSchedule>::CollectiveOp;
  using Mainloop = typename Recipe::template Mainloop<Built>;
  using Problem = cute::Shape<int, int, int>;
  using Type = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Problem>,
                                                    Mainloop, Epilogue>;
};

// One call, with its workspace laid out.
template <class Recipe>
struct StockPlan {
  using Parts = StockKernel<Recipe>;
  using Kernel = typename Parts::Type;
  using Mainloop = typename Parts::Mainloop;
  using Problem = typename Parts::Problem;
  using Out = typename Parts::Out;
  using Value = cutlass::float_e4m3_t;
  using Scale = typename Recipe::Scale;
  using Stride = typename Mainloop::InternalStrideA;
  using OutStride = typename Kernel::InternalStrideD;
  static constexpr bool kWeightsFirst = Recipe::kWeightsFirst;

  StockCall c;
  Recipe recipe;
  // An entry per expert.
  Problem* problems;
  const Value **a, **b;
  const Scale **a_scales, **b_scales;
  Out** d;
  Stride* strides;
  OutStride* d_strides;
  typename Mainloop::InternalLayoutSFA* a_layouts;
  typename Mainloop::InternalLayoutSFB* b_layouts;
  uint8_t* descriptors;  // CUTLASS's own workspace, which comes last

  explicit StockPlan(const StockCall& call) : c(call) {
    Arena arena = {reinterpret_cast<uintptr_t>(c.workspace)};
    const auto table = [&](auto*& entries) {
      entries = arena.take<std::remove_reference_t<decltype(*entries)>>(c.experts);
    };
    table(problems), table(a), table(b), table(a_scales), table(b_scales), table(d);
    table(strides), table(d_strides), table(a_layouts), table(b_layouts);
    recipe.reserve(c, arena);
    descriptors = arena.take<uint8_t>(0);
  }

  __host__ __device__ Problem problem(int rows) const {
    return kWeightsFirst ? Problem{c.n, rows, c.k} : Problem{rows, c.n, c.k};
  }

  __host__ __device__ void fill_tables(int expert) const {
    const int start = c.start(expert), rows = c.ends[expert] - start;
    const Side x = recipe.tokens(c, expert, start);
    const Side w = {c.w + int64_t(expert) * c.n * c.k, recipe.weight_scales(c, expert)};
    const Side first = kWeightsFirst ? w : x, second = kWeightsFirst ? x : w;
    problems[expert] = problem(rows);
    a[expert] = static_cast<const Value*>(first.values);
    b[expert] = static_cast<const Value*>(second.values);
    a_scales[expert] = static_cast<const Scale*>(first.scales);
    b_scales[expert] = static_cast<const Scale*>(second.scales);
    d[expert] = reinterpret_cast<Out*>(c.out + int64_t(start) * c.n);
    cute::get<0>(strides[expert]) = c.k;
    cute::get<kWeightsFirst>(d_strides[expert]) = c.n;
    // An empty expert gets no tile, but on SM120 every block cuts its tiles from the first layout.
    const auto shape = cute::append<4>(problem(rows ? rows : 1), 1);
    a_layouts[expert] = Recipe::Scales::tile_atom_to_shape_SFA(shape);
    b_layouts[expert] = Recipe::Scales::tile_atom_to_shape_SFB(shape);
  }

  __host__ __device__ int table_blocks() const { return ceil_div(c.experts, kSetUpThreads); }
  int64_t set_up_blocks() const { return table_blocks() + recipe.blocks(c); }

  // One thread's share. No thread reads what another writes.
  __host__ __device__ void set_up(int block, int thread) const {
    if (block >= table_blocks()) return recipe.rearrange(c, block - table_blocks(), thread);
    if (const int expert = block * kSetUpThreads + thread; expert < c.experts) fill_tables(expert);
  }

  typename Kernel::Arguments arguments() const {
    typename Kernel::Arguments all = {};
    all.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    all.problem_shape = {c.experts, problems, nullptr};
    all.mainloop = {a, strides, b, strides, a_scales, a_layouts, b_scales, b_layouts};
    all.epilogue = {{}, nullptr, d_strides, d, d_strides};
    all.hw_info.device_id = c.device, all.hw_info.sm_count = c.multiprocessors;
    // An expert's token tiles run side by side, so that its weights leave memory once.
    using Order = decltype(all.scheduler.raster_order);
    all.scheduler.raster_order = kWeightsFirst ? Order::AlongN : Order::AlongM;
    return all;
  }

  int64_t workspace_bytes() const {
    return reinterpret_cast<uintptr_t>(descriptors) - reinterpret_cast<uintptr_t>(c.workspace) +
           Kernel::get_workspace_size(arguments());
  }

  const char* refusal() const {
    if (c.rows < 1 || c.experts < 1 || c.n < 1 || c.k < 1) return "a size is not positive";
    if (set_up_blocks() > INT_MAX) return "there are too many rows";
    if ((uintptr_t(c.x) | uintptr_t(c.w) | uintptr_t(c.out)) % 16 ||
        uintptr_t(c.w_scales) % Recipe::kScaleAlignment || uintptr_t(c.workspace) % 256) {
      return "a tensor's address is not aligned";
    }
    // CUTLASS checks only shapes that the host knows. One row stands for any number.
    const Problem one = problem(1);
    auto checked = arguments();
    checked.problem_shape = {1, problems, &one};
    return Kernel::can_implement(checked) ? nullptr : "CUTLASS cannot implement that shape";
  }
};

template <class Recipe>
__global__ void __launch_bounds__(kSetUpThreads)
    set_up_kernel(const __grid_constant__ StockPlan<Recipe> plan) {
  plan.set_up(blockIdx.x, threadIdx.x);
}

// Neither launch may begin early: nothing keeps CUTLASS's reads of the tables behind its wait.
template <class Recipe>
const char* launch(const StockPlan<Recipe>& plan) {
  const OnDevice on_device(plan.c.device);
  set_up_kernel<<<plan.set_up_blocks(), kSetUpThreads, 0, plan.c.stream>>>(plan);
  if (const cudaError_t error = cudaGetLastError()) return cudaGetErrorString(error);
  cutlass::gemm::device::GemmUniversalAdapter<typename StockPlan<Recipe>::Kernel> gemm;
  const cutlass::Status status = gemm.run(plan.arguments(), plan.descriptors, plan.c.stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlass::cutlassGetStatusString(status);
}

// A library's functions. Each returns null, or what went wrong.
template <class... Recipes>
struct StockLibrary {
  template <class Action>
  static const char* with_plan(const void* packed, Action action) {
    const StockCall& c = *static_cast<const StockCall*>(packed);
    const char* fault = "no kernel has that tile";
    const auto attempt = [&](const auto& plan) {
      if (!(fault = plan.refusal())) fault = action(plan);
    };
    ((c.width == Recipes::kWidth ? attempt(StockPlan<Recipes>(c)) : void()), ...);
    return fault;
  }

  static const char* run(const void* call) {
    return with_plan(call, [](const auto& plan) { return launch(plan); });
  }

  // Gives the bytes of workspace and of shared memory.
  static const char* measure(const void* call) {
    return with_plan(call, [](const auto& plan) -> const char* {
      plan.c.sizes[0] = plan.workspace_bytes();
      plan.c.sizes[1] = std::decay_t<decltype(plan)>::Kernel::SharedStorageSize;
      return nullptr;
    });
  }

  // Whether this driver can run the kernels. It loads them too, ahead of any graph capture.
  static const char* probe(const void*) {
    cudaFuncAttributes attributes;
    for (const void* kernel :
         {(const void*)set_up_kernel<Recipes>...,
          (const void*)cutlass::device_kernel<typename StockKernel<Recipes>::Type>...}) {
      if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel))
        return cudaGetErrorString(error);
    }
    return nullptr;
  }
};

}  // namespace mxfp8
