#include "plan/selective_scan.h"
#include "cuda/kernels.h"
#include "cuda/torch/queue.h"

namespace torch_ext::gpu {

[[maybe_unused]] static const auto forward =
    register_kernel<SelectiveScanPlan, launch_selective_scan>();
[[maybe_unused]] static const auto backward =
    register_kernel<SelectiveScanBackwardPlan, launch_selective_scan_backward>();

}  // namespace torch_ext::gpu
