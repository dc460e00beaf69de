// Records a scan for reverse mode, and sets its tangents for forward mode.

#include <ATen/ops/real.h>
#include <c10/core/GradMode.h>
#if __has_include(<ATen/DTensorState.h>)
#include <ATen/DTensorState.h>
#endif

#include "ops/backward_node.h"
#include "ops/scan/shared/checks.h"
#include "ops/scan/shared/layers.h"

namespace torch_ext {
namespace {

// What a backward pass may read: the call's tensors, then these. kZeros stands in for the values'
// gradient where only the final state has one.
enum Saved { kOffsets = kScanTensors, kReset, kZeros, kValues, kPositions };

// All of a backward pass but its tensors.
struct Backward {
  ScanCall call;
  ScanMask is_real;

  Tensors operator()(const Tensors& grads, const Tensors& saved,
                     const std::vector<bool>& inputs) const {
    ScanMask wanted;
    std::copy(inputs.begin(), inputs.end(), wanted.begin());
    Tensors results(kScanTensors);
    const at::Tensor of_final = call.returns_final ? grads[1] : at::Tensor();
    if (!grads[0].defined() && !of_final.defined()) return results;
#if __has_include(<ATen/DTensorState.h>)
    // Beside DTensors, `reset` may be a plain tensor.
    const at::DTensorAllowImplicitReplication replicate_plain_tensors;
#endif
    ScanCall whole = call;
    std::copy_n(saved.begin(), kScanTensors, whole.tensors.begin());
    whole.offsets = saved[kOffsets];
    whole.reset = saved[kReset];
    const ScanResult grad{grads[0].defined() ? grads[0] : saved[kZeros], {}, of_final};
    const ScanTensors all =
        call.op->backward(whole, {saved[kValues], saved[kPositions]}, grad, wanted);
    for (int i = 0; i < kScanTensors; ++i) {
      if (!wanted[i] || !all[i].defined()) continue;
      results[i] = is_real[i] && all[i].is_complex() ? at::real(all[i]) : all[i];
    }
    return results;
  }
};

BackwardPass backward_pass(const ScanCall& call, const ScanResult& result, const ScanMask& wanted) {
  const ScanSaves saves = call.op->saves(call, wanted);
  BackwardPass pass{c10::str("torch_ext::", call.name(), "_backward")};
  pass.settings = {call.dim, int64_t(call.form), call.reverse, call.returns_final};
  pass.saved_inputs.resize(kValues);
  ScanMask is_real;
  for (int i = 0; i < kScanTensors; ++i) {
    if (saves.tensors[i]) pass.saved_inputs[i] = call.tensors[i];
    is_real[i] = call.tensors[i].defined() && !call.tensors[i].is_complex();
    pass.settings.emplace_back(is_real[i]);
  }
  pass.saved_inputs[kOffsets] = call.offsets;
  pass.saved_inputs[kReset] = call.reset;
  if (call.returns_final) {
    pass.saved_inputs[kZeros] =
        result.values.new_zeros({}).expand_symint(result.values.sym_sizes());
  }
  pass.saved_outputs = {saves.values ? result.values : at::Tensor(), result.positions};
  pass.function = Backward{
      {call.op, {}, call.dim, call.form, call.reverse, {}, {}, {}, call.returns_final}, is_real};
  return pass;
}

void set_tangents(ScanCall call, const ScanResult& result) {
  ScanTensors tangents;
  for (int i = 0; i < kScanTensors; ++i) {
    if (!call.tensors[i].defined()) continue;
    tangents[i] = call.tensors[i]._fw_grad(0);
    if (tangents[i].defined()) call.tensors[i] = call.tensors[i]._fw_primal(0);
  }
  const auto set = [](const at::Tensor& output, const at::Tensor& tangent) {
    if (tangent.defined()) output._set_fw_grad(tangent.to(output.scalar_type()), 0, false);
  };
  const ScanResult tangent = call.op->tangent(call, result, tangents);
  set(result.values, tangent.values);
  set(result.final, tangent.final);
}

}  // namespace

void record_derivatives(const ScanCall& call, const ScanResult& result) {
  if (is_integral(result.values.scalar_type())) return;
  ScanMask wanted{};
  bool has_tangent = false;
  for (int i = 0; i < kScanTensors; ++i) {
    if (!call.tensors[i].defined()) continue;
    wanted[i] = call.tensors[i].requires_grad() && c10::GradMode::is_enabled();
    has_tangent |= call.tensors[i]._fw_grad(0).defined();
  }
  const auto tangents = [&] { has_tangent ? set_tangents(call, result) : void(); };
  if (wanted == ScanMask{}) return tangents();
  const at::Tensor outputs[] = {result.values, result.final};
  record_backward(backward_pass(call, result, wanted), call.tensors,
                  {outputs, size_t(1 + call.returns_final)}, tangents);
}

}  // namespace torch_ext
