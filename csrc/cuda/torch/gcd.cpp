#include "plan/gcd.h"
#include "cuda/kernels.h"
#include "cuda/torch/queue.h"

namespace torch_ext::gpu {

[[maybe_unused]] static const auto registered = register_kernel<GcdPlan, launch_gcd>();

}  // namespace torch_ext::gpu
