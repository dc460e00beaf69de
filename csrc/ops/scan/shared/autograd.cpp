// Records a scan as torch's own ops do. torch::autograd::Function would be shorter, but supports
// neither forward mode nor torch.func.

#include <ATen/ops/real.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/version.h>

#include "ops/scan/shared/checks.h"
#include "ops/scan/shared/layers.h"

namespace torch_ext {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// What a backward pass may read: the call's tensors, then these. kZeros stands in for the values'
// gradient where only the final state has one.
enum Saved { kOffsets = kScanTensors, kReset, kZeros, kValues, kPositions, kSaved };

// All of a backward pass but its tensors.
struct Backward {
  ScanCall call;
  ScanMask is_real, wanted;

  variable_list operator()(const variable_list& grads, const variable_list& saved) const {
    variable_list results(kScanTensors);
    const at::Tensor of_final = call.returns_final ? grads[1] : at::Tensor();
    if (!grads[0].defined() && !of_final.defined()) return results;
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

class ScanBackward final : public torch::autograd::Node {
 public:
  ScanBackward(const ScanCall& call, const ScanMask& wanted)
      : call_{call.op, {}, call.dim, call.form, call.reverse, {}, {}, {}, call.returns_final},
        saves_(call.op->saves(call, wanted)) {
    set_next_edges(torch::autograd::collect_next_edges(at::ArrayRef<at::Tensor>(call.tensors)));
    for (int i = 0; i < kScanTensors; ++i) {
      if (saves_.tensors[i]) saved_[i] = SavedVariable(call.tensors[i], false);
      is_real_[i] = call.tensors[i].defined() && !call.tensors[i].is_complex();
    }
    saved_[kOffsets] = SavedVariable(call.offsets, false);
    saved_[kReset] = SavedVariable(call.reset, false);
  }

  void save(const ScanResult& result) {
    const at::Tensor& values = result.values;
    if (saves_.values) saved_[kValues] = SavedVariable(values, true);
    saved_[kPositions] = SavedVariable(result.positions, true);
    if (!call_.returns_final) return;
    saved_[kZeros] = SavedVariable(values.new_zeros({}).expand_symint(values.sym_sizes()), false);
  }

  std::string name() const override { return c10::str("torch_ext::", call_.name(), "_backward"); }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return backward()(grads, unpack());
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& tensor : saved_) tensor.reset_data();
  }

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211
  // Compiled autograd keys its cache on this.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(name());
    key.collect(std::vector<int64_t>{call_.dim.guard_int(__FILE__, __LINE__), int64_t(call_.form),
                                     call_.reverse, call_.returns_final});
    for (const bool is_real : is_real_) key.collect(is_real);
    for (int i = 0; i < kSaved; ++i) key.collect(saved_[i], /*is_output=*/i >= kValues);
  }

  // Puts a call of the backward pass into compiled autograd's graph, with stand-ins for tensors.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    for (SavedVariable& tensor : saved_) swap.before(tensor);
    compiled::PackedArgs packed;
    packed.pack(unpack());
    for (SavedVariable& tensor : saved_) swap.after(tensor);

    const auto function = [backward = backward()](const variable_list& grads,
                                                  const std::vector<c10::IValue>& values) {
      return backward(grads, compiled::PackedArgs(values).unpack<variable_list>());
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(swap.get_py_compiler(), "ScanBackward", function,
                              {packed.vec()[0].type()}, /*is_custom_function=*/true);
    using Outputs = std::vector<std::optional<torch::autograd::InputMetadata>>;
    return python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, packed.vec(),
        compiled::IValuePacker<Outputs>::pack(compiled::get_input_metadata(next_edges())));
  }
#endif

 private:
  Backward backward() const {
    ScanMask wanted;
    for (int i = 0; i < kScanTensors; ++i) wanted[i] = task_should_compute_output(i);
    return {call_, is_real_, wanted};
  }

  variable_list unpack() {
    variable_list tensors(kSaved);
    for (int i = 0; i < kSaved; ++i) tensors[i] = saved_[i].unpack(getptr());
    return tensors;
  }

  ScanCall call_;  // Without its tensors.
  ScanSaves saves_;
  ScanMask is_real_;
  SavedVariable saved_[kSaved];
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
  decltype(make_node<ScanBackward>(call, wanted)) node;
  if (wanted != ScanMask{}) {
    node = make_node<ScanBackward>(call, wanted);
    torch::autograd::set_history(result.values, node);
    if (call.returns_final) torch::autograd::set_history(result.final, node);
  }
  if (has_tangent) set_tangents(call, result);
  if (node) node->save(result);
}

}  // namespace torch_ext
