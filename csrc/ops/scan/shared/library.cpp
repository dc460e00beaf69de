// Registers a scan's overloads with the dispatcher, and translates between their arguments and a
// ScanCall, by the names in their schemas.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>

#include "ops/operands.h"
#include "ops/scan/shared/layers.h"

namespace torch_ext {
namespace {

using Key = c10::DispatchKey;
using torch::jit::Stack;

// Where an argument goes in a ScanCall. Values below Dim are indices into its tensors.
enum class Field {
  Dim = kScanTensors,
  Exclusive,
  Form,
  Reverse,
  Offsets,
  Reset,
  Dtype,
  Final,
  Out
};

Field field_named(const ScanOp& op, const std::string& name) {
  const std::map<std::string, Field> shared = {
      {"initial", Field(kInitialState)}, {"dim", Field::Dim},
      {"exclusive", Field::Exclusive},   {"form", Field::Form},
      {"reverse", Field::Reverse},       {"offsets", Field::Offsets},
      {"reset", Field::Reset},           {"dtype", Field::Dtype},
      {"return_final", Field::Final},    {"out", Field::Out}};
  const auto& operands = op.signature.operands;
  const auto operand = std::find(operands.begin(), operands.end(), name);
  if (operand != operands.end()) return Field(operand - operands.begin());
  TORCH_INTERNAL_ASSERT(shared.count(name), op.signature.name, ": no scan takes '", name, "'");
  return shared.at(name);
}

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

c10::IValue or_none(const at::Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

class Overload {
 public:
  Overload(const ScanOp& op, const std::string& name)
      : op_(op),
        handle_(c10::Dispatcher::singleton().findSchemaOrThrow(
            ("torch_ext::" + op.signature.name).c_str(), name.c_str())) {
    for (const c10::Argument& argument : handle_.schema().arguments()) {
      fields_.push_back(field_named(op, argument.name()));
    }
  }

  const c10::OperatorHandle& handle() const { return handle_; }
  c10::ArrayRef<c10::IValue> arguments(const Stack& stack) const {
    return torch::jit::last(stack, fields_.size());
  }

  ScanCall read_call(const Stack& stack) const {
    ScanCall call{&op_};
    const c10::IValue* value = arguments(stack).begin();
    const c10::Argument* declared = handle_.schema().arguments().data();
    for (const Field field : fields_) {
      // torch.ops lets None through for any tensor.
      const bool is_none = value->isNone() || (value->isTensor() && !value->toTensor().defined());
      TORCH_CHECK(!is_none || declared->type()->kind() == c10::OptionalType::Kind, call.name(),
                  ": ", declared->name(), " must be a tensor, not None");
      read(field, *value++, call);
      ++declared;
    }
    const c10::IValue& first = arguments(stack).front();
    if (!first.isTensor()) op_.signature.from_number(first.toScalar(), call);
    return call;
  }

  Stack arguments_for(const ScanCall& call) const {
    Stack stack;
    stack.reserve(fields_.size());
    for (const Field field : fields_) stack.push_back(write(field, call));
    return stack;
  }

  ScanResult read_result(const Stack& stack) const {
    const auto results = torch::jit::last(stack, handle_.schema().returns().size());
    ScanResult result{results[0].toTensor()};
    if (results.size() == 1) return result;
    (op_.signature.returns_positions ? result.positions : result.final) = results[1].toTensor();
    return result;
  }

  void replace_arguments(Stack& stack, ScanResult result) const {
    torch::jit::drop(stack, fields_.size());
    for (at::Tensor* tensor : {&result.values, &result.positions, &result.final}) {
      if (tensor->defined()) stack.emplace_back(std::move(*tensor));
    }
  }

 private:
  static void read(Field field, const c10::IValue& value, ScanCall& call) {
    switch (field) {
      case Field::Dim:
        return void(call.dim = value.toSymInt());
      case Field::Exclusive:
        return void(call.form = value.toBool() ? ScanForm::Exclusive : ScanForm::Inclusive);
      case Field::Form:
        TORCH_CHECK(0 <= value.toInt() && value.toInt() <= 2, call.name(),
                    ": form must be 0, 1 or 2, not ", value);
        return void(call.form = ScanForm(value.toInt()));
      case Field::Reverse:
        return void(call.reverse = value.toBool());
      case Field::Offsets:
        return void(call.offsets = tensor_in(value));
      case Field::Reset:
        return void(call.reset = tensor_in(value));
      case Field::Dtype:
        return void(call.dtype = value.toOptional<at::ScalarType>());
      case Field::Final:
        TORCH_CHECK(value.toBool(), call.name(), ": through torch.ops, pass return_final only if",
                    " it is True, because it selects the overload with two results");
        return void(call.returns_final = true);
      case Field::Out:
        return;
    }
    call.tensors[int(field)] = tensor_in(value);
  }

  static c10::IValue write(Field field, const ScanCall& call) {
    switch (field) {
      case Field::Dim:
        return call.dim;
      case Field::Exclusive:
        return call.form == ScanForm::Exclusive;
      case Field::Form:
        return int64_t(call.form);
      case Field::Reverse:
        return call.reverse;
      case Field::Offsets:
        return or_none(call.offsets);
      case Field::Reset:
        return or_none(call.reset);
      case Field::Dtype:
        return call.dtype;
      case Field::Final:
        return true;
      case Field::Out:
        TORCH_INTERNAL_ASSERT(false, "dispatch() calls no overload that writes");
    }
    return or_none(call.tensors[int(field)]);
  }

  const ScanOp& op_;
  c10::OperatorHandle handle_;
  std::vector<Field> fields_;
};

using Layer = void (*)(const Overload&, c10::DispatchKeySet, Stack&);

template <ScanResult (*kRun)(const ScanCall&)>
void run(const Overload& overload, c10::DispatchKeySet, Stack& stack) {
  overload.replace_arguments(stack, kRun(overload.read_call(stack)));
}

void run_into(const Overload& overload, c10::DispatchKeySet, Stack& stack) {
  const at::Tensor out = tensor_in(stack.back());
  overload.replace_arguments(stack, compute_into(overload.read_call(stack), out));
}

void run_with_autograd(const Overload& overload, c10::DispatchKeySet keys, Stack& stack) {
  std::optional<ScanCall> call;
  for (const c10::IValue& value : overload.arguments(stack)) {
    if (call || !value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.requires_grad() || tensor._fw_grad(0).defined()) call = overload.read_call(stack);
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    overload.handle().redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  }
  if (call) record_derivatives(*call, overload.read_result(stack));
}

template <c10::DeviceType kDevice, Key kKey>
void run_with_autocast(const Overload& overload, c10::DispatchKeySet, Stack& stack) {
  ScanCall call = overload.read_call(stack);
  const at::Tensor& x = call.tensors[0];
  if (!call.dtype && x.device().type() == kDevice && x.is_floating_point() &&
      x.scalar_type() != at::kDouble) {
    call.dtype = at::kFloat;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kKey);
  overload.replace_arguments(stack, dispatch(call));
}

struct Kernel final : c10::OperatorKernel {
  Kernel(const Overload& overload, Layer layer) : overload(overload), layer(layer) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    layer(overload, keys, *stack);
  }

  const Overload& overload;
  Layer layer;
};

// What an overload adds to the op's own schema.
struct Variant {
  bool number, final, out;

