// Records a scan as torch's own ops do. torch::autograd::Function would be shorter, but supports
// neither forward mode nor torch.func.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/version.h>

#include "ops/scan/derivatives.h"

namespace torch_ext {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr int kTensors = ScanCall::kTensors;

// What a backward pass reads: the call's tensors, then these.
enum Saved { kOffsets = kTensors, kValues, kPositions, kSaved };

// `call` comes without its tensors. `real` marks those that are not complex.
variable_list gradients(ScanCall call, const variable_list& saved, const at::Tensor& grad,
                        const ScanMask& wanted, const ScanMask& real) {
  variable_list results(kTensors);
  if (!grad.defined()) return results;
  std::copy_n(saved.begin(), kTensors, call.tensors.begin());
  call.offsets = saved[kOffsets];
  const ScanTensors all = backward(call, {saved[kValues], saved[kPositions]}, grad, wanted);
  for (int i = 0; i < kTensors; ++i) {
    if (wanted[i]) results[i] = real[i] && all[i].is_complex() ? at::real(all[i]) : all[i];
  }
  return results;
}

class ScanBackward final : public torch::autograd::Node {
 public:
  ScanBackward(const ScanCall& call, const ScanMask& wanted)
      : call_{call.kind, {}, call.dim, call.form, call.reverse}, needs_(needs_of(call, wanted)) {
    set_next_edges(torch::autograd::collect_next_edges(at::ArrayRef<at::Tensor>(call.tensors)));
    for (int i = 0; i < kTensors; ++i) {
      if (needs_.tensors[i]) saved_[i] = SavedVariable(call.tensors[i], false);
      real_[i] = call.tensors[i].defined() && !call.tensors[i].is_complex();
    }
    saved_[kOffsets] = SavedVariable(call.offsets, false);
  }

  void save(const ScanResult& result) {
    if (needs_.values) saved_[kValues] = SavedVariable(result.values, true);
    saved_[kPositions] = SavedVariable(result.positions, true);
  }

  std::string name() const override { return c10::str("torch_ext::", call_.name(), "_backward"); }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return gradients(call_, unpack(), grads[0], wanted(), real_);
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& tensor : saved_) tensor.reset_data();
  }

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211
  // Compiled autograd keys its cache on this.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(settings());
    for (int i = 0; i < kSaved; ++i) key.collect(saved_[i], /*is_output=*/i >= kValues);
  }

  // Puts a call of `gradients` into compiled autograd's graph, with stand-ins for the tensors.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    for (SavedVariable& tensor : saved_) swap.before(tensor);
    compiled::PackedArgs packed;
    std::vector<int64_t> numbers = settings();
    for (const bool is_wanted : wanted()) numbers.push_back(is_wanted);
    packed.pack(numbers);
    packed.pack(unpack());
    for (SavedVariable& tensor : saved_) swap.after(tensor);

    const auto function = [](const variable_list& grads, const std::vector<c10::IValue>& values) {
      compiled::PackedArgs packed(values);
      const auto settings = packed.unpack<std::vector<int64_t>>();
      const ScanCall call{
          ScanKind(settings[0]), {}, settings[1], ScanForm(settings[2]), settings[3] != 0};
      ScanMask real, wanted;
      std::copy_n(&settings[4], kTensors, real.begin());
      std::copy_n(&settings[4 + kTensors], kTensors, wanted.begin());
      return gradients(call, packed.unpack<variable_list>(), grads[0], wanted, real);
    };
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& value : packed.vec()) schema.push_back(value.type());
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound = python->bind_function(swap.get_py_compiler(), "ScanBackward",
                                                    function, schema, /*is_custom_function=*/true);
    using Outputs = std::vector<std::optional<torch::autograd::InputMetadata>>;
    return python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, packed.vec(),
        compiled::IValuePacker<Outputs>::pack(compiled::get_input_metadata(next_edges())));
  }
#endif

 private:
  std::vector<int64_t> settings() const {
    std::vector<int64_t> all{int64_t(call_.kind), call_.dim.guard_int(__FILE__, __LINE__),
                             int64_t(call_.form), call_.reverse};
    all.insert(all.end(), real_.begin(), real_.end());
    return all;
  }

  ScanMask wanted() const {
    ScanMask mask;
    for (int i = 0; i < kTensors; ++i) mask[i] = task_should_compute_output(i);
    return mask;
  }

  variable_list unpack() {
    variable_list tensors(kSaved);
    for (int i = 0; i < kSaved; ++i) tensors[i] = saved_[i].unpack(getptr());
    return tensors;
  }

  ScanCall call_;  // Without its tensors.
  ScanNeeds needs_;
  ScanMask real_;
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
