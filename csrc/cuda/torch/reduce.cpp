#include "plan/reduce.h"
#include "cuda/kernels.h"
#include "cuda/torch/queue.h"

namespace torch_ext::gpu {

[[maybe_unused]] static const auto registered = register_kernel<ReducePlan, launch_reduce>();

}  // namespace torch_ext::gpu
