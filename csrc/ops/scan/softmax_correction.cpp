// _softmax_correction: g times exp(y - the exact logcumsumexp of x), where y is that logcumsumexp
// after rounding. It takes that rounding error out of a derivative.

#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

// A rounding error counts as a constant, so only g has a derivative.
struct SoftmaxCorrection : ScanOp {
  SoftmaxCorrection()
      : ScanOp({"_softmax_correction(Tensor g, Tensor y, Tensor x, SymInt dim, bool exclusive, "
                "bool reverse, Tensor? offsets, Tensor? reset, Tensor? initial) -> Tensor",
                {"g", "y", "x"},
                ScanKind::SoftmaxCorrection,
                /*empty_state=*/std::nullopt,
                ScanSignature::kKeepsDtype}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    return promoted_type(call, {true, true});
  }

  ScanSaves saves(const ScanCall&, const ScanMask&) const override {
    return {{false, true, true, true}};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult&, const ScanResult& grad,
                       const ScanMask&) const override {
    const auto& [g, y, x, initial] = call.tensors;
    return {scan_like(call, *this, call.form, {grad.values, y.conj(), x.conj(), conjugate(initial)})
                .values};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const auto& [g, y, x, initial] = call.tensors;
    return scan_like(call, *this, call.form,
                     {cast_like(tangents[0], result.values), y, x, initial});
  }
};

const RegisteredScan<SoftmaxCorrection> softmax_correction;

}  // namespace

const ScanOp& kSoftmaxCorrection = softmax_correction;

}  // namespace torch_ext
