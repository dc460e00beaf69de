// A sum costs so little that looking up the dtype of each element would be most of its work.

#include "cuda/scan/launch.h"

namespace torch_ext::gpu {
namespace {

template <typename Op, DType kInput, DType kOutput = kInput>
bool launch_if_matching(const ScanPlan& plan, Queue& queue) {
  if (plan.operand[ScanPlan::kInput].dtype != kInput || plan.function.dtype != kOutput)
    return false;
  launch_scan_kernel<FixedDTypes<kInput, kOutput>>(Op{}, plan, queue);
  return true;
}

}  // namespace

bool launch_common_sum(const ScanPlan& plan, Queue& queue) {
  return plan.function.kind == ScanKind::Sum &&
         (launch_if_matching<Sum<double>, DType::Float32>(plan, queue) ||
          launch_if_matching<Sum<double>, DType::BFloat16>(plan, queue) ||
          launch_if_matching<Sum<double>, DType::Float16>(plan, queue) ||
          launch_if_matching<DoubleSum<double>, DType::Float64>(plan, queue) ||
          launch_if_matching<Sum<uint64_t>, DType::Int64>(plan, queue) ||
          launch_if_matching<Sum<uint64_t>, DType::Int32>(plan, queue) ||
          launch_if_matching<Sum<uint64_t>, DType::Int32, DType::Int64>(plan, queue) ||
          launch_if_matching<Sum<uint64_t>, DType::Bool, DType::Int64>(plan, queue));
}

}  // namespace torch_ext::gpu
