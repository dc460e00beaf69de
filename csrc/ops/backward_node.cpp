#include "ops/backward_node.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/version.h>

namespace torch_ext {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

class BackwardNode final : public torch::autograd::Node {
 public:
  BackwardNode(const BackwardPass& pass, at::ArrayRef<at::Tensor> inputs)
      : name_(pass.name),
        function_(pass.function),
        settings_(pass.settings),
        saved_inputs_(pass.saved_inputs.size()) {
    set_next_edges(torch::autograd::collect_next_edges(inputs));
    saved_.reserve(saved_inputs_ + pass.saved_outputs.size());
    save(pass.saved_inputs, /*are_outputs=*/false);
  }

  void save(const Tensors& tensors, bool are_outputs) {
    for (const at::Tensor& tensor : tensors) saved_.emplace_back(tensor, are_outputs);
  }

  std::string name() const override { return name_; }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return function_(grads, unpack(), wanted());
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& tensor : saved_) tensor.reset_data();
  }

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211
  // Compiled autograd keys its cache on this.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(name());
    for (const c10::SymInt& setting : settings_) key.collect(setting.guard_int(__FILE__, __LINE__));
    for (size_t i = 0; i < saved_.size(); ++i) {
      key.collect(saved_[i], /*is_output=*/i >= saved_inputs_);
    }
  }

  // Puts a call of the backward pass into compiled autograd's graph, with stand-ins for tensors.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    for (SavedVariable& tensor : saved_) swap.before(tensor);
    compiled::PackedArgs packed;
    packed.pack(unpack());
    for (SavedVariable& tensor : saved_) swap.after(tensor);

    const auto call = [function = function_, wanted = wanted()](
                          const variable_list& grads, const std::vector<c10::IValue>& values) {
      return function(grads, compiled::PackedArgs(values).unpack<variable_list>(), wanted);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(swap.get_py_compiler(), "TorchExtBackward", call,
                              {packed.vec()[0].type()}, /*is_custom_function=*/true);
    using Outputs = std::vector<std::optional<torch::autograd::InputMetadata>>;
    return python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, packed.vec(),
        compiled::IValuePacker<Outputs>::pack(compiled::get_input_metadata(next_edges())));
  }
#endif

 private:
  std::vector<bool> wanted() const {
    std::vector<bool> inputs(num_outputs());
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = task_should_compute_output(i);
    return inputs;
  }

  variable_list unpack() {
    variable_list tensors;
    for (const SavedVariable& tensor : saved_) tensors.push_back(tensor.unpack(getptr()));
    return tensors;
  }

  std::string name_;
  decltype(BackwardPass::function) function_;
  std::vector<c10::SymInt> settings_;
  size_t saved_inputs_;
  std::vector<SavedVariable> saved_;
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

}  // namespace

void record_backward(const BackwardPass& pass, at::ArrayRef<at::Tensor> inputs,
                     at::ArrayRef<at::Tensor> outputs, const std::function<void()>& set_tangents) {
  const auto node = make_node<BackwardNode>(pass, inputs);
  for (const at::Tensor& output : outputs) torch::autograd::set_history(output, node);
  if (set_tangents) set_tangents();
  node->save(pass.saved_outputs, /*are_outputs=*/true);
}

}  // namespace torch_ext
