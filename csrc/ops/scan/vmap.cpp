// One vmap rule for all the scans: the batch becomes one more leading dimension.

#include <ATen/ops/stack.h>

#include "ops/batch.h"
#include "ops/scan/checks.h"

namespace torch_ext {
namespace {

using at::Tensor;

// One call has one set of offsets for all its lines.
ScanResult scan_one_by_one(const Batch& batch, const ScanCall& call, int64_t size) {
  std::vector<Tensor> values, positions;
  for (int64_t i = 0; i < size; ++i) {
    ScanCall sample = call;
    for (Tensor& tensor : sample.tensors) {
      if (batch.varies(tensor)) tensor = batch.samples(tensor).select(0, i);
    }
    sample.offsets = batch.samples(call.offsets).select(0, i);
    const ScanResult result = dispatch(sample);
    values.push_back(result.values);
    positions.push_back(result.positions);
  }
  return {at::stack(values), positions[0].defined() ? at::stack(positions) : Tensor()};
}

// For an operand that has no dimensions within a sample. The kernel would round the first to the
// result's type. The others keep their precision, but must not narrow the result now that they
// outrank the remaining numbers.
at::ScalarType type_in_batch(int operand, at::ScalarType own, at::ScalarType result) {
  if (operand == 0) return result;
  return c10::isIntegralType(own, /*includeBool=*/true) ? own : c10::promoteTypes(own, result);
}

ScanResult scan_together(const Batch& batch, ScanCall call, const c10::SymInt& size) {
  // A batched tensor shows the shape of one sample.
  const ScanOutput sample = check_scan(call);
  const int64_t own_dims = sample.shape.size(), dims = std::max<int64_t>(own_dims, 1);
  call.dim = scan_axis(call, own_dims) + 1;
  if (batch.varies(call.offsets)) call.offsets.reset();  // There are no samples.

  for (int i = 0; i < ScanCall::kTensors; ++i) {
    Tensor& tensor = call.tensors[i];
    if (!tensor.defined()) continue;
    const bool is_number = tensor.dim() == 0 && own_dims > 0;
    const int64_t wanted = dims - (i == ScanCall::kInitial && tensor.dim() < dims);
    if (batch.varies(tensor)) {
      tensor = batch.samples(tensor, wanted);
      if (is_number) tensor = tensor.to(type_in_batch(i, tensor.scalar_type(), sample.type));
    } else if (!is_number) {
      c10::SymDimVector shape(wanted + 1, 1);
      shape[0] = size;
      std::copy_backward(tensor.sym_sizes().begin(), tensor.sym_sizes().end(), shape.end());
      tensor = tensor.expand_symint(shape);
    }
  }

  ScanResult result = dispatch(call);
  // An operand with no dimensions widens the result only once it is a batch.
  if (result.values.scalar_type() != sample.type) result.values = result.values.to(sample.type);
  for (Tensor* tensor : {&result.values, &result.positions}) {
    if (own_dims == 0 && tensor->defined()) *tensor = tensor->squeeze(1);
  }
  return result;
}

}  // namespace

ScanResult vectorize(c10::DispatchKeySet, const ScanCall& call) {
  const Batch batch;
  const Tensor* varying = batch.varies(call.offsets) ? &call.offsets : nullptr;
  for (const Tensor& tensor : call.tensors) {
    if (!varying && batch.varies(tensor)) varying = &tensor;
  }
  if (!varying) return dispatch(call);

  const c10::SymInt size = batch.samples(*varying).sym_size(0);
  const auto [values, positions] =
      varying == &call.offsets && size > 0
          ? scan_one_by_one(batch, call, size.guard_int(__FILE__, __LINE__))
          : scan_together(batch, call, size);
  return {batch.wrap(values), positions.defined() ? batch.wrap(positions) : positions};
}

}  // namespace torch_ext
