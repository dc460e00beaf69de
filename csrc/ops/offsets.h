// Checks of `offsets`, the boundaries of the segments at which a scan restarts.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext {

// Looks at no values.
void check_offsets(const char* op, const at::Tensor& offsets);

// For contiguous offsets on the CPU.
void check_offset_values(const char* op, const at::Tensor& offsets, int64_t length);

}  // namespace torch_ext
