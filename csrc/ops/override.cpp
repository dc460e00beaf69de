// Our kernels go in at dispatch keys where torch's op has none of its own, so that torch's stay
// within reach for whatever ours decline. They are switched off, never removed: the dispatcher
// cannot remove a kernel while another thread may be calling it.

#include "ops/override.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <atomic>

#include "ops/operands.h"

namespace torch_ext {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;

std::atomic<bool> overriding{false};

std::optional<OperatorHandle> find_op(const std::string& name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchema({name, overload});
}

// One form of torch's op, at one dispatch key.
class Detour final : public c10::OperatorKernel {
 public:
  Detour(const OperatorHandle& theirs, const OperatorHandle& ours, DispatchKey key,
         const std::vector<DispatchKey>& devices)
      : ours_(ours), key_(key), devices_(devices), count_(theirs.schema().arguments().size()) {
    const auto& arguments = theirs.schema().arguments();
    size_t positional = 0;
    for (size_t i = 0; i < count_; ++i) {
      if (theirs.schema().is_mutable({c10::SchemaArgType::input, i})) written_.push_back(i);
      positional += !arguments[i].kwarg_only();
    }
    for (const c10::Argument& argument : ours.schema().arguments()) {
      const size_t i = sources_.size();
      sources_.push_back(i < positional ? std::optional<int>(i)
                         : argument.is_out()
                             ? std::optional<int>(written_[0])
                             : theirs.schema().argumentIndexWithName(argument.name()));
    }
  }

  void operator()(const OperatorHandle& theirs, DispatchKeySet keys, Stack* stack) {
    if (overriding.load(std::memory_order_relaxed) && run_ours(*stack)) return;
    if (key_ == DispatchKey::BackendSelect) {
      theirs.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, key_), stack);
    } else {
      theirs.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
    }
  }

 private:
  // Traced and transformed calls stay torch's, so that no graph depends on when it was made.
  bool takes(const c10::IValue& argument) const {
    if (!argument.isTensor()) return true;
    const at::Tensor& tensor = argument.toTensor();
    const DispatchKeySet keys = tensor.key_set() - c10::autocast_dispatch_keyset -
                                c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    const auto device = std::find(devices_.begin(), devices_.end(), keys.highestPriorityTypeId());
    return device != devices_.end() && is_plain_memory(tensor);
  }

  // Leaves the stack as it was if it returns false.
  bool run_ours(Stack& stack) const {
    const c10::ArrayRef<c10::IValue> given = torch::jit::last(stack, count_);
    for (const c10::IValue& argument : given) {
      if (!takes(argument)) return false;
    }
    // Ours would resize an empty `self` as it does an empty `out`.
    if (!written_.empty() && written_[0] == 0 && given[0].toTensor().numel() == 0) return false;

    Stack call;
    call.reserve(sources_.size());
    for (const std::optional<int>& source : sources_) {
      call.push_back(source ? given[*source]
                            : *ours_.schema().arguments()[call.size()].default_value());
    }
    try {
      if (written_.empty()) {
        ours_.callBoxed(call);
      } else if (!write(given, call)) {
        return false;
      }
    } catch (const c10::Error&) {
      // Ours check before they write. Torch has its own words for the error, or accepts the call.
      return false;
    } catch (const std::overflow_error& error) {
      const std::string message = error.what();
      TORCH_CHECK(false, message.substr(0, message.find(';')),
                  ", and under torch_ext.override() it does not wrap; use a wider dtype");
    }
    torch::jit::drop(stack, count_);
    std::move(call.begin(), call.end(), std::back_inserter(stack));
    return true;
  }

  bool write(c10::ArrayRef<c10::IValue> given, Stack& call) const {
    // Torch's own autograd kernel, above this one, has the call in hand.
    const c10::AutoGradMode no_grad(false);
    const c10::AutoFwGradMode no_tangents(false);
    ours_.callBoxed(call);
    if (ours_.schema().arguments().back().is_out()) return true;
    for (size_t i = 0; i < written_.size(); ++i) {
      const at::Tensor &out = given[written_[i]].toTensor(), &result = call[i].toTensor();
      if (out.dtype() != result.dtype() || out.device() != result.device()) return false;
    }
    for (size_t i = 0; i < written_.size(); ++i) {
      const at::Tensor &out = given[written_[i]].toTensor(), &result = call[i].toTensor();
      at::native::resize_output(out, result.sizes());
      call[i] = out.copy_(result);
    }
    return true;
  }

  OperatorHandle ours_;
  DispatchKey key_;
  std::vector<DispatchKey> devices_;
  size_t count_;                             // Of torch's arguments.
  std::vector<size_t> written_;              // Those of them that receive results.
  std::vector<std::optional<int>> sources_;  // The one that each of our arguments is, if any.
};

}  // namespace

void add_override(const std::string& name, const std::vector<std::string>& device_names) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  std::vector<DispatchKey> devices;
  for (const std::string& device : device_names) devices.push_back(c10::parseDispatchKey(device));
  const auto add = [&](const std::optional<OperatorHandle>& theirs, const OperatorHandle& ours,
                       DispatchKey key) {
    if (!theirs) return;
    auto kernel = std::make_unique<Detour>(*theirs, ours, key, devices);
    library.impl(c10::toString(theirs->operator_name()).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  };

  const OperatorHandle returning = find_op("torch_ext::" + name).value();
  const OperatorHandle writing = find_op("torch_ext::" + name, "out").value_or(returning);
  add(find_op("aten::" + name), returning, DispatchKey::BackendSelect);
  add(find_op("aten::" + name, "out"), writing, DispatchKey::BackendSelect);
  add(find_op("aten::" + name + "_"), writing, DispatchKey::BackendSelect);
  // Taking the call ahead of autograd brings our derivative too.
  for (const DispatchKey device : devices) {
    add(find_op("aten::" + name), returning,
        c10::getAutogradKeyFromBackend(c10::toBackendComponent(device)));
  }
}

void enable_overrides(bool enabled) { overriding = enabled; }

}  // namespace torch_ext
