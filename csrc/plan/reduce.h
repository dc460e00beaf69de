// What a device's kernel gets from torch_ext::reduce_ranks.
#pragma once

#include "math/reduce.h"

namespace torch_ext {

// output[i] = round(finish(tree over r of factor * widen(input[r * rank_stride + i])))
// The output is contiguous, and is either apart from the input or exactly one rank's row of it.
struct ReducePlan {
  reduce::Reduction reduction;
  const void* input;
  void* output;
  int64_t ranks;        // At least one.
  int64_t count;        // At least one.
  int64_t rank_stride;  // In elements.
};

}  // namespace torch_ext
