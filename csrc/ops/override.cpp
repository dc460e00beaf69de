// Our kernels go in at dispatch keys where torch's op has none of its own, so that torch's stay
// within reach for whatever ours decline. They are switched off, never removed: the dispatcher
// cannot remove a kernel while another thread may be calling it.

#include "ops/override.h"

#include <ATen/TensorIterator.h>
#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "ops/operands.h"

namespace torch_ext {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;
using Arguments = c10::ArrayRef<c10::IValue>;

// Whether calls go to our ops. As with autocast, a backward pass does what its forward pass did:
// activation checkpointing runs part of the forward pass again, and needs the same ops both times.
class Switch {
 public:
  void set(bool on) {
    if (on == record()) return;
    ++flips_;
    record();
  }

  bool is_on() {
    const auto node = torch::autograd::get_current_node();
    if (!node) return record();
    const std::lock_guard lock(mutex_);
    for (auto period = history_.rbegin(); period != history_.rend(); ++period) {
      if (period->thread == node->thread_id() && period->first_node <= node->sequence_nr()) {
        return period->on;
      }
    }
    return flips_ % 2;
  }

 private:
  // Autograd numbers each thread's nodes in the order in which they are made.
  struct Period {
    uint64_t thread, first_node;
    bool on;
  };
  static constexpr size_t kPeriodsKept = 4096;

  // Returns the present state, and starts a period if this thread has not seen that state yet.
  bool record() {
    thread_local std::optional<uint64_t> seen;
    const uint64_t flips = flips_.load(std::memory_order_relaxed);
    if (seen != flips) {
      const std::lock_guard lock(mutex_);
      if (history_.size() == kPeriodsKept) history_.pop_front();
      history_.push_back({at::RecordFunction::currentThreadId(),
                          seen ? at::sequence_number::peek() : 0, flips % 2 == 1});
      seen = flips;
    }
    return flips % 2;
  }

  std::atomic<uint64_t> flips_{0};
  std::mutex mutex_;
  std::deque<Period> history_;
};

Switch& routing = *new Switch;  // Other threads may still call torch's ops during exit.

// Traced calls stay torch's, so that no graph depends on when it was made. The exception is a trace
// of real tensors with tangents, which is how torch.func.linearize computes its answer.
bool is_traced(const Tensor& self) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::impl::TorchDispatchModeKey;
  if (!Modes::any_modes_set()) return false;
  return Modes::get_mode(Key::FAKE) || Modes::get_mode(Key::FUNCTIONAL) ||
         (Modes::get_mode(Key::PROXY) && !self._fw_grad(0).defined());
}

// Gives an empty `out` the shape and strides that torch's elementwise ops would.
void resize_as_torch_would(const Tensor& out, const Tensor& a, const Tensor& b) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).allow_cpu_scalars(true);
  config.add_output(out).add_const_input(a).add_const_input(b).build();
}

// One form of torch's op, at one dispatch key.
class OverrideKernel final : public c10::OperatorKernel {
 public:
  // `returning` is our functional overload. `writing` is our `out` overload, if there is one.
  OverrideKernel(const OperatorHandle& theirs, const OperatorHandle& returning,
                 const std::optional<OperatorHandle>& writing, DispatchKey key,
                 const std::vector<DispatchKey>& devices, const WrapperFilter& has_rule)
      : theirs_(theirs.schema()),
        returning_(returning),
        writing_(writing),
        key_(key),
        devices_(devices),
        has_rule_(has_rule),
        dtype_(theirs_.argumentIndexWithName("dtype")),
        our_dtype_(returning.schema().argumentIndexWithName("dtype")) {
    for (size_t i = 0; i < theirs_.arguments().size(); ++i) {
      if (theirs_.is_mutable({c10::SchemaArgType::input, i})) written_.push_back(i);
    }
  }

