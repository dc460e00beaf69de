// From a scan's tensors to its plan, for every device.

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include "ops/operands.h"
#include "ops/scan/checks.h"
#include "plan/device_kernel.h"
#include "plan/scan.h"

namespace torch_ext {
namespace {

using Kernel = DeviceKernel<ScanPlan>;

// Its stride along dimension d of a result that it is broadcast to.
int64_t broadcast_stride(const at::Tensor& tensor, int64_t d, int64_t dims) {
  d -= dims - tensor.dim();
  return d < 0 || tensor.size(d) == 1 ? 0 : tensor.stride(d);
}

// Fills in `result`, whose tensors are on a device that has a kernel.
void launch(const ScanCall& call, const ScanResult& result) {
  const char* op = call.name();
  const at::Tensor& output = result.values;
  const c10::Device device = output.device();
  const int64_t dims = output.dim(), axis = scan_axis(call, dims);

  ScanPlan plan;
  plan.function = {call.kind, kernel_dtype(op, output.scalar_type()), call.tensors[2].defined(),
                   call.form == ScanForm::Transposed};
  plan.exclusive = call.form != ScanForm::Inclusive;
  plan.reverse = call.reverse;
  plan.length = dims == 0 ? 1 : output.size(axis);

  at::Tensor offsets;
  if (call.offsets.defined()) {
    offsets = call.offsets.contiguous();
    TORCH_CHECK(offsets.numel() > (plan.length > 0), op, ": offsets must run from 0 to ",
                plan.length, ", the length of the scanned axis, but has only ", offsets.numel(),
                " elements");
    if (device.is_cpu()) check_offset_values(op, offsets, plan.length);
    plan.offsets = offsets.const_data_ptr();
    plan.offsets_dtype = kernel_dtype(op, offsets.scalar_type());
    plan.segments = offsets.numel() - 1;
  }
  if (output.numel() == 0) return;

  const auto& [first, second, third, initial] = call.tensors;
  at::Tensor tensors[ScanPlan::kRoles] = {
      output,
      result.positions,
      {},
      initial.defined() && initial.dim() > 0 ? aligned_initial(initial, dims, axis) : initial,
      {},
      first,
      second,
      third};
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    at::Tensor& tensor = tensors[role];
    if (!tensor.defined()) continue;
    if (tensor.device() != device) {
      tensor = at::scalar_tensor(tensor.item(), tensor.options().device(device));
    }
    const bool written = role == ScanPlan::kOutput || role == ScanPlan::kPositions;
    plan.operand[role] = {
        written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()),
        kernel_dtype(op, tensor.scalar_type()),
        dims == 0 ? 0 : broadcast_stride(tensor, axis, dims)};
  }
  for (int64_t d = dims - 1; d >= 0; --d) {
    if (d == axis) continue;
    decltype(plan.lines)::Dim dim{output.size(d), {}};
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (tensors[role].defined()) dim.stride[role] = broadcast_stride(tensors[role], d, dims);
    }
    plan.lines.add(dim);
  }
  plan.lines.simplify();
  Kernel::run(plan, device);
}

ScanResult compute_on_cpu(ScanCall call, c10::Device device) {
  for (at::Tensor& tensor : call.tensors) {
    if (tensor.defined()) tensor = tensor.cpu();
  }
  if (call.offsets.defined()) call.offsets = call.offsets.cpu();
  const auto [values, positions] = compute(call);
  return {values.to(device), positions.defined() ? positions.to(device) : positions};
}

