// Runs collective.cuh's grouped GEMMs without a GPU. The set-up kernel's own code runs on the host,
// thread by thread. A plain loop then computes the GEMM, reading every operand through the pointers
// and CuTe layouts that the set-up wrote for CUTLASS.
#ifndef __CUDA_ARCH__

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "block_scaled.cuh"
#include "blockwise.cuh"

namespace mxfp8 {

// Experts with more rows are skipped, so that a test can reach large offsets cheaply.
constexpr int kMaxRows = 10000;

template <class Values, class Scales>
std::vector<double> dequantized(Values values, Scales scales) {
  std::vector<double> all;
  for (int row = 0; row < cute::size<0>(values); ++row) {
    for (int i = 0; i < cute::size<1>(values); i += 32) {
      const double scale = float(scales(row, i, 0));
      for (int j = i; j < i + 32; ++j) all.push_back(float(values(row, j, 0)) * scale);
    }
  }
  return all;
}

// The MMA reads every scale in a layout, including the padding.
template <class Scales>
bool has_nan(Scales scales) {
  for (int row = 0; row < cute::size<0>(scales); ++row) {
    for (int i = 0; i < cute::size<1>(scales); i += 32) {
      if (std::isnan(float(scales(row, i, 0)))) return true;
    }
  }
  return false;
}

template <class Recipe, class Arguments>
const char* reference_gemm(const Arguments& all, int e) {
  const auto [m, n, k] = all.problem_shape.get_problem_shape(e);
  if (m == 0 || n == 0 || std::max(m, n) > kMaxRows) return nullptr;
  const auto& in = all.mainloop;
  const auto a = cute::make_tensor(in.ptr_A[e], cute::make_shape(m, k, 1), in.dA[e]);
  const auto b = cute::make_tensor(in.ptr_B[e], cute::make_shape(n, k, 1), in.dB[e]);
  const auto a_scales = cute::make_tensor(in.ptr_SFA[e], in.layout_SFA[e]);
  const auto b_scales = cute::make_tensor(in.ptr_SFB[e], in.layout_SFB[e]);
  auto d = cute::make_tensor(all.epilogue.ptr_D[e], cute::make_shape(m, n, 1), all.epilogue.dD[e]);
  if ((uintptr_t(a.data()) | uintptr_t(b.data()) | uintptr_t(d.data())) % 16 ||
      (uintptr_t(a_scales.data()) | uintptr_t(b_scales.data())) % Recipe::kScaleAlignment) {
    return "TMA would refuse an address";
  }
  if (has_nan(a_scales) || has_nan(b_scales)) return "a scale is NaN";

  const std::vector<double> left = dequantized(a, a_scales), right = dequantized(b, b_scales);
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; ++j) {
      double sum = 0;
      for (int l = 0; l < k; ++l) sum += left[size_t(i) * k + l] * right[size_t(j) * k + l];
      d(i, j, 0) = typename CollectivePlan<Recipe>::Out(float(all.epilogue.thread.alpha * sum));
    }
  }
  return nullptr;
}

template <class Recipe>
const char* run_on_host(const CollectivePlan<Recipe>& measured) {
  const int64_t bytes = ceil_div<int64_t>(measured.workspace_bytes(), 256) * 256;
  const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(256, bytes), std::free);
  CollectiveCall call = measured.c;
  call.workspace = static_cast<uint8_t*>(std::memset(memory.get(), 0xFF, bytes));
  const CollectivePlan<Recipe> plan(call);
  for (int cta = plan.set_up_ctas(); cta--;) {
    for (int thread = 0; thread < kSetUpThreads; ++thread) plan.set_up(cta, thread);
  }
  if (std::any_of(plan.descriptors, call.workspace + bytes, [](int byte) { return byte != 0xFF; }))
    return "the set-up wrote past its part of the workspace";

  const auto all = plan.arguments();
  for (int e = 0; e < all.problem_shape.groups(); ++e) {
    if (!cute::size(all.mainloop.layout_SFA[e]) || !cute::size(all.mainloop.layout_SFB[e]))
      return "a layout is empty";
    if (const char* error = reference_gemm<Recipe>(all, e)) return error;
  }
  return nullptr;
}

// The test instantiates this macro once per library, in libraries.h. `run` ignores the caller's
// workspace, because a CPU tensor is not aligned to 256 bytes.
#define ON_HOST(name, ...)                                                           \
  MXFP8_EXPORT const char* name##_measure(const void* call) {                        \
    return mxfp8::CollectiveLibrary<__VA_ARGS__>::measure(call);                     \
  }                                                                                  \
  MXFP8_EXPORT const char* name##_run(const void* packed) {                          \
    mxfp8::CollectiveCall call = *static_cast<const mxfp8::CollectiveCall*>(packed); \
    call.workspace = nullptr;                                                        \
    return mxfp8::CollectiveLibrary<__VA_ARGS__>::with_plan(                         \
        &call, [](const auto& plan) { return mxfp8::run_on_host(plan); });           \
  }

}  // namespace mxfp8

#include "libraries.h"

#endif
