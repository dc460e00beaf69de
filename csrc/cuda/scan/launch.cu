#include "cuda/kernels.h"
#include "cuda/scan/launch.h"

namespace torch_ext::gpu {

void launch_scan(const ScanPlan& plan, Queue& queue) {
  if (is_integer(plan.function.dtype)) return launch_integer_scan(plan, queue);
  if (is_complex(plan.function.dtype)) return launch_complex_scan(plan, queue);
  launch_real_scan(plan, queue);
}

}  // namespace torch_ext::gpu
