// Launches a grouped GEMM that CUTLASS's collective builders assemble: out[r] = x[r] @ w[e].T with
// scaled E4M3 operands, where row r belongs to expert e. x [rows, K], w [E, N, K] and the 16-bit
// out [rows, N] are row-major, and ends[e] is the row past expert e's last.
//
// A call is two launches. A set-up kernel turns `ends` into CUTLASS's per-expert tables of shapes,
// pointers and strides, so the host never reads the routing. CUTLASS's warp-specialized kernel then
// runs the GEMM.
//
// A Recipe (block_scaled.cuh, blockwise.cuh) supplies the builders' template arguments and locates
// each expert's operands. It may also add CTAs to the set-up kernel that rearrange the activations.
// The set-up code compiles for the host too, so that tests can run it without a GPU.
#pragma once

#include <cutlass/version.h>
static_assert(CUTLASS_VERSION >= 450, "these kernels need CUTLASS 4.5 or newer");

#include <cute/tensor.hpp>
// CUTLASS's other headers need cute/tensor.hpp to come first.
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

// Packed by collective.py.
struct CollectiveCall {
  const uint8_t *x, *x_scales, *w, *w_scales;
  const int *ends, *gather;
  Half* out;
  uint8_t* workspace;
  int64_t* sizes;  // host memory for the two results of `measure`
  cudaStream_t stream;
  int rows, experts, n, k, width, device, sm_count;

  __host__ __device__ int start(int expert) const { return expert ? ends[expert - 1] : 0; }
};

struct OperandPointers {
  const void *values, *scales;
};

// A bump allocator over the workspace. Each allocation is padded to a multiple of 256 bytes.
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
struct CollectiveKernel {
  using Out =
      std::conditional_t<std::is_same_v<Half, __half>, cutlass::half_t, cutlass::bfloat16_t>;
  // With the weights as operand A, CUTLASS computes out.T, so its result is column-major. A pointer
  // to a layout is how CUTLASS's builders are asked for a grouped kernel.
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

// One call's arguments, and the addresses of its tables in the workspace.
template <class Recipe>
struct CollectivePlan {
  using Parts = CollectiveKernel<Recipe>;
  using Kernel = typename Parts::Type;
  using Mainloop = typename Parts::Mainloop;
  using Problem = typename Parts::Problem;
  using Out = typename Parts::Out;
  using Value = cutlass::float_e4m3_t;
  using Scale = typename Recipe::Scale;
  using Stride = typename Mainloop::InternalStrideA;
  using OutStride = typename Kernel::InternalStrideD;
  static constexpr bool kWeightsFirst = Recipe::kWeightsFirst;

  CollectiveCall c;
  Recipe recipe;
  // CUTLASS's tables, each with one entry per expert.
  Problem* problems;
  const Value **a, **b;
  const Scale **a_scales, **b_scales;
  Out** d;
  Stride* strides;
  OutStride* d_strides;
  typename Mainloop::InternalLayoutSFA* a_layouts;
  typename Mainloop::InternalLayoutSFB* b_layouts;
  uint8_t* descriptors;  // CUTLASS's own workspace, which comes last

  explicit CollectivePlan(const CollectiveCall& call) : c(call) {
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
    const OperandPointers x = recipe.tokens(c, expert, start);
    const OperandPointers w = {c.w + int64_t(expert) * c.n * c.k, recipe.weight_scales(c, expert)};
    const OperandPointers first = kWeightsFirst ? w : x, second = kWeightsFirst ? x : w;
    problems[expert] = problem(rows);
    a[expert] = static_cast<const Value*>(first.values);
    b[expert] = static_cast<const Value*>(second.values);
    a_scales[expert] = static_cast<const Scale*>(first.scales);
    b_scales[expert] = static_cast<const Scale*>(second.scales);
    d[expert] = reinterpret_cast<Out*>(c.out + int64_t(start) * c.n);
    cute::get<0>(strides[expert]) = c.k;
    cute::get<kWeightsFirst>(d_strides[expert]) = c.n;
    // An expert without rows gets no tile, but its scale layouts must not be empty: on SM120 every
    // CTA partitions its tiles by the first expert's layout.
    const auto shape = cute::append<4>(problem(rows ? rows : 1), 1);
    a_layouts[expert] = Recipe::Scales::tile_atom_to_shape_SFA(shape);
    b_layouts[expert] = Recipe::Scales::tile_atom_to_shape_SFB(shape);
  }

