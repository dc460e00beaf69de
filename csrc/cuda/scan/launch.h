// The kernels are spread over files that compile side by side. None of them lists operators: a new
// one in math/scan/table.h is compiled with the others of its sort.
#pragma once

#include "cuda/scan/kernel.h"
#include "math/scan/table.h"

namespace torch_ext::gpu {

// Returns false, having done nothing, unless a kernel is compiled for the plan's dtypes.
bool launch_common_sum(const ScanPlan& plan, Queue& queue);

void launch_integer_scan(const ScanPlan& plan, Queue& queue);
void launch_real_scan(const ScanPlan& plan, Queue& queue);
void launch_complex_scan(const ScanPlan& plan, Queue& queue);

template <DType kSort>
void launch_scan_of_sort(const ScanPlan& plan, Queue& queue) {
  with_scan_operator<double>(plan.function, [&](const auto& op) {
    if constexpr (kAccumulator<typename std::decay_t<decltype(op)>::Value> == kSort) {
      launch_scan_kernel<AnyDTypes>(op, plan, queue);
    }
  });
}

}  // namespace torch_ext::gpu
