// Checks a scan's arguments. Sizes may be symbolic, so the fake kernels use the same code.
#pragma once

#include <ATen/core/DimVector.h>

#include "ops/scan/shared/op.h"

namespace torch_ext {

struct ScanOutput {
  c10::SymDimVector shape;
  at::ScalarType type;
  c10::Device device;
};

// Looks at no tensor's values.
ScanOutput check_scan(const ScanCall& call);

inline bool is_integral(at::ScalarType type) {
  return c10::isIntegralType(type, /*includeBool=*/true);
}

// Dtype rules that several ops share. accumulating_type is torch's rule for cumsum and cumprod.
// promoted_type promotes the tensors marked in `promoted`, and raises unless that gives floating
// point or complex.
at::ScalarType accumulating_type(const ScanCall& call);
at::ScalarType promoted_type(const ScanCall& call, const ScanMask& promoted);

// The dtype of the final state, for a result of this dtype.
at::ScalarType state_type(at::ScalarType result);

// The scanned axis of a result with this many dimensions.
int64_t scan_axis(const ScanCall& call, int64_t dims);

// The shape of `final`: the result's without the axis, or with one entry per segment along it.
c10::SymDimVector final_shape(const ScanCall& call, c10::SymIntArrayRef result);

// An initial or final state as a view with the result's dimensions; `axis` then counts segments.
at::Tensor aligned_state(const at::Tensor& state, int64_t dims, int64_t axis);

}  // namespace torch_ext