  __host__ __device__ int table_ctas() const { return ceil_div(c.experts, kSetUpThreads); }
  int64_t set_up_ctas() const { return table_ctas() + recipe.ctas(c); }

  // One thread's part of the set-up kernel. No thread reads what another writes, so tests can run
  // the threads one after another on the host.
  __host__ __device__ void set_up(int cta, int thread) const {
    if (cta >= table_ctas()) return recipe.rearrange(c, cta - table_ctas(), thread);
    if (const int expert = cta * kSetUpThreads + thread; expert < c.experts) fill_tables(expert);
  }

  typename Kernel::Arguments arguments() const {
    typename Kernel::Arguments all = {};
    all.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    all.problem_shape = {c.experts, problems, nullptr};
    all.mainloop = {a, strides, b, strides, a_scales, a_layouts, b_scales, b_layouts};
    all.epilogue = {{}, nullptr, d_strides, d, d_strides};
    all.hw_info.device_id = c.device, all.hw_info.sm_count = c.sm_count;
    // Tiles that read the same weights run at the same time, so DRAM delivers those weights once.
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
    if (set_up_ctas() > INT_MAX) return "there are too many rows";
    if ((uintptr_t(c.x) | uintptr_t(c.w) | uintptr_t(c.out)) % 16 ||
        uintptr_t(c.w_scales) % Recipe::kScaleAlignment || uintptr_t(c.workspace) % 256) {
      return "a tensor's address is not aligned";
    }
    // `can_implement` checks only shapes that are in host memory. Its answer does not depend on the
    // number of rows, so it is asked about a problem with one row.
    const Problem one = problem(1);
    auto checked = arguments();
    checked.problem_shape = {1, problems, &one};
    return Kernel::can_implement(checked) ? nullptr : "CUTLASS cannot implement that shape";
  }
};

template <class Recipe>
__global__ void __launch_bounds__(kSetUpThreads)
    set_up_kernel(const __grid_constant__ CollectivePlan<Recipe> plan) {
  plan.set_up(blockIdx.x, threadIdx.x);
}

// Neither launch uses PDL, because nothing orders CUTLASS's reads of the tables after its
// `griddepcontrol.wait`.
template <class Recipe>
const char* launch(const CollectivePlan<Recipe>& plan) {
  const DeviceGuard device_guard(plan.c.device);
  set_up_kernel<<<plan.set_up_ctas(), kSetUpThreads, 0, plan.c.stream>>>(plan);
  if (const cudaError_t error = cudaGetLastError()) return cudaGetErrorString(error);
  cutlass::gemm::device::GemmUniversalAdapter<typename CollectivePlan<Recipe>::Kernel> gemm;
  const cutlass::Status status = gemm.run(plan.arguments(), plan.descriptors, plan.c.stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlass::cutlassGetStatusString(status);
}

// The functions that a library exports. Each returns null on success, or an error message.
template <class... Recipes>
struct CollectiveLibrary {
  template <class Action>
  static const char* with_plan(const void* packed, Action action) {
    const CollectiveCall& c = *static_cast<const CollectiveCall*>(packed);
    const char* error = "no kernel has that tile";
    const auto attempt = [&](const auto& plan) {
      if (!(error = plan.refusal())) error = action(plan);
    };
    ((c.width == Recipes::kWidth ? attempt(CollectivePlan<Recipes>(c)) : void()), ...);
    return error;
  }

  static const char* run(const void* call) {
    return with_plan(call, [](const auto& plan) { return launch(plan); });
  }

  // Writes the bytes of workspace and of shared memory that the call needs to `sizes`.
  static const char* measure(const void* call) {
    return with_plan(call, [](const auto& plan) -> const char* {
      plan.c.sizes[0] = plan.workspace_bytes();
      plan.c.sizes[1] = std::decay_t<decltype(plan)>::Kernel::SharedStorageSize;
      return nullptr;
    });
  }

  // Checks that this driver can run the kernels. That also loads them, before any graph capture.
  static const char* probe(const void*) {
    cudaFuncAttributes attributes;
    for (const void* kernel :
         {(const void*)set_up_kernel<Recipes>...,
          (const void*)cutlass::device_kernel<typename CollectiveKernel<Recipes>::Type>...}) {
      if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel))
        return cudaGetErrorString(error);
    }
    return nullptr;
  }
};

}  // namespace mxfp8