bool needs_gradient(const at::Tensor& tensor) {
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

// Writes the first of each row of offsets, and tells whether the last are valid. Torch's ops would
// take longer than a small scan does.
template <typename T>
bool finish_rows(const at::Tensor& offsets) {
  const int64_t width = offsets.size(-1);
  bool valid = true;
  for (T *row = offsets.mutable_data_ptr<T>(), *end = row + offsets.numel(); row < end;
       row += width) {
    row[0] = 0;
    valid &= row[width - 1] >= 0;
  }
  return valid;
}

// The kernel leaves -1 from the first bad length on.
void finish_offsets(const at::Tensor& lengths, const at::Tensor& offsets) {
  if (offsets.numel() == 0) return;
  if (!offsets.is_cpu()) {
    offsets.select(-1, 0).zero_();
    const at::Tensor totals = offsets.select(-1, -1);
    return at::_assert_async((totals.dim() == 0 ? totals : totals.min()).ge(0),
                             "lengths_to_offsets: a length is negative, or the total overflows");
  }
  const bool is_int32 = offsets.scalar_type() == at::kInt;
  if (is_int32 ? finish_rows<int32_t>(offsets) : finish_rows<int64_t>(offsets)) return;
  const auto shortest = lengths.min().item<int64_t>();
  TORCH_CHECK(shortest >= 0, "lengths_to_offsets: lengths must not be negative, but one is ",
              shortest);
  throw std::overflow_error(c10::str("lengths_to_offsets: the total does not fit ",
                                     dtype_name(lengths.scalar_type()),
                                     is_int32 ? "; pass lengths.long()" : ""));
}

}  // namespace

ScanResult compute(const ScanCall& call) {
  const auto [shape, type, device] = check_scan(call);
  if (!device.is_meta() && Kernel::falls_back_to_cpu(device)) return compute_on_cpu(call, device);
  ScanResult result{new_output(shape, type, device)};
  if (call.kind == ScanKind::Maximum || call.kind == ScanKind::Minimum) {
    result.positions = new_output(shape, at::kLong, device);
  }
  if (!device.is_meta()) launch(call, result);
  return result;
}

void compute_into(const ScanCall& given, const at::Tensor& out) {
  const char* op = given.name();
  const at::Tensor& x = given.tensors[0];
  TORCH_CHECK(!needs_gradient(x) && !needs_gradient(out), op,
              ": out= does not support automatic differentiation, but an argument requires grad");
  ScanCall call = given;
  call.dtype = given.dtype.value_or(out.scalar_type());
  TORCH_CHECK(call.dtype == out.scalar_type(), op, ": dtype is ", dtype_name(*call.dtype),
              " but out is ", dtype_name(out.scalar_type()));
  check_same_device(op, "out", out, "x", x);
  prepare_out(op, out, check_scan(call).shape);

  const at::Tensor& offsets = call.offsets;
  if (!is_plain_memory(x) || !is_plain_memory(out) ||
      (offsets.defined() && !is_plain_memory(offsets)) || Kernel::falls_back_to_cpu(x.device())) {
    out.copy_(dispatch(call).values);
    return;
  }
  TORCH_CHECK(overlap_of(out, x) != Overlap::Partial, op,
              ": out partly overlaps x; pass x itself to work in place, or clone one of them");
  TORCH_CHECK(!offsets.defined() || overlap_of(out, offsets) == Overlap::None, op,
              ": out overlaps offsets; clone one of them");
  out.unsafeGetTensorImpl()->bump_version();
  launch(call, {out});
}

at::Tensor compute_offsets(const at::Tensor& lengths) {
  const char* op = "lengths_to_offsets";
  const at::ScalarType type = lengths.scalar_type();
  const c10::Device device = lengths.device();
  check_strided(op, "lengths", lengths);
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op,
                   ": lengths must be int32 or int64, not ", dtype_name(type));
  TORCH_CHECK(lengths.dim() > 0, op, ": lengths must have at least one dimension");
  if (!device.is_meta() && Kernel::falls_back_to_cpu(device)) {
    return compute_offsets(lengths.cpu()).to(device);
  }
  c10::SymDimVector shape(lengths.sym_sizes());
  shape.back() += 1;
  at::Tensor offsets = new_output(shape, type, device);
  if (device.is_meta()) return offsets;
  launch({ScanKind::CheckedSum, {lengths}, -1}, {offsets.slice(-1, 1)});
  finish_offsets(lengths, offsets);
  return offsets;
}

}  // namespace torch_ext
