// Torch's autocast rules for the scans: on the devices below, sums and products give float32 unless
// asked for another dtype. Its other scans, and all of them on the CPU, keep their input's dtype.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_ext {
namespace {

template <c10::DeviceType kDevice, c10::DispatchKey kKey>
void widen(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& x = torch::jit::last(*stack, op.schema().arguments().size())[0].toTensor();
  c10::IValue& dtype = stack->back();
  if (dtype.isNone() && x.device().type() == kDevice && x.is_floating_point() &&
      x.scalar_type() != at::kDouble) {
    dtype = at::kFloat;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kKey);
  op.callBoxed(stack);
}

template <c10::DeviceType kDevice, c10::DispatchKey kKey>
void register_widening(torch::Library& library) {
  for (const char* name : {"cumsum", "cumprod"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&widen<kDevice, kKey>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, AutocastCUDA, library) {
  register_widening<c10::kCUDA, c10::DispatchKey::AutocastCUDA>(library);
}
TORCH_LIBRARY_IMPL(torch_ext, AutocastXPU, library) {
  register_widening<c10::kXPU, c10::DispatchKey::AutocastXPU>(library);
}
TORCH_LIBRARY_IMPL(torch_ext, AutocastMPS, library) {
  register_widening<c10::kMPS, c10::DispatchKey::AutocastMPS>(library);
}

}  // namespace torch_ext
