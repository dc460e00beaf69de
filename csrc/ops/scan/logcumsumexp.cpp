// logcumsumexp. The derivative of output s by element t is the softmax weight exp(x[t] - y[s]).

#include <ATen/ops/aminmax.h>

#include "math/scan/softmax_correction.h"
#include "ops/operands.h"
#include "ops/scan/shared/derivatives.h"

namespace torch_ext {
namespace {

using at::Tensor;

struct Logcumsumexp : ScanOp {
  Logcumsumexp()
      : ScanOp({"logcumsumexp(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, "
                "Tensor? offsets=None, ScalarType? dtype=None, Tensor? reset=None, "
                "Tensor? initial=None) -> Tensor",
                {"x"},
                ScanKind::LogSum,
                /*empty_state=*/-kInfinity,
                ScanSignature::kKeepsDtype}) {}

  at::ScalarType result_type(const ScanCall& call) const override {
    const at::ScalarType type = call.dtype.value_or(call.tensors[0].scalar_type());
    TORCH_CHECK_TYPE(!is_integral(type), call.name(), ": the result cannot be ", dtype_name(type),
                     "; pass dtype=torch.float32");
    return type;
  }

  ScanSaves saves(const ScanCall& call, const ScanMask&) const override {
    return {{true, false, false, true}, /*values=*/!has_state(call)};
  }

  ScanTensors backward(const ScanCall& call, const ScanResult& result, const ScanResult& grad,
                       const ScanMask& wanted) const override {
    const Tensor x = call.tensors[0].to(grad.values.scalar_type());
    if (has_state(call)) {
      const Shares shares = shares_of(call, x);
      return chain_backward(call, grad, wanted, shares.earlier, shares.own);
    }
    const Tensor y = result.values.conj(), g = corrected(call, grad.values, y, x.conj());
    return {Adjoint(call, g).scan(kSoftmaxSum, call.form, {g, y, x.conj()}).values};
  }

  ScanResult tangent(const ScanCall& call, const ScanResult& result,
                     const ScanTensors& tangents) const override {
    const Tensor &y = result.values, x = call.tensors[0].to(y.scalar_type());
    if (has_state(call)) {
      const Shares shares = shares_of(call, x);
      return chain_tangent(call, tangents, shares.earlier, shares.own);
    }
    const Tensor sums =
        scan_like(call, kSoftmaxSum, call.form, {cast_like(tangents[0], y), x.neg(), y.neg()})
            .values;
    return {corrected(call, sums, y, x)};
  }

 private:
  // _softmax_sum is faster than a recurrence of shares, but has no initial or final state.
  static bool has_state(const ScanCall& call) {
    return call.initial().defined() || call.returns_final;
  }

  // g without the effect of y's rounding. On the CPU, a look at a large y often saves that scan.
  static Tensor corrected(const ScanCall& call, const Tensor& g, const Tensor& y, const Tensor& x) {
    constexpr int64_t kWorthLooking = 1 << 14;
    if (y.is_cpu() && !y.is_complex() && is_plain_memory(y) && y.numel() >= kWorthLooking) {
      const auto [least, most] = at::aminmax(y.tensor_data());
      if (least.item<double>() > -kCorrectedFrom && most.item<double>() < kCorrectedFrom) return g;
    }
    return scan_like(call, kSoftmaxCorrection, call.form, {g, y, x}).values;
  }

  // How much of each running sum of exponentials came before its position, and how much from it.
  // Both are zero where the sum is zero or infinite.
  struct Shares {
    Tensor earlier, own;
  };

  Shares shares_of(const ScanCall& call, const Tensor& narrow) const {
    const Tensor x = narrow.to(wide_type(narrow)),
                 ones = x.new_ones({}).expand_symint(x.sym_sizes());
    const auto sums = [&](ScanForm form) {
      const Tensor y = scan_like(call, *this, form, {x, {}, {}, call.initial()}).values;
      return std::pair(
          y, scan_like(call, kSoftmaxCorrection, form, {ones, y, x, call.initial()}).values);
    };
    const auto [before, before_correction] = sums(ScanForm::Exclusive);
    const auto [after, correction] = sums(ScanForm::Inclusive);
    const Tensor is_infinite = after.isinf();
    const auto share = [&, &after = after](const Tensor& part) {
      return part.sub(after).masked_fill(is_infinite, -kInfinity).exp();
    };
    return {share(before).mul(correction).div(before_correction), share(x).mul(correction)};
  }
};

const RegisteredScan<Logcumsumexp> logcumsumexp;

}  // namespace

}  // namespace torch_ext
