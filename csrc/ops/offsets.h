// Checks of `offsets`, the boundaries of the segments at which a scan restarts.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext {

// Checks the dtype and the number of dimensions, and reads no values.
void check_offsets(const char* op, const at::Tensor& offsets);

// Checks that contiguous offsets on the CPU run from 0 to `length` without decreasing.
void check_offset_values(const char* op, const at::Tensor& offsets, int64_t length);

}  // namespace torch_ext