  std::string name() const {
    const std::string joined =
        c10::str(number ? "_Scalar" : "", final ? "_final" : "", out ? "_out" : "");
    return joined.empty() ? joined : joined.substr(1);
  }

  std::string schema(const ScanSignature& op) const {
    const size_t begin = op.name.size() + 1, end = op.schema.find(") ->");
    std::string arguments = op.schema.substr(begin, end - begin);
    if (number) arguments.replace(0, arguments.find(' '), "Scalar");
    arguments += c10::str(final || out ? ", *" : "", final ? ", bool return_final" : "",
                          out ? ", Tensor(a!) out" : "");
    const std::string values = out ? "Tensor(a!)" : op.schema.substr(end + 5);
    return c10::str(op.name, name().empty() ? "" : ".", name(), "(", arguments, ") -> ",
                    final ? "(" + values + ", Tensor)" : values);
  }
};

// Registrations last as long as the process, so nothing here is ever freed.
const Overload* define(const ScanOp& op, Variant variant) {
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, "torch_ext", std::nullopt, __FILE__, __LINE__);
  // Inputs may have any strides, and results are contiguous, so Inductor need copy nothing.
  library.def(variant.schema(op.signature).c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  const Overload& overload = *new Overload(op, variant.name());
  const auto add = [&](Key key, Layer layer) {
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(overload, layer));
    library.impl(c10::toString(overload.handle().operator_name()).c_str(),
                 torch::dispatch(key, std::move(kernel)));
  };
  if (variant.out || variant.number) {
    for (const Key key : kCompositeKeys) add(key, variant.out ? run_into : run<dispatch>);
    return &overload;
  }
  for (const Key key : kComputingKeys) add(key, run<compute>);
  add(Key::FuncTorchBatched, run<vectorize>);
  add(Key::Autograd, run_with_autograd);
  if (op.signature.autocast == ScanSignature::kGivesFloat32) {
    add(Key::AutocastCUDA, run_with_autocast<c10::kCUDA, Key::AutocastCUDA>);
    add(Key::AutocastXPU, run_with_autocast<c10::kXPU, Key::AutocastXPU>);
    add(Key::AutocastMPS, run_with_autocast<c10::kMPS, Key::AutocastMPS>);
  }
  return &overload;
}

}  // namespace

// The two overloads that reach a traced graph. The others are written in terms of these.
struct ScanOp::Overloads {
  const Overload *plain, *with_final;
};

void register_scan(ScanOp& op) {
  const ScanSignature& signature = op.signature;
  const bool is_public = signature.name[0] != '_';
  const bool has_out = is_public && signature.schema.find(" dtype") != std::string::npos;
  auto& overloads = *new ScanOp::Overloads{};
  // torch.ops tries overloads in this order, and each that does not fit costs an exception.
  for (int final = 0; final <= int{signature.empty_state.has_value()}; ++final) {
    for (int out = 0; out <= int{has_out}; ++out) {
      for (int number = 0; number <= int{signature.from_number != nullptr}; ++number) {
        const Overload* overload = define(op, {number == 1, final == 1, out == 1});
        if (!out && !number) (final ? overloads.with_final : overloads.plain) = overload;
      }
    }
  }
  op.overloads = &overloads;
}

ScanResult dispatch(const ScanCall& call) {
  const auto [plain, with_final] = *call.op->overloads;
  const Overload& overload = call.returns_final ? *with_final : *plain;
  Stack stack = overload.arguments_for(call);
  overload.handle().callBoxed(stack);
  return overload.read_result(stack);
}

}  // namespace torch_ext
