#include "ops/scan/shared/derivatives.h"

#include <ATen/ops/cat.h>

namespace torch_ext {

using at::Tensor;

ScanResult scan_like(const ScanCall& call, const ScanOp& op, ScanForm form, ScanTensors tensors,
                     std::optional<at::ScalarType> dtype, bool returns_final) {
  return dispatch({&op, std::move(tensors), call.dim, form, call.reverse, call.offsets, call.reset,
                   dtype, returns_final});
}

Adjoint::Adjoint(const ScanCall& call, const Tensor& grad) : call_(call), dims_(grad.dim()) {
  if (!call.reset.defined()) return;
  if (dims_ == 0) {
    resets_at_start_ = call.reset;
    return;
  }

  // An exclusive product of zeros is one just where a segment starts.
  const int64_t axis = scan_axis(call, dims_);
  c10::SymDimVector line(dims_, 1);
  line[axis] = grad.sym_size(axis);
  const Tensor starts = dispatch({&kCumprod,
                                  {call.reset.new_zeros_symint(line)},
                                  axis,
                                  ScanForm::Exclusive,
                                  call.reverse,
                                  call.offsets})
                            .values.to(at::kBool);
  if (call.initial().defined()) resets_at_start_ = call.reset.bitwise_and(starts);

  // A reset cuts the line just before its position, so coming the other way the next position has
  // it. What wraps around is the line's start, which is false.
  const Tensor inner = call.reset.bitwise_and(starts.bitwise_not());
  const int64_t cut = call.reverse ? -1 : 1;
  reset_ = at::cat({inner.slice(axis, cut), inner.slice(axis, 0, cut)}, axis);
}

ScanResult Adjoint::scan(const ScanOp& op, ScanForm form, ScanTensors tensors,
                         bool returns_final) const {
  const at::ScalarType dtype = tensors[0].scalar_type();
  return dispatch({&op, std::move(tensors), call_.dim, form, !call_.reverse, call_.offsets, reset_,
                   dtype, returns_final});
}

Tensor Adjoint::initial_gradient(const ScanResult& result) const {
  Tensor gradient = result.final;
  if (!gradient.defined()) return gradient;
  if (resets_at_start_.defined()) {
    const ScanResult counts = dispatch({&kCumsum,
                                        {resets_at_start_},
                                        call_.dim,
                                        ScanForm::Inclusive,
                                        false,
                                        call_.offsets,
                                        {},
                                        at::kByte,
                                        true});
    gradient = gradient.masked_fill(counts.final.to(at::kBool), 0);
  }
  const int64_t axis = scan_axis(call_, dims_);
  const Tensor& initial = call_.initial();
  return aligned_state(gradient, dims_, axis)
      .sum_to_size_symint(aligned_state(initial, dims_, axis).sym_sizes())
      .reshape_symint(initial.sym_sizes());
}

ScanTensors chain_backward(const ScanCall& call, const ScanResult& grad, const ScanMask& wanted,
                           const Tensor& gate, const Tensor& weight) {
  const Adjoint adjoint(call, grad.values);
  const ScanResult result =
      adjoint.scan(kRecurrence, transpose_of(call.form),
                   {grad.values, gate.conj(), weight.conj(), grad.final}, wanted[kInitialState]);
  return {result.values, {}, {}, adjoint.initial_gradient(result)};
}

ScanResult chain_tangent(const ScanCall& call, const ScanTensors& tangents, const Tensor& gate,
                         const Tensor& weight) {
  const Tensor terms = weight.mul(cast_like(tangents[0], gate));
  return scan_like(call, kRecurrence, call.form, {terms, gate, {}, tangents[kInitialState]},
                   terms.scalar_type(), call.returns_final);
}

}  // namespace torch_ext
