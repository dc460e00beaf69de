// _record_sum, the gradient of cummax and cummin: each element that set a record gets the sum of g
// over the outputs that chose it. A scatter would add them in no fixed order on a GPU.

#include "ops/operands.h"
#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

struct RecordSum : ScanOp {
  RecordSum()
      : ScanOp({"_record_sum(Tensor g, Tensor indices, SymInt dim, bool reverse, Tensor? offsets, "
                "Tensor? reset=None) -> Tensor",
                {"g", "indices"},
                ScanKind::RecordSum,
                /*empty_state=*/std::nullopt,
                ScanSignature::kKeepsDtype}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    const at::ScalarType type = call.tensors[0].scalar_type();
    TORCH_CHECK_TYPE(c10::isFloatingType(type), call.name(), ": a gradient cannot be ",
                     dtype_name(type));
    return type;
  }

  ScanSaves saves(const ScanCall&, const ScanMask&) const override { return {{false, true}}; }

  ScanTensors backward(const ScanCall& call, const ScanResult&, const ScanResult& grad,
                       const ScanMask&) const override {
    return {grad.values.gather(scan_axis(call, grad.values.dim()), call.tensors[1])};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult&,
                     const ScanTensors& tangents) const override {
    return scan_like(call, *this, call.form, {tangents[0], call.tensors[1]});
  }
};

const RegisteredScan<RecordSum> record_sum;

}  // namespace

const ScanOp& kRecordSum = record_sum;

}  // namespace torch_ext
