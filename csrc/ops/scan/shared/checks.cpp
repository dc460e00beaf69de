#include "ops/scan/shared/checks.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include "ops/offsets.h"
#include "ops/operands.h"

namespace torch_ext {
namespace {

const char* tensor_name(const ScanCall& call, int index) {
  return index == kInitialState ? "initial" : call.op->signature.operands[index].c_str();
}

// The result lies where the first tensor does that is not a 0-d one on the CPU.
c10::Device check_devices(const ScanCall& call) {
  const at::Tensor* lead = &call.tensors[0];
  const char* lead_name = tensor_name(call, 0);
  const auto check = [&](const char* name, const at::Tensor& tensor) {
    check_strided(call.name(), name, tensor);
    if (is_host_scalar(tensor)) return;
    check_same_device(call.name(), name, tensor, lead_name, *lead);
  };
  for (int i = 0; i < kScanTensors; ++i) {
    const at::Tensor& tensor = call.tensors[i];
    if (!tensor.defined()) continue;
    if (!tensor.is_cpu() && is_host_scalar(*lead)) {
      lead = &tensor;
      lead_name = tensor_name(call, i);
    }
    check(tensor_name(call, i), tensor);
  }
  if (call.offsets.defined()) check("offsets", call.offsets);
  if (call.reset.defined()) check("reset", call.reset);
  return lead->device();
}

at::ScalarType check_types(const ScanCall& call) {
  const char* op = call.name();
  for (const at::Tensor& tensor : call.tensors) {
    if (tensor.defined()) kernel_dtype(op, tensor.scalar_type());
  }
  const at::ScalarType type = call.op->result_type(call);
  kernel_dtype(op, type);
  if (call.tensors[0].is_complex() && !c10::isComplexType(type)) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  return type;
}

c10::SymDimVector check_shapes(const ScanCall& call) {
  c10::SymDimVector shape(call.tensors[0].sym_sizes());
  for (int i = 1; i < kInitialState; ++i) {
    if (!call.tensors[i].defined()) continue;
    const c10::SymIntArrayRef sizes = call.tensors[i].sym_sizes();
    try {
      shape = at::infer_size_symdimvector(shape, sizes);
    } catch (const c10::Error&) {
      TORCH_CHECK(false, call.name(), ": ", tensor_name(call, i), " has shape ", sizes,
                  ", which does not broadcast with ", c10::SymIntArrayRef(shape));
    }
  }
  return shape;
}

void check_reset(const ScanCall& call, c10::SymIntArrayRef shape) {
  TORCH_CHECK_TYPE(call.reset.scalar_type() == at::kBool, call.name(), ": reset must be bool, not ",
                   dtype_name(call.reset.scalar_type()), "; pass reset.bool()");
  TORCH_CHECK(at::is_expandable_to(call.reset.sym_sizes(), shape), call.name(),
              ": reset has shape ", call.reset.sym_sizes(), " but must broadcast to the result's, ",
              shape);
}

void check_initial(const ScanCall& call, const ScanOutput& output) {
  const at::Tensor& initial = call.initial();
  TORCH_CHECK_TYPE(c10::canCast(initial.scalar_type(), output.type), call.name(), ": initial is ",
                   dtype_name(initial.scalar_type()), " but must be ",
                   is_integral(output.type) ? "an integer" : "real", ", as the result is ",
                   dtype_name(output.type));
  const int64_t dims = output.shape.size(), axis = scan_axis(call, dims);
  c10::SymDimVector per_line = output.shape, per_segment = output.shape;
  if (dims > 0) {
    per_line.erase(per_line.begin() + axis);
    per_segment[axis] = call.offsets.defined() ? call.offsets.sym_size(0) - 1 : 1;
  }
  const c10::SymIntArrayRef wanted = initial.dim() < dims ? per_line : per_segment;
  TORCH_CHECK(at::is_expandable_to(initial.sym_sizes(), wanted), call.name(),
              ": initial has shape ", initial.sym_sizes(), " but must broadcast to ",
              c10::SymIntArrayRef(per_line), ", or to ", c10::SymIntArrayRef(per_segment),
              " for one state per segment");
}

}  // namespace

at::ScalarType accumulating_type(const ScanCall& call) {
  const at::ScalarType given = call.tensors[0].scalar_type();
  const at::ScalarType type = call.dtype.value_or(is_integral(given) ? at::kLong : given);
  TORCH_CHECK_TYPE(type != at::kBool, call.name(), ": the result cannot be bool");
  return type;
}

at::ScalarType promoted_type(const ScanCall& call, const ScanMask& promoted) {
  at::ScalarType type;
  try {
    at::native::ResultTypeState state;
    for (int i = 0; i < kScanTensors; ++i) {
      if (!promoted[i] || !call.tensors[i].defined()) continue;
      state = at::native::update_result_type_state(call.tensors[i], state);
    }
    type = at::native::result_type(state);
  } catch (const c10::Error&) {
    TORCH_CHECK_TYPE(false, call.name(), ": torch does not promote uint16, uint32 or uint64 with",
                     " these dtypes; convert that operand to floating point");
  }
  TORCH_CHECK_TYPE(!is_integral(type), call.name(), ": ", tensor_name(call, 1), " or ",
                   tensor_name(call, 0), " must be floating point or complex, but together they",
                   " are ", dtype_name(type));
  return type;
}

at::ScalarType state_type(at::ScalarType result) {
  return is_integral(result) ? result : c10::promoteTypes(result, at::kDouble);
}

int64_t scan_axis(const ScanCall& call, int64_t dims) {
  const int64_t dim = call.dim.guard_int(__FILE__, __LINE__), limit = std::max<int64_t>(dims, 1);
  TORCH_CHECK_INDEX(-limit <= dim && dim < limit, call.name(), ": dim must be from ", -limit,
                    " to ", limit - 1, ", not ", dim);
  return dim < 0 ? dim + limit : dim;
}

ScanOutput check_scan(const ScanCall& call) {
  const c10::Device device = check_devices(call);
  ScanOutput output{check_shapes(call), check_types(call), device};
  // The values' shape does not depend on dim, so a dim that comes from a tensor can be traced.
  if (call.dim.maybe_as_int()) scan_axis(call, output.shape.size());
  if (call.offsets.defined()) check_offsets(call.name(), call.offsets);
  if (call.reset.defined()) check_reset(call, output.shape);
  if (call.initial().defined()) check_initial(call, output);
  return output;
}

c10::SymDimVector final_shape(const ScanCall& call, c10::SymIntArrayRef result) {
  c10::SymDimVector shape(result);
  if (shape.empty()) return shape;
  TORCH_CHECK(!call.offsets.defined() || call.offsets.sym_size(0).maybe_as_int() != 0, call.name(),
              ": offsets must start with 0, but has no elements");
  const auto axis = shape.begin() + scan_axis(call, shape.size());
  call.offsets.defined() ? void(*axis = call.offsets.sym_size(0) - 1) : void(shape.erase(axis));
  return shape;
}

at::Tensor aligned_state(const at::Tensor& state, int64_t dims, int64_t axis) {
  if (state.dim() == dims) return state;
  at::Tensor aligned = state;
  while (aligned.dim() < dims - 1) aligned = aligned.unsqueeze(0);
  return aligned.unsqueeze(axis);
}

}  // namespace torch_ext
