// The reductions that torch.distributed names, for the op reduce_ranks and for the distributed
// backend in csrc/comm.
#pragma once

#include <c10/core/ScalarType.h>

#include <string_view>

#include "math/reduce.h"

namespace torch_ext {

// `op` names a member of torch.distributed.ReduceOp, such as "SUM". Raises an error that names
// `caller` if the op is not defined for `type`. For a complex `type` the Reduction's element is the
// real type, so each number counts as two elements.
reduce::Reduction plan_reduction(const char* caller, c10::ScalarType type, std::string_view op,
                                 double factor, int64_t ranks);

}  // namespace torch_ext
