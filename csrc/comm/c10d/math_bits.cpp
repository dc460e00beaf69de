// Torch's dispatcher replaces a lazily conjugated or negated tensor, such as `z.conj().imag`, by a
// copy. It copies an output back only if the op's schema marks it as one, and c10d's schemas do
// not, so a collective would silently write to the copy. For this backend's groups, such an output
// is passed on as it is, for the backend to refuse. All other calls get torch's own treatment.

#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/c10d/backend.h"

namespace torch_ext::comm {
namespace {

using c10::DispatchKey;

template <DispatchKey kKey>
struct TorchFallback : at::native::MathOpFallback {
  TorchFallback()
      : MathOpFallback(kKey, kKey == DispatchKey::Negative ? "negation" : "conjugate") {}
  bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(kKey); }
};

bool is_lazy(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_lazy);
  return value.isTensor() && (value.toTensor().is_conj() || value.toTensor().is_neg());
}

bool is_our_group(const c10::IValue& value) {
  using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
  return value.isObject() && value.type() == c10::getCustomClassType<Group>() &&
         our_backend(*value.toCustomClass<c10d::ProcessGroup>());
}

template <DispatchKey kKey>
void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (is_lazy(arguments[0]) && std::ranges::any_of(arguments, is_our_group)) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  } else {
    TorchFallback<kKey>().fallback_impl(op, keys, stack);
  }
}

// The ops whose name ends in an underscore write to their first argument.
template <DispatchKey kKey>
void register_kernel() {
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("c10d::") || !op.name.ends_with('_') || !op.overload_name.empty()) {
      continue;
    }
    library->impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel<kKey>>());
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> our_backend(c10d::ProcessGroup& group) {
  const std::vector<c10::Device> devices = group.getDeviceTypes();
  if (std::ranges::none_of(devices, &c10::Device::is_cpu)) return nullptr;
  auto backend = group.getBackend(c10::kCPU);
  return backend->getBackendName() == kBackendName ? backend : nullptr;
}

void guard_lazy_outputs() {
  static std::once_flag once;
  std::call_once(once, [] {
    register_kernel<DispatchKey::Conjugate>();
    register_kernel<DispatchKey::Negative>();
  });
}

}  // namespace torch_ext::comm
