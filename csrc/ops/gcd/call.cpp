#include "ops/gcd/call.h"

#include <stdexcept>

#include "ops/gcd/shape.h"
#include "ops/operands.h"
#include "plan/device_kernel.h"

namespace torch_ext::gcd {

using at::Tensor;

Call::Call(bool lcm, const Tensor& a, Second b, std::optional<at::ScalarType> dtype)
    : lcm_(lcm), op_(lcm ? "lcm" : "gcd"), a_(a), b_(b), device_(at::kCPU) {
  check_strided(op_, "a", a);
  device_ = a.device();
  if (b.tensor) check_strided(op_, "b", *b.tensor);
  types_ = types_of(op_, a, b, dtype);
  if (b.tensor && is_host_scalar(a)) {
    device_ = b.tensor->device();
  } else if (b.tensor && !is_host_scalar(*b.tensor)) {
    check_same_device(op_, "a", a, "b", *b.tensor);
  }
  shape_ =
      broadcast_shape(op_, a.sym_sizes(), b.tensor ? b.tensor->sym_sizes() : c10::SymIntArrayRef{});
}

Tensor Call::result() const {
  if (!device_.is_meta() && DeviceKernel<GcdPlan>::falls_back_to_cpu(device_)) {
    const Tensor a = a_.cpu(), b = b_.tensor ? b_.tensor->cpu() : Tensor();
    return Call(lcm_, a, b_.tensor ? Second(b) : b_, types_.result).result().to(device_);
  }
  std::optional<at::SymDimVector> strides;
  if (shape_.size() > 1) {
    strides = strides_like(a_, shape_);
    if (!strides && b_.tensor) strides = strides_like(*b_.tensor, shape_);
  }
  Tensor result = strides
                      ? new_output(shape_, types_.result, device_, c10::SymIntArrayRef(*strides))
                      : new_output(shape_, types_.result, device_);
  if (!device_.is_meta()) launch(result, "pass dtype=");
  return result;
}

bool Call::write(const Tensor& out) const {
  TORCH_CHECK(out.device() == device_ || (shape_.empty() && device_.is_cpu()), op_, ": out is on ",
              out.device(), " but the operands are on ", device_);
  prepare_out(op_, out, shape_);
  if (out.device() != device_ || !is_plain_memory(out) ||
      DeviceKernel<GcdPlan>::falls_back_to_cpu(device_)) {
    return false;
  }
  for (const Tensor* input : {&a_, b_.tensor}) {
    if (input == nullptr) continue;
    if (!is_plain_memory(*input)) return false;
    TORCH_CHECK(overlap_of(out, *input) != Overlap::Partial, op_,
                ": out partly overlaps an input; clone the input first");
  }
  out.unsafeGetTensorImpl()->bump_version();
  launch(out, "pass an out of ");
  return true;
}

void Call::launch(const Tensor& out, const char* way_to_widen) const {
  if (out.numel() == 0) return;
  try {
    DeviceKernel<GcdPlan>::run(plan_for(out), device_);
  } catch (const std::overflow_error&) {
    const at::ScalarType type = types_.result;
    const std::string cause = c10::str(op_, ": result does not fit ", dtype_name(type));
    if (type == at::kUInt64) throw std::overflow_error(cause + ", the widest dtype");
    const char* wider = type == at::kLong ? "torch.uint64" : "torch.int64";
    throw std::overflow_error(c10::str(cause, "; ", way_to_widen, wider));
  }
}

GcdPlan Call::plan_for(const Tensor& out) const {
  const Tensor* tensors[GcdPlan::kRoles] = {&out, &a_, b_.tensor};
  // A scalar on the host travels to another device as the constant.
  if (a_.device() != device_) std::swap(tensors[GcdPlan::kA], tensors[GcdPlan::kB]);
  GcdPlan plan;
  plan.lcm = lcm_;
  plan.limit = lcm_ ? largest_value(types_.result) : types_.gcd_limit;
  if (const Tensor* second = tensors[GcdPlan::kB]; !second || second->device() != device_) {
    plan.constant = magnitude_of_number(second ? second->item() : *b_.number);
    plan.operand[GcdPlan::kB].dtype =
        kernel_dtype(op_, second ? second->scalar_type() : types_.second);
    tensors[GcdPlan::kB] = nullptr;
  }
  for (int role = 0; role < GcdPlan::kRoles; ++role) {
    if (const Tensor* tensor = tensors[role]) {
      // An input that shares its memory copy-on-write must not be made to copy it.
      plan.operand[role] = {role == GcdPlan::kOutput ? out.mutable_data_ptr()
                                                     : const_cast<void*>(tensor->const_data_ptr()),
                            kernel_dtype(op_, tensor->scalar_type())};
    }
    plan.wide |= size_of(plan.operand[role].dtype) == 8 && (lcm_ || role != GcdPlan::kOutput);
  }
  for (int64_t back = 1; back <= out.dim(); ++back) {
    Layout<GcdPlan::kRoles>::Dim dim{out.size(-back), {}};
    for (int role = 0; role < GcdPlan::kRoles; ++role) {
      const Tensor* tensor = tensors[role];
      if (tensor && back <= tensor->dim() && tensor->size(-back) != 1) {
        dim.stride[role] = tensor->stride(-back);
      }
    }
    plan.layout.add(dim);
  }
  plan.layout.simplify();
  return plan;
}

}  // namespace torch_ext::gcd
