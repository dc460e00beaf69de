// The layers that a scan passes through in torch's dispatcher. Each serves every op.
#pragma once

#include "ops/scan/shared/op.h"

namespace torch_ext {

// Runs the op on all of a vmap's samples.
ScanResult vectorize(const ScanCall& call);

// Records a result that was computed below autograd, for reverse and forward mode.
void record_derivatives(const ScanCall& call, const ScanResult& result);

// Checks, allocates and, unless the tensors are meta ones, runs the device's kernel.
ScanResult compute(const ScanCall& call);
ScanResult compute_into(ScanCall call, const at::Tensor& out);

// Fills in `result`, whose tensors are on a device that has a kernel. The call's `dim` is valid,
// and its `op` is not read.
void run_scan_kernel(const char* name, ScanKind kind, const ScanCall& call,
                     const ScanResult& result);

}  // namespace torch_ext
