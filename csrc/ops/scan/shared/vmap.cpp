// One vmap rule for all the scans: the batch becomes one more leading dimension.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "ops/batch.h"
#include "ops/scan/shared/checks.h"
#include "ops/scan/shared/layers.h"

namespace torch_ext {
namespace {

using at::Tensor;

constexpr Tensor ScanResult::* kResults[] = {&ScanResult::values, &ScanResult::positions,
                                             &ScanResult::final};

std::array<Tensor*, kScanTensors + 2> inputs_of(ScanCall& call) {
  auto& [first, second, third, initial] = call.tensors;
  return {&call.offsets, &first, &second, &third, &initial, &call.reset};
}

// For offsets that vary, since one call has one set of them for all its lines.
ScanResult scan_one_by_one(const Batch& batch, const ScanCall& call, int64_t size) {
  std::vector<ScanResult> samples;
  for (int64_t i = 0; i < size; ++i) {
    ScanCall sample = call;
    for (Tensor* tensor : inputs_of(sample)) {
      if (batch.varies(*tensor)) *tensor = batch.samples(*tensor).select(0, i);
    }
    samples.push_back(dispatch(sample));
  }
  ScanResult result;
  for (const auto member : kResults) {
    std::vector<Tensor> parts;
    for (const ScanResult& sample : samples) parts.push_back(sample.*member);
    if (parts[0].defined()) result.*member = at::stack(parts);
  }
  return result;
}

ScanResult scan_together(const Batch& batch, ScanCall call, const c10::SymInt& size) {
  // A batched tensor shows the shape of one sample.
  const ScanOutput sample = check_scan(call);
  const int64_t own_dims = sample.shape.size(), dims = std::max<int64_t>(own_dims, 1);
  const int64_t axis = scan_axis(call, own_dims);
  call.dim = axis + 1;
  // An operand with no dimensions would count for more in promotion once it is a batch.
  call.dtype = sample.type;
  if (own_dims == 0) {
    call.offsets.reset();
  } else if (batch.varies(call.offsets)) {
    // The batch is empty, so any valid offsets of the same number give the right shapes.
    const Tensor counting = at::arange(call.offsets.sym_size(0), call.offsets.options());
    call.offsets = counting.clamp_max(1).mul(sample.shape[axis]);
  }

  for (Tensor* tensor : inputs_of(call)) {
    if (!tensor->defined() || tensor == &call.offsets) continue;
    const int64_t wanted = dims - (tensor == &call.initial() && tensor->dim() < dims);
    if (batch.varies(*tensor)) {
      *tensor = batch.samples(*tensor, wanted);
    } else if (tensor->dim() > 0 || own_dims == 0) {
      c10::SymDimVector shape(wanted + 1, 1);
      shape[0] = size;
      std::copy_backward(tensor->sym_sizes().begin(), tensor->sym_sizes().end(), shape.end());
      *tensor = tensor->expand_symint(shape);
    }
  }

  ScanResult result = dispatch(call);
  for (Tensor* tensor : {&result.values, &result.positions}) {
    if (own_dims == 0 && tensor->defined()) *tensor = tensor->squeeze(1);
  }
  return result;
}

}  // namespace

ScanResult vectorize(const ScanCall& given) {
  const Batch batch;
  ScanCall call = given;
  const auto inputs = inputs_of(call);
  const auto varying = std::find_if(inputs.begin(), inputs.end(),
                                    [&](const Tensor* tensor) { return batch.varies(*tensor); });
  if (varying == inputs.end()) return dispatch(call);

  const c10::SymInt size = batch.samples(**varying).sym_size(0);
  ScanResult result = *varying == &call.offsets && size > 0
                          ? scan_one_by_one(batch, call, size.guard_int(__FILE__, __LINE__))
                          : scan_together(batch, call, size);
  for (const auto member : kResults) {
    if ((result.*member).defined()) result.*member = batch.wrap(result.*member);
  }
  return result;
}

}  // namespace torch_ext
