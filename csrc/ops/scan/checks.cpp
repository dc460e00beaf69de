#include "ops/scan/checks.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include "ops/operands.h"

namespace torch_ext {
namespace {

bool is_integral(at::ScalarType type) { return c10::isIntegralType(type, /*includeBool=*/true); }

const char* tensor_name(const ScanCall& call, int index) {
  constexpr const char* kNames[] = {"b", "a", "weight", "initial"};
  return call.kind == ScanKind::Recurrence ? kNames[index] : "x";
}

c10::Device check_devices(const ScanCall& call) {
  const char* op = call.name();
  int lead = 0;
  for (int i = 0; i < ScanCall::kTensors; ++i) {
    const at::Tensor& tensor = call.tensors[i];
    if (!tensor.defined()) continue;
    check_strided(op, tensor_name(call, i), tensor);
    if (is_host_scalar(tensor)) continue;
    if (is_host_scalar(call.tensors[lead])) lead = i;
    check_same_device(op, tensor_name(call, i), tensor, tensor_name(call, lead),
                      call.tensors[lead]);
  }
  if (call.offsets.defined()) {
    check_strided(op, "offsets", call.offsets);
    check_same_device(op, "offsets", call.offsets, tensor_name(call, lead), call.tensors[lead]);
  }
  return call.tensors[lead].device();
}

at::ScalarType promoted_type(const ScanCall& call) {
  try {
    at::native::ResultTypeState state;
    for (int i = 0; i < ScanCall::kTensors; ++i) {
      const bool is_weight = call.kind == ScanKind::Recurrence && i == 2;  // It may be wider.
      if (!call.tensors[i].defined() || is_weight) continue;
      state = at::native::update_result_type_state(call.tensors[i], state);
    }
    return at::native::result_type(state);
  } catch (const c10::Error&) {
    TORCH_CHECK_TYPE(false, call.name(), ": torch does not promote uint16, uint32 or uint64 with",
                     " these dtypes; convert that operand to floating point");
  }
}

at::ScalarType check_types(const ScanCall& call) {
  const char* op = call.name();
  for (const at::Tensor& tensor : call.tensors) {
    if (tensor.defined()) kernel_dtype(op, tensor.scalar_type());
  }
  const at::ScalarType given = call.tensors[0].scalar_type();
  at::ScalarType type = call.dtype.value_or(given);
  switch (call.kind) {
    case ScanKind::Sum:
    case ScanKind::Product:
      if (!call.dtype && is_integral(type)) type = at::kLong;
      TORCH_CHECK_TYPE(type != at::kBool, op, ": the result cannot be bool");
      break;
    case ScanKind::Maximum:
    case ScanKind::Minimum:
      TORCH_CHECK_TYPE(!c10::isComplexType(type), op, ": ", dtype_name(type), " has no order");
      break;
    case ScanKind::RecordSum:
      TORCH_CHECK_TYPE(c10::isFloatingType(type), op, ": a gradient cannot be ", dtype_name(type));
      break;
    case ScanKind::LogSum:
      TORCH_CHECK_TYPE(!is_integral(type), op, ": the result cannot be ", dtype_name(type),
                       "; pass dtype=torch.float32");
      break;
    default: {
      type = promoted_type(call);
      TORCH_CHECK_TYPE(!is_integral(type), op, ": a or b must be floating point or complex, but",
                       " together they are ", dtype_name(type));
    }
  }
  kernel_dtype(op, type);
  if (c10::isComplexType(given) && !c10::isComplexType(type)) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  return type;
}

c10::SymDimVector check_shapes(const ScanCall& call) {
  c10::SymDimVector shape(call.tensors[0].sym_sizes());
  for (int i = 1; i < ScanCall::kInitial; ++i) {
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

void check_offsets(const char* op, const at::Tensor& offsets) {
  const at::ScalarType type = offsets.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op,
                   ": offsets must be int32 or int64, not ", dtype_name(type));
  TORCH_CHECK(offsets.dim() == 1, op, ": offsets must have one dimension, not shape ",
              offsets.sym_sizes());
}

void check_initial(const ScanCall& call, c10::SymDimVector shape) {
  const at::Tensor& initial = call.tensors[ScanCall::kInitial];
  const int64_t dims = shape.size(), axis = scan_axis(call, dims);
  c10::SymDimVector shared = shape;
  if (dims > 0) {
    shape[axis] = call.offsets.defined() ? call.offsets.sym_size(0) - 1 : 1;
    shared.erase(shared.begin() + axis);
  }
  const c10::SymDimVector& wanted = initial.dim() < dims ? shared : shape;
  TORCH_CHECK(at::is_expandable_to(initial.sym_sizes(), c10::SymIntArrayRef(wanted)), call.name(),
              ": initial has shape ", initial.sym_sizes(), " but must broadcast to ",
              c10::SymIntArrayRef(shared), ", or to ", c10::SymIntArrayRef(shape),
              " for one state per segment");
}

template <typename T>
void check_offset_values(const char* op, const T* offsets, int64_t count, int64_t length) {
  TORCH_CHECK(offsets[0] == 0 && offsets[count - 1] == length, op, ": offsets must run from 0 to ",
              length, ", the length of the scanned axis, but run from ", offsets[0], " to ",
              offsets[count - 1]);
  const int64_t i = std::is_sorted_until(offsets, offsets + count) - offsets;
  TORCH_CHECK(i == count, op, ": offsets must not decrease, but offsets[", i - 1, "] is ",
              offsets[i - 1], " and offsets[", i, "] is ", offsets[i]);
}

}  // namespace

int64_t scan_axis(const ScanCall& call, int64_t dims) {
  const int64_t dim = call.dim.guard_int(__FILE__, __LINE__), limit = std::max<int64_t>(dims, 1);
  TORCH_CHECK_INDEX(-limit <= dim && dim < limit, call.name(), ": dim must be from ", -limit,
                    " to ", limit - 1, ", not ", dim);
  return dim < 0 ? dim + limit : dim;
}

ScanOutput check_scan(const ScanCall& call) {
  const c10::Device device = check_devices(call);
  ScanOutput output{check_shapes(call), check_types(call), device};
  // The result's shape does not depend on dim, so a dim that comes from a tensor can be traced.
  if (call.dim.maybe_as_int()) scan_axis(call, output.shape.size());
  if (call.offsets.defined()) check_offsets(call.name(), call.offsets);
  if (call.tensors[ScanCall::kInitial].defined()) check_initial(call, output.shape);
  return output;
}

at::Tensor aligned_initial(const at::Tensor& initial, int64_t dims, int64_t axis) {
  if (initial.dim() == dims) return initial;
  at::Tensor aligned = initial;
  while (aligned.dim() < dims - 1) aligned = aligned.unsqueeze(0);
  return aligned.unsqueeze(axis);
}

void check_offset_values(const char* op, const at::Tensor& offsets, int64_t length) {
  if (offsets.scalar_type() == at::kInt) {
    check_offset_values(op, offsets.const_data_ptr<int32_t>(), offsets.numel(), length);
  } else {
    check_offset_values(op, offsets.const_data_ptr<int64_t>(), offsets.numel(), length);
  }
}

}  // namespace torch_ext
