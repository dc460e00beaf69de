// linear_scan, and _recurrence, the wider op that its derivatives and those of cumprod are made of.
// That one also has an exclusive and a transposed form, and a weight that multiplies each output.

#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/operands.h"
#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

void set_gate_from_number(const at::Scalar& a, ScanCall& call) {
  Tensor &b = call.tensors[0], &gate = call.tensors[1];
  // With no dimensions the gate keeps its precision, yet does not widen the result.
  at::ScalarType type = a.isComplex() ? at::kComplexDouble : at::kDouble;
  if (!call.dtype) {
    const at::ScalarType promoted = at::result_type(b, a);
    if (b.dim() == 0 || is_integral(promoted)) type = promoted;
    if (is_integral(b.scalar_type())) b = b.to(promoted);
  }
  // Some other devices have no doubles, and they compute on the CPU anyway.
  gate = at::scalar_tensor(a, at::TensorOptions(type).device(b.is_cuda() ? b.device() : at::kCPU));
}

// The form whose outputs are what each gate multiplies.
ScanForm multiplied_by_gates(ScanForm form) {
  return form == ScanForm::Transposed ? form : ScanForm::Exclusive;
}

// A gate is ignored at a reset, so its derivative there is zero even beside a NaN.
Tensor zero_at_resets(const ScanCall& call, const Tensor& x) {
  return call.reset.defined() && call.form != ScanForm::Transposed ? x.masked_fill(call.reset, 0)
                                                                   : x;
}

struct Recurrence : ScanOp {
  Recurrence(const char* schema, ScanSignature::FromNumber from_number)
      : ScanOp({schema,
                {"b", "a", "weight"},
                ScanKind::Recurrence,
                /*empty_state=*/0,
                ScanSignature::kKeepsDtype,
                from_number}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    if (!call.dtype) return promoted_type(call, {true, true, /*weight=*/false, true});
    const bool needs_complex = call.tensors[0].is_complex() || call.tensors[1].is_complex();
    TORCH_CHECK_TYPE(needs_complex ? c10::isComplexType(*call.dtype) : !is_integral(*call.dtype),
                     call.name(), ": the result cannot be ", dtype_name(*call.dtype),
                     "; it must be ",
                     needs_complex ? "complex, as a or b is" : "floating point or complex");
    return *call.dtype;
  }

  ScanSaves saves(const ScanCall&, const ScanMask& wanted) const override {
    return {{wanted[1] || wanted[2], true, true, true}};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult&, const ScanResult& grad,
                       const ScanMask& wanted) const override {
    const Tensor b = conjugate(call.tensors[0]), a = conjugate(call.tensors[1]);
    const Tensor weight = conjugate(call.tensors[2]), initial = conjugate(call.initial());
    const Tensor weighted = weight.defined() ? grad.values.mul(weight) : grad.values;
    const Adjoint adjoint(call, weighted);
    const ScanTensors reversed{weighted, a, {}, grad.final};
    const ScanResult of_b =
        adjoint.scan(kRecurrence, transpose_of(call.form), reversed, wanted[kInitialState]);
    const auto states_times = [&](ScanForm form, const Tensor& factor) {
      return scan_like(call, kRecurrence, form, {b, a, factor, initial}, weighted.scalar_type())
          .values;
    };

    ScanTensors grads{of_b.values, {}, {}, adjoint.initial_gradient(of_b)};
    if (wanted[1]) {
      const Tensor of_states = call.form == ScanForm::Transposed
                                   ? adjoint.scan(kRecurrence, ScanForm::Exclusive, reversed).values
                                   : of_b.values;
      grads[1] = zero_at_resets(call, states_times(multiplied_by_gates(call.form), of_states));
    }
    if (wanted[2]) grads[2] = states_times(call.form, grad.values);
    return grads;
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const auto& [b, a, weight, initial] = call.tensors;
    const auto& [d_b, d_a, d_weight, d_initial] = tangents;
    const auto scan = [&](ScanForm form, ScanTensors tensors, bool returns_final) {
      tensors[0] = cast_like(tensors[0], result.values);
      return scan_like(call, kRecurrence, form, tensors, result.values.scalar_type(),
                       returns_final);
    };
    ScanResult total;
    const auto add = [&](const ScanResult& part) {
      total = {plus(total.values, part.values), {}, plus(total.final, part.final)};
    };

    Tensor terms = d_b;
    if (d_a.defined()) {
      const Tensor by_gate = zero_at_resets(
          call, scan(multiplied_by_gates(call.form), {b, a, d_a, initial}, false).values);
      if (call.form == ScanForm::Transposed) {
        add(scan(ScanForm::Exclusive, {by_gate, a, weight}, call.returns_final));
      } else {
        terms = plus(terms, by_gate);
      }
    }
    if (terms.defined() || d_initial.defined() || call.returns_final) {
      add(scan(call.form, {terms, a, weight, d_initial}, call.returns_final));
    }
    if (d_weight.defined()) add(scan(call.form, {b, a, d_weight, initial}, false));
    return total;
  }
};

const RegisteredScan<Recurrence> linear_scan(
    "linear_scan(Tensor a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, "
    "Tensor? offsets=None, Tensor? reset=None, ScalarType? dtype=None) -> Tensor",
    set_gate_from_number);
const RegisteredScan<Recurrence> recurrence(
    "_recurrence(Tensor a, Tensor b, SymInt dim, Tensor? initial, Tensor? weight, int form, "
    "bool reverse, Tensor? offsets, Tensor? reset=None, ScalarType? dtype=None) -> Tensor",
    nullptr);

}  // namespace

const ScanOp& kRecurrence = recurrence;

}  // namespace torch_ext
