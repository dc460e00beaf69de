// cumsum. Its derivative is a cumsum too.

#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

struct Cumsum : ScanOp {
  Cumsum()
      : ScanOp({"cumsum(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, "
                "Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, "
                "Tensor? initial=None) -> Tensor",
                {"x"},
                ScanKind::Sum,
                /*empty_state=*/0,
                ScanSignature::kGivesFloat32}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    return accumulating_type(call);
  }

  ScanSaves saves(const ScanCall&, const ScanMask& wanted) const override {
    return {{false, false, false, wanted[kInitialState]}};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult&, const ScanResult& grad,
                       const ScanMask& wanted) const override {
    const Adjoint adjoint(call, grad.values);
    const ScanResult sums =
        adjoint.scan(*this, call.form, {grad.values, {}, {}, grad.final}, wanted[kInitialState]);
    return {sums.values, {}, {}, adjoint.initial_gradient(sums)};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const Tensor terms = cast_like(tangents[0], result.values);
    return scan_like(call, *this, call.form, {terms, {}, {}, tangents[kInitialState]},
                     terms.scalar_type(), call.returns_final);
  }
};

const RegisteredScan<Cumsum> cumsum;

}  // namespace

const ScanOp& kCumsum = cumsum;

}  // namespace torch_ext
