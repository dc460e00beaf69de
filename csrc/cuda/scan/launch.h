// The scan kernels are spread over integer.cu, real.cu and complex.cu, which compile in parallel.
// None of those lists operators: a new one in math/scan/kind.h goes to the file for its value type.
#pragma once

#include "cuda/scan/kernel.h"

namespace torch_ext::gpu {

void launch_integer_scan(const ScanPlan& plan, Queue& queue);
void launch_real_scan(const ScanPlan& plan, Queue& queue);
void launch_complex_scan(const ScanPlan& plan, Queue& queue);

template <DType kSort>
void launch_scan_of_sort(const ScanPlan& plan, Queue& queue) {
  with_scan_operator<double>(plan.function, [&](const auto& op) {
    using Op = std::decay_t<decltype(op)>;
    if constexpr (kAccumulator<typename Op::Value> == kSort) {
      with_form(op, plan.operand[ScanPlan::kInput + 2].dtype, [&](auto form) {
        launch_scan_kernel<Op, typename decltype(form)::type>(op, plan, queue);
      });
    }
  });
}

}  // namespace torch_ext::gpu
