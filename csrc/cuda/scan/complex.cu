#include "cuda/scan/launch.h"

namespace torch_ext::gpu {

void launch_complex_scan(const ScanPlan& plan, Queue& queue) {
  launch_scan_of_sort<DType::Complex128>(plan, queue);
}

}  // namespace torch_ext::gpu
