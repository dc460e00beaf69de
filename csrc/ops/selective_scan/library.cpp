// The schemas of selective_scan and of its backward op, their derivatives, and their registration.
// Autocast has no rule: the state is float32 already, and the result keeps the dtype of x.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "ops/operands.h"
#include "ops/selective_scan/call.h"

namespace torch_ext::selective {
namespace {

using torch::jit::Stack;

constexpr const char* kOperands =
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D=None, Tensor? initial=None, "
    "Tensor? offsets=None, Tensor? reset=None";

struct Overload {
  const char *name, *overload, *rest_of_schema;
  int tensors;
};

constexpr Overload overload_for(Results results) {
  switch (results) {
    case Results::Y:
      return {"torch_ext::selective_scan", "", ") -> Tensor", kOfForward};
    case Results::YAndFinal:
      return {"torch_ext::selective_scan", "final", ", *, bool return_final) -> (Tensor, Tensor)",
              kOfForward};
    default:
      return {"torch_ext::_selective_scan_backward", "",
              ", Tensor? grad_y=None, Tensor? grad_final=None) -> "
              "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
              kCount};
  }
}

Arguments read_arguments(Results results, const Stack& stack) {
  const int tensors = overload_for(results).tensors;
  const auto values = torch::jit::last(stack, tensors + (results == Results::YAndFinal));
  TORCH_CHECK(results != Results::YAndFinal || values.back().toBool(), kName,
              ": through torch.ops, pass return_final only if it is True, because it selects the "
              "overload with two results");
  Arguments arguments;
  for (int i = 0; i < tensors; ++i) {
    if (values[i].isTensor()) arguments[i] = values[i].toTensor();
  }
  return arguments;
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
  return tensors;
}

template <Results kResults, Tensors (*kLayer)(Results, const Arguments&)>
void run(const c10::OperatorHandle& op, Stack* stack) {
  const Tensors out = kLayer(kResults, read_arguments(kResults, *stack));
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->insert(stack->end(), out.begin(), out.end());
}

Tensors gradients(const Tensors& grads, const Tensors& saved, const std::vector<bool>& wanted) {
  Arguments arguments;
  std::copy(saved.begin(), saved.end(), arguments.begin());
  std::copy(grads.begin(), grads.end(), arguments.begin() + kGradY);
  if (!arguments[kGradY].defined() && !arguments[kGradFinal].defined())
    return Tensors(wanted.size());
  Tensors out = dispatch(Results::Gradients, arguments);
  out.resize(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) out[i].reset();
  }
  return out;
}

Tensors refuse_second_derivative(const Tensors&, const Tensors&, const std::vector<bool>&) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str(kName, ": derivatives beyond the first are not implemented"));
}

template <Results kResults>
void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Arguments in = read_arguments(kResults, *stack);
  bool records = false;
  for (const at::Tensor& tensor : in) {
    if (!tensor.defined()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(), kName,
                                ": forward-mode derivatives are not implemented; use reverse mode");
    records |= tensor.requires_grad() && c10::GradMode::is_enabled();
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (!records) return;
  const Tensors out = tensors_in(torch::jit::last(*stack, op.schema().returns().size()));
  if (kResults == Results::Gradients) {
    record_backward({"torch_ext::selective_scan_double_backward", refuse_second_derivative}, in,
                    out);
  } else {
    const Tensors saved(in.begin(), in.begin() + kOfForward);
    record_backward({"torch_ext::selective_scan_backward", gradients, {int64_t(out.size())}, saved},
                    saved, out);
  }
}

template <Results kResults>
void define(torch::Library& library) {
  using Function = torch::CppFunction;
  constexpr Overload kOverload = overload_for(kResults);
  const std::string name =
      c10::str(kOverload.name, *kOverload.overload ? "." : "", kOverload.overload);
  // Inputs may have any strides, and results are contiguous, so Inductor need copy nothing.
  library.def(c10::str(name, "(", kOperands, kOverload.rest_of_schema).c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  const auto add = [&](c10::DispatchKey key, Function function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  for (const c10::DispatchKey key : kComputingKeys) {
    add(key, Function::makeFromBoxedFunction<run<kResults, compute>>());
  }
  add(c10::DispatchKey::FuncTorchBatched,
      Function::makeFromBoxedFunction<run<kResults, vectorize>>());
  add(c10::DispatchKey::Autograd, Function::makeFromBoxedFunction<run_with_autograd<kResults>>());
}

}  // namespace

Tensors dispatch(Results results, const Arguments& arguments) {
  const Overload overload = overload_for(results);
  Stack stack;
  for (int i = 0; i < overload.tensors; ++i) {
    stack.push_back(arguments[i].defined() ? arguments[i] : c10::IValue());
  }
  if (results == Results::YAndFinal) stack.emplace_back(true);
  c10::Dispatcher::singleton().findSchemaOrThrow(overload.name, overload.overload).callBoxed(stack);
  return tensors_in(stack);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define<Results::Y>(library);
  define<Results::YAndFinal>(library);
  define<Results::Gradients>(library);
}

}  // namespace torch_ext::selective
