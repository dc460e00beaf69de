// Records a scan as torch's own ops do. torch::autograd::Function would be shorter, but supports
// neither forward mode nor torch.func.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/scan/derivatives.h"

namespace torch_ext {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr int kTensors = ScanCall::kTensors;

class ScanBackward final : public torch::autograd::Node {
 public:
  ScanBackward(const ScanCall& call, const ScanMask& wanted)
      : call_{call.kind, {}, call.dim, call.form, call.reverse},
        needs_(needs_of(call, wanted)),
        offsets_(call.offsets, false) {
    set_next_edges(torch::autograd::collect_next_edges(at::ArrayRef<at::Tensor>(call.tensors)));
    for (int i = 0; i < kTensors; ++i) {
      if (needs_.tensors[i]) tensors_[i] = SavedVariable(call.tensors[i], false);
      real_[i] = call.tensors[i].defined() && !call.tensors[i].is_complex();
    }
  }

  void save(const ScanResult& result) {
    if (needs_.values) values_ = SavedVariable(result.values, true);
    positions_ = SavedVariable(result.positions, true);
  }

  std::string name() const override { return c10::str("torch_ext::", call_.name(), "_backward"); }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    variable_list results(kTensors);
    if (!grads[0].defined()) return results;
    ScanCall call = call_;
    ScanMask wanted;
    for (int i = 0; i < kTensors; ++i) {
      call.tensors[i] = tensors_[i].unpack();
      wanted[i] = task_should_compute_output(i);
    }
    call.offsets = offsets_.unpack();
    const ScanTensors gradients =
        backward(call, {values_.unpack(getptr()), positions_.unpack(getptr())}, grads[0], wanted);
    for (int i = 0; i < kTensors; ++i) {
      if (!wanted[i]) continue;
      results[i] = real_[i] && gradients[i].is_complex() ? at::real(gradients[i]) : gradients[i];
    }
    return results;
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& tensor : tensors_) tensor.reset_data();
    for (SavedVariable* tensor : {&offsets_, &values_, &positions_}) tensor->reset_data();
  }

 private:
  ScanCall call_;  // Without its tensors.
  ScanNeeds needs_;
  ScanMask real_;
  SavedVariable tensors_[kTensors], offsets_, values_, positions_;
};

// Older releases of torch hold nodes by shared_ptr.
template <typename Node, typename... Arguments>
auto make_node(const Arguments&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(arguments...);
  } else {
    return std::shared_ptr<Node>(new Node(arguments...), [](Node* node) { deleteNode(node); });
  }
}

void set_tangent(ScanCall call, const ScanResult& result) {
  ScanTensors tangents;
  for (int i = 0; i < kTensors; ++i) {
    if (!call.tensors[i].defined()) continue;
    tangents[i] = call.tensors[i]._fw_grad(0);
    if (tangents[i].defined()) call.tensors[i] = call.tensors[i]._fw_primal(0);
  }
  const at::Tensor& values = result.values;
  values._set_fw_grad(tangent(call, result, tangents).to(values.scalar_type()), 0, false);
}

}  // namespace

ScanResult differentiate(c10::DispatchKeySet keys, const ScanCall& call) {
  ScanResult result;
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    result = dispatch(call, keys & c10::after_autograd_keyset);
  }
  if (c10::isIntegralType(result.values.scalar_type(), /*includeBool=*/true)) return result;

  ScanMask wanted{};
  bool has_tangent = false;
  for (int i = 0; i < kTensors; ++i) {
    if (!call.tensors[i].defined()) continue;
    wanted[i] = call.tensors[i].requires_grad() && c10::GradMode::is_enabled();
    has_tangent |= call.tensors[i]._fw_grad(0).defined();
  }
  decltype(make_node<ScanBackward>(call, wanted)) node;
  if (wanted != ScanMask{}) {
    node = make_node<ScanBackward>(call, wanted);
    torch::autograd::set_history(result.values, node);
  }
  if (has_tangent) set_tangent(call, result);
  if (node) node->save(result);
  return result;
}

}  // namespace torch_ext
