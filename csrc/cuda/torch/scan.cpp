#include "plan/scan.h"
#include "cuda/kernels.h"
#include "cuda/torch/queue.h"

namespace torch_ext::gpu {

[[maybe_unused]] static const auto registered = register_kernel<ScanPlan, launch_scan>();

}  // namespace torch_ext::gpu
