// The reductions that torch.distributed names, for the op reduce_ranks and for the backend.
#pragma once

#include <c10/core/ScalarType.h>

#include <string_view>

#include "math/reduce.h"

namespace torch_ext {

// `op` is a member of torch.distributed.ReduceOp, such as "SUM". Raises, on behalf of `caller`, if
// it makes no sense for `type`. One complex number is two of the result's elements.
reduce::Reduction plan_reduction(const char* caller, c10::ScalarType type, std::string_view op,
                                 double factor, int64_t ranks);

}  // namespace torch_ext