  void operator()(const OperatorHandle& theirs, DispatchKeySet keys, Stack* stack) {
    if (routing.is_on() && run_ours(*stack)) return;
    if (c10::toFunctionalityKey(key_) == DispatchKey::AutogradFunctionality) {
      return theirs.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
    }
    std::optional<at::impl::MaybeSetTLSOnEntryGuard> snapshot;  // Torch's own job at this key.
    if (key_ == DispatchKey::PythonTLSSnapshot) snapshot.emplace();
    theirs.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, key_), stack);
  }

 private:
  // Leaves the stack as it was if it returns false.
  bool run_ours(Stack& stack) const {
    const Arguments given = torch::jit::last(stack, theirs_.arguments().size());
    if (!given[0].isTensor() || is_traced(given[0].toTensor())) return false;
    for (const c10::IValue& argument : given) {
      if (argument.isTensor() && !takes(argument.toTensor())) return false;
    }
    Stack results;
    try {
      results = written_.empty()   ? compute(given)
                : written_[0] == 0 ? compute_in_place(given)
                                   : compute_into(given);
    } catch (const c10::Error&) {
      // Ours check before they write. Torch has its own words for the error, or accepts the call.
    } catch (const std::overflow_error& error) {
      const std::string message = error.what();
      TORCH_CHECK(false, message.substr(0, message.find(';')),
                  ", and under torch_ext.override() it does not wrap; use a wider dtype");
    }
    if (results.empty()) return false;
    torch::jit::drop(stack, given.size());
    std::move(results.begin(), results.end(), std::back_inserter(stack));
    return true;
  }

  bool takes(const Tensor& tensor) const {
    using Key = DispatchKey;
    constexpr DispatchKeySet kLazy({Key::Conjugate, Key::Negative, Key::ZeroTensor});
    constexpr DispatchKeySet kWrappers({Key::Python, Key::PythonTLSSnapshot, Key::Functionalize,
                                        Key::FuncTorchBatched, Key::FuncTorchGradWrapper});
    const DispatchKeySet keys = tensor.key_set() - kLazy - kWrappers -
                                c10::autocast_dispatch_keyset -
                                c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    const auto device = std::find(devices_.begin(), devices_.end(), keys.highestPriorityTypeId());
    return device != devices_.end() && (!tensor.key_set().has_any(kWrappers) || has_rule_(tensor));
  }

  // Each of torch's ops has two positional arguments, which are also our first two.
  Stack arguments_for(const OperatorHandle& ours, Arguments given) const {
    const auto& arguments = ours.schema().arguments();
    Stack call;
    call.reserve(arguments.size());
    for (const c10::Argument& argument : arguments) {
      call.push_back(call.size() < 2     ? given[call.size()]
                     : argument.is_out() ? given[written_[0]]
                                         : *argument.default_value());
    }
    if (dtype_) call[*our_dtype_] = given[*dtype_];
    return call;
  }

  // Torch's elementwise results follow the strides of their operands.
  static bool has_strides_to_follow(Arguments given) {
    if (!given[1].isTensor()) return false;
    const Tensor &a = given[0].toTensor(), &b = given[1].toTensor();
    return !(a.is_contiguous() && b.is_contiguous()) && is_plain_memory(a) && is_plain_memory(b);
  }

  // The three forms return their results, or nothing to leave the call to torch.
  Stack compute(Arguments given) const {
    Stack call = arguments_for(returning_, given);
    returning_.callBoxed(call);
    if (has_strides_to_follow(given)) {
      const Tensor &result = call[0].toTensor(), out = result.new_empty({0});
      resize_as_torch_would(out, given[0].toTensor(), given[1].toTensor());
      if (out.strides() != result.strides()) call[0] = out.copy_(result);
    }
    return call;
  }

  Stack compute_in_place(Arguments given) const {
    const Tensor& self = given[0].toTensor();
    // Ours would resize an empty `self` as it does an empty `out`.
    if (key_ == DispatchKey::BackendSelect) return self.numel() ? compute_into(given) : Stack();
    // With no derivative to record, the kernel at BackendSelect saves two copies.
    if (is_plain_memory(self) && !self.requires_grad() && !self._fw_grad(0).defined()) return {};
    if (dtype_ && !given[*dtype_].isNone() && given[*dtype_].toScalarType() != self.scalar_type()) {
      return {};
    }
    Stack call = arguments_for(returning_, given);
    call[0] = self.clone();  // The derivative may read it.
    call[*our_dtype_] = self.scalar_type();
    returning_.callBoxed(call);
    if (call[0].toTensor().sizes() != self.sizes()) return {};
    return {self.copy_(call[0].toTensor())};
  }

  Stack compute_into(Arguments given) const {
    // At any other key, torch's autograd kernel has yet to refuse an `out` that needs a gradient.
    for (const c10::IValue& argument : given) {
      const bool needs_grad = argument.isTensor() && argument.toTensor().requires_grad();
      if (needs_grad && c10::GradMode::is_enabled() && key_ != DispatchKey::BackendSelect)
        return {};
    }
    const c10::AutoGradMode no_grad(false);
    const c10::AutoFwGradMode no_tangents(false);
    const auto out = [&](size_t i) -> const Tensor& { return given[written_[i]].toTensor(); };
    if (writing_) {
      if (has_strides_to_follow(given) && out(0).numel() == 0) {
        resize_as_torch_would(out(0), given[0].toTensor(), given[1].toTensor());
      }
      Stack call = arguments_for(*writing_, given);
      writing_->callBoxed(call);
      return call;
    }
    Stack results = compute(given);
    for (size_t i = 0; i < written_.size(); ++i) {
      const Tensor& result = results[i].toTensor();
      if (out(i).dtype() != result.dtype() || out(i).device() != result.device()) return {};
    }
    for (size_t i = 0; i < written_.size(); ++i) {
      at::native::resize_output(out(i), results[i].toTensor().sizes());
      results[i] = out(i).copy_(results[i].toTensor());
    }
    return results;
  }

  c10::FunctionSchema theirs_;
  OperatorHandle returning_;
  std::optional<OperatorHandle> writing_;
  DispatchKey key_;
  std::vector<DispatchKey> devices_;
  const WrapperFilter& has_rule_;
  std::optional<int> dtype_, our_dtype_;  // The place of `dtype` in torch's arguments, and in ours.
  std::vector<size_t> written_;           // The places of torch's arguments that receive results.
};

