// cumprod. Its derivative is a linear recurrence, and divides by nothing, so it is right at zeros.

#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

extern const ScanOp& kWideCumprod;

struct Cumprod : ScanOp {
  using ScanOp::ScanOp;

  at::ScalarType result_type(const ScanCall& call) const override {
    return accumulating_type(call);
  }

  ScanSaves saves(const ScanCall&, const ScanMask&) const override {
    return {{true, false, false, true}};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult&, const ScanResult& grad,
                       const ScanMask& wanted) const override {
    const Tensor x = call.tensors[0].to(grad.values.scalar_type());
    return chain_backward(call, grad, wanted, x, product_before(call, x));
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const Tensor x = call.tensors[0].to(result.values.scalar_type());
    return chain_tangent(call, tangents, x, product_before(call, x));
  }

  // The product of all the factors before each. It is kept wide, because later factors may bring a
  // derivative back from where a narrower dtype would have lost it.
  Tensor product_before(const ScanCall& call, const Tensor& x) const {
    const ScanOp& op = wide_type(x) == state_type(x.scalar_type()) ? kWideCumprod : kCumprod;
    return scan_like(call, op, ScanForm::Exclusive, {x, {}, {}, call.initial()}).values;
  }
};

// Unlike cumprod with dtype=float64, this lets a GPU multiply narrow factors in float32.
struct WideCumprod : Cumprod {
  using Cumprod::Cumprod;

  at::ScalarType result_type(const ScanCall& call) const override {
    return state_type(call.tensors[0].scalar_type());
  }
};

const RegisteredScan<Cumprod> cumprod(ScanSignature(
    "cumprod(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, "
    "ScalarType? dtype=None, Tensor? reset=None, Tensor? initial=None) -> Tensor",
    {"x"}, ScanKind::Product, /*empty_state=*/1, ScanSignature::kGivesFloat32));
const RegisteredScan<WideCumprod> wide_cumprod(ScanSignature(
    "_wide_cumprod(Tensor x, SymInt dim, bool exclusive, bool reverse, Tensor? offsets, "
    "Tensor? reset, Tensor? initial) -> Tensor",
    {"x"}, ScanKind::WideProduct, /*empty_state=*/std::nullopt, ScanSignature::kKeepsDtype));
const ScanOp& kWideCumprod = wide_cumprod;

}  // namespace

const ScanOp& kCumprod = cumprod;

}  // namespace torch_ext
