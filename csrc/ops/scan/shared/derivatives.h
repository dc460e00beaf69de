// The building blocks of the scans' derivatives. These are scans too, so they can be differentiated
// again, to any order.
#pragma once

#include "ops/scan/shared/checks.h"

namespace torch_ext {

// The ops that appear in other ops' derivatives.
extern const ScanOp &kCumsum, &kCumprod, &kRecurrence, &kRecordSum, &kSoftmaxSum,
    &kSoftmaxCorrection;

// A scan with the same axis, direction, segments and resets as a call.
ScanResult scan_like(const ScanCall& call, const ScanOp& op, ScanForm form, ScanTensors tensors,
                     std::optional<at::ScalarType> dtype = {}, bool returns_final = false);

// The call's scan run in the opposite direction, which is what a backward pass needs. It has the
// same segment boundaries, starts from the gradient of the call's final state, and ends at the
// gradient of its initial state.
class Adjoint {
 public:
  // `grad` is the gradient of the call's `values`.
  Adjoint(const ScanCall& call, const at::Tensor& grad);

  // The result has the dtype of the first operand.
  ScanResult scan(const ScanOp& op, ScanForm form, ScanTensors tensors,
                  bool returns_final = false) const;

  // The gradient of the call's initial state, from the final state of such a scan, if it has one.
  at::Tensor initial_gradient(const ScanResult& result) const;

 private:
  const ScanCall& call_;
  int64_t dims_;
  at::Tensor reset_;            // The call's resets, shifted by one for the opposite direction.
  at::Tensor resets_at_start_;  // Resets at a segment's start, which discard the initial state.
};

// The form of _recurrence that, run the other way, is the transpose of this form.
inline ScanForm transpose_of(ScanForm form) {
  return form == ScanForm::Inclusive    ? ScanForm::Transposed
         : form == ScanForm::Transposed ? ScanForm::Inclusive
                                        : ScanForm::Exclusive;
}

// The reverse-mode and forward-mode derivatives of a scan with one operand x, whose state h obeys
// dh[t] = gate[t] * dh[t - 1] + weight[t] * dx[t]. `gate` and `weight` are tensors like x.
ScanTensors chain_backward(const ScanCall& call, const ScanResult& grad, const ScanMask& wanted,
                           const at::Tensor& gate, const at::Tensor& weight);
ScanResult chain_tangent(const ScanCall& call, const ScanTensors& tangents, const at::Tensor& gate,
                         const at::Tensor& weight);

// The dtype for a derivative's intermediate values, which might lose range or precision in x's own.
inline at::ScalarType wide_type(const at::Tensor& x) {
  // Some other devices have no doubles.
  return x.is_cpu() || x.is_cuda() ? state_type(x.scalar_type()) : x.scalar_type();
}

// In these three, an undefined tensor stands for zero.
inline at::Tensor conjugate(const at::Tensor& x) { return x.defined() ? x.conj() : x; }
inline at::Tensor plus(const at::Tensor& a, const at::Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}
// With the shape and dtype of `other`.
inline at::Tensor cast_like(const at::Tensor& x, const at::Tensor& other) {
  const at::Tensor cast = x.defined() ? x.to(other.scalar_type()) : other.new_zeros({});
  return cast.expand_symint(other.sym_sizes());
}

}  // namespace torch_ext
