// cummax and cummin.

#include "ops/operands.h"
#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

struct Extremum : ScanOp {
  Extremum(std::string name, ScanKind kind)
      : ScanOp({name + "(Tensor x, SymInt dim, bool reverse=False, Tensor? offsets=None, "
                       "Tensor? reset=None) -> (Tensor values, Tensor indices)",
                {"x"},
                kind,
                /*empty_state=*/std::nullopt,
                ScanSignature::kKeepsDtype}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    const at::ScalarType type = call.tensors[0].scalar_type();
    TORCH_CHECK_TYPE(!c10::isComplexType(type), call.name(), ": ", dtype_name(type),
                     " has no order");
    return type;
  }

  ScanSaves saves(const ScanCall&, const ScanMask&) const override { return {}; }

  ScanTensors backward(const ScanCall& call, const ScanResult& result, const ScanResult& grad,
                       const ScanMask&) const override {
    const Adjoint adjoint(call, grad.values);
    return {adjoint.scan(kRecordSum, call.form, {grad.values, result.positions}).values};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    return {tangents[0].gather(scan_axis(call, tangents[0].dim()), result.positions)};
  }
};

const RegisteredScan<Extremum> cummax("cummax", ScanKind::Maximum);
const RegisteredScan<Extremum> cummin("cummin", ScanKind::Minimum);

}  // namespace

}  // namespace torch_ext
