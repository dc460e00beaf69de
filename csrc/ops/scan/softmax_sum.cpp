// _softmax_sum, the derivative of logcumsumexp in either mode: output t is the sum over s up to t
// of g[s] * exp(x[t] - y[s]).

#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

struct SoftmaxSum : ScanOp {
  SoftmaxSum()
      : ScanOp({"_softmax_sum(Tensor g, Tensor y, Tensor x, SymInt dim, bool exclusive, "
                "bool reverse, Tensor? offsets, Tensor? reset=None) -> Tensor",
                {"g", "y", "x"},
                ScanKind::SoftmaxSum,
                /*empty_state=*/std::nullopt,
                ScanSignature::kKeepsDtype}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    return promoted_type(call, {true, true, true});
  }

  ScanSaves saves(const ScanCall&, const ScanMask&) const override {
    return {{true, true, true}, /*values=*/true};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult& result, const ScanResult& grad,
                       const ScanMask&) const override {
    const auto& [g, y, x, initial] = call.tensors;
    const Tensor grad_g = Adjoint(call, grad.values)
                              .scan(*this, call.form, {grad.values, x.conj().neg(), y.conj().neg()})
                              .values;
    return {grad_g, grad_g.mul(g.conj()).neg(), grad.values.mul(result.values.conj())};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const auto& [g, y, x, initial] = call.tensors;
    const auto& [d_g, d_y, d_x, d_initial] = tangents;
    Tensor sums = plus(d_g, d_y.defined() ? g.mul(d_y).neg() : d_y);
    if (sums.defined()) sums = scan_like(call, *this, call.form, {sums, y, x}).values;
    return {plus(sums, d_x.defined() ? result.values.mul(d_x) : d_x)};
  }
};

const RegisteredScan<SoftmaxSum> softmax_sum;

}  // namespace

const ScanOp& kSoftmaxSum = softmax_sum;

}  // namespace torch_ext
