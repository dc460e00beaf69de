// Each scan's derivative in both modes. They are made of scans, so any order follows.
#pragma once

#include "ops/scan/call.h"

namespace torch_ext {

// One entry for each of a call's tensors; undefined stands for zero.
using ScanTensors = std::array<at::Tensor, ScanCall::kTensors>;
using ScanMask = std::array<bool, ScanCall::kTensors>;

// What `backward` reads. The rest is not kept alive.
struct ScanNeeds {
  ScanMask tensors;
  bool values;
};
ScanNeeds needs_of(const ScanCall& call, const ScanMask& wanted);

// Gradients may still be broadcast, or of a wider dtype than their tensors.
ScanTensors backward(const ScanCall& call, const ScanResult& result, const at::Tensor& grad,
                     const ScanMask& wanted);

at::Tensor tangent(const ScanCall& call, const ScanResult& result, const ScanTensors& tangents);

}  // namespace torch_ext
