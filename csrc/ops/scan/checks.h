// A scan's arguments, checked. Sizes may be symbolic, so the fake kernels are this code too.
#pragma once

#include <ATen/core/DimVector.h>

#include "ops/scan/call.h"

namespace torch_ext {

struct ScanOutput {
  c10::SymDimVector shape;
  at::ScalarType type;
  c10::Device device;
};

// Looks at no tensor's values.
ScanOutput check_scan(const ScanCall& call);

// The scanned axis of a result with this many dimensions.
int64_t scan_axis(const ScanCall& call, int64_t dims);

// The initial state as a view with the result's dimensions; `axis` then counts segments.
at::Tensor aligned_initial(const at::Tensor& initial, int64_t dims, int64_t axis);

// For contiguous offsets on the CPU.
void check_offset_values(const char* op, const at::Tensor& offsets, int64_t length);

}  // namespace torch_ext
