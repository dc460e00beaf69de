// From a scan's tensors to its plan, for every device.

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include "ops/offsets.h"
#include "ops/operands.h"
#include "ops/scan/shared/checks.h"
#include "ops/scan/shared/layers.h"
#include "plan/device_kernel.h"
#include "plan/scan.h"

namespace torch_ext {
namespace {

using Kernel = DeviceKernel<ScanPlan>;

// A tensor's stride along dimension d of a result that it is broadcast to.
int64_t broadcast_stride(const at::Tensor& tensor, int64_t d, int64_t dims) {
  d -= dims - tensor.dim();
  return d < 0 || tensor.size(d) == 1 ? 0 : tensor.stride(d);
}

// Calls visit(name, tensor) for each tensor that the call reads.
template <typename Call, typename Visit>
void for_each_input(Call& call, Visit visit) {
  for (int i = 0; i < kScanTensors; ++i) {
    if (!call.tensors[i].defined()) continue;
    visit(i == kInitialState ? "initial" : call.op->signature.operands[i].c_str(), call.tensors[i]);
  }
  if (call.offsets.defined()) visit("offsets", call.offsets);
  if (call.reset.defined()) visit("reset", call.reset);
}

ScanResult compute_on_cpu(ScanCall call, c10::Device device) {
  for_each_input(call, [](const char*, at::Tensor& tensor) { tensor = tensor.cpu(); });
  ScanResult result = compute(call);
  for (at::Tensor* tensor : {&result.values, &result.positions, &result.final}) {
    if (tensor->defined()) *tensor = tensor->to(device);
  }
  return result;
}

// Kernels write the final state of each segment that has elements. The others keep their first.
at::Tensor new_final_state(const ScanCall& call, const ScanOutput& output) {
  const at::Tensor final =
      new_output(final_shape(call, output.shape), state_type(output.type), output.device);
  const int64_t dims = output.shape.size(), axis = scan_axis(call, dims);
  if (final.is_meta() || dims == 0 || (!call.offsets.defined() && output.shape[axis] != 0)) {
    return final;
  }
  if (!call.initial().defined()) return final.fill_(*call.op->signature.empty_state);
  aligned_state(final, dims, axis).copy_(aligned_state(call.initial(), dims, axis));
  return final;
}

bool needs_gradient(const at::Tensor& tensor) {
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

}  // namespace

void run_scan_kernel(const char* op, ScanKind kind, const ScanCall& call,
                     const ScanResult& result) {
  const at::Tensor& output = result.values;
  const c10::Device device = output.device();
  const int64_t dims = output.dim(), axis = scan_axis(call, dims);

  ScanPlan plan;
  plan.function = {kind, kernel_dtype(op, output.scalar_type()), call.tensors[2].defined(),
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

  at::Tensor views[ScanPlan::kRoles];  // Those that are made here.
  const at::Tensor* tensors[ScanPlan::kRoles] = {};
  const auto add = [&](int role, const at::Tensor& given) {
    if (!given.defined()) return;
    const bool is_state = role == ScanPlan::kInitial || role == ScanPlan::kFinal;
    if (given.device() != device) {
      views[role] = at::scalar_tensor(given.item(), given.options().device(device));
    } else if (is_state && given.dim() > 0) {
      views[role] = aligned_state(given, dims, axis);
    }
    const at::Tensor& tensor = *(tensors[role] = views[role].defined() ? &views[role] : &given);
    // An input that shares its memory copy-on-write must not be made to copy it.
    const bool written = role <= ScanPlan::kFinal;
    plan.operand[role] = {
        written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()),
        kernel_dtype(op, tensor.scalar_type()),
        dims == 0 ? 0 : broadcast_stride(tensor, axis, dims)};
  };
  add(ScanPlan::kOutput, output);
  add(ScanPlan::kPositions, result.positions);
  add(ScanPlan::kFinal, result.final);
  add(ScanPlan::kInitial, call.initial());
  add(ScanPlan::kReset, call.reset);
  for (int i = 0; i < kInitialState; ++i) add(ScanPlan::kInput + i, call.tensors[i]);

  for (int64_t d = dims - 1; d >= 0; --d) {
    if (d == axis) continue;
    decltype(plan.lines)::Dim dim{output.size(d), {}};
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (tensors[role]) dim.stride[role] = broadcast_stride(*tensors[role], d, dims);
    }
    plan.lines.add(dim);
  }
  plan.lines.simplify();
  Kernel::run(plan, device);
}

ScanResult compute(const ScanCall& call) {
  const ScanOutput output = check_scan(call);
  const auto& [shape, type, device] = output;
  if (!device.is_meta() && Kernel::falls_back_to_cpu(device)) return compute_on_cpu(call, device);
  ScanResult result{new_output(shape, type, device)};
  if (call.op->signature.returns_positions) result.positions = new_output(shape, at::kLong, device);
  if (call.returns_final) result.final = new_final_state(call, output);
  if (!device.is_meta()) run_scan_kernel(call.name(), call.op->signature.kind, call, result);
  return result;
}

ScanResult compute_into(ScanCall call, const at::Tensor& out) {
  const char* op = call.name();
  bool is_differentiated = needs_gradient(out), is_plain = is_plain_memory(out);
  for_each_input(call, [&](const char*, const at::Tensor& tensor) {
    is_differentiated |= needs_gradient(tensor);
    is_plain &= is_plain_memory(tensor);
  });
  TORCH_CHECK(!is_differentiated, op,
              ": out= does not support automatic differentiation, but an argument requires grad");
  call.dtype = call.dtype.value_or(out.scalar_type());
  TORCH_CHECK(call.dtype == out.scalar_type(), op, ": dtype is ", dtype_name(*call.dtype),
              " but out is ", dtype_name(out.scalar_type()));
  const ScanOutput output = check_scan(call);
  TORCH_CHECK(out.device() == output.device, op, ": out is on ", out.device(), " but ",
              call.op->signature.operands[0], " is on ", output.device);
  prepare_out(op, out, output.shape);

  // A kernel can write over its first operand, and over nothing else that it reads.
  bool needs_temporary = !is_plain || Kernel::falls_back_to_cpu(output.device);
  for_each_input(call, [&](const char* name, const at::Tensor& tensor) {
    const Overlap overlap = is_plain ? overlap_of(out, tensor) : Overlap::None;
    const bool is_first = &tensor == &call.tensors[0];
    TORCH_CHECK(overlap == Overlap::None || &tensor != &call.offsets, op,
                ": out overlaps offsets; clone one of them");
    TORCH_CHECK(overlap != Overlap::Partial || !is_first, op, ": out partly overlaps ", name,
                "; pass ", name, " itself to work in place, or clone one of them");
    needs_temporary |= overlap != Overlap::None && !is_first;
  });
  if (needs_temporary) {
    const ScanResult result = dispatch(call);
    return {out.copy_(result.values), {}, result.final};
  }
  const ScanResult result{
      out, {}, call.returns_final ? new_final_state(call, output) : at::Tensor()};
  out.unsafeGetTensorImpl()->bump_version();
  run_scan_kernel(op, call.op->signature.kind, call, result);
  return result;
}

}  // namespace torch_ext