std::optional<OperatorHandle> find_op(const std::string& name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchema({name, overload});
}

}  // namespace

void add_override(const std::string& name, const std::vector<std::string>& device_names,
                  const WrapperFilter& has_rule) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  std::vector<DispatchKey> devices;
  for (const std::string& device : device_names) devices.push_back(c10::parseDispatchKey(device));
  const OperatorHandle returning = find_op("torch_ext::" + name).value();
  const std::optional<OperatorHandle> writing = find_op("torch_ext::" + name, "out");
  // Never freed: it holds a Python function, and the dispatcher outlives the interpreter.
  const WrapperFilter& filter = *new WrapperFilter(has_rule);
  const auto add = [&](const std::optional<OperatorHandle>& theirs, DispatchKey key) {
    if (!theirs) return;
    auto kernel =
        std::make_unique<OverrideKernel>(*theirs, returning, writing, key, devices, filter);
    library.impl(c10::toString(theirs->operator_name()).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  };

  const auto functional = find_op("aten::" + name), in_place = find_op("aten::" + name + "_");
  for (const auto& theirs : {functional, in_place, find_op("aten::" + name, "out")}) {
    add(theirs, DispatchKey::BackendSelect);  // Every call comes here, just ahead of its kernel.
    add(theirs, DispatchKey::PythonTLSSnapshot);  // Ahead of DTensor, in inference mode too.
  }
  // Ahead of torch's batching rules and derivatives, so that ours apply.
  for (const auto& theirs : {functional, in_place}) {
    add(theirs, DispatchKey::FuncTorchVmapMode);
    for (const DispatchKey device : devices) {
      add(theirs, c10::getAutogradKeyFromBackend(c10::toBackendComponent(device)));
    }
  }
}

void enable_overrides(bool enabled) { routing.set(enabled); }

}  // namespace torch_ext
