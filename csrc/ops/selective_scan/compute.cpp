// From checked tensors to a plan, and so to the device's kernel.

#include "ops/offsets.h"
#include "ops/operands.h"
#include "ops/selective_scan/call.h"
#include "plan/device_kernel.h"
#include "plan/selective_scan.h"

namespace torch_ext::selective {
namespace {

using Operand = SelectiveScanPlan::Operand;
using Stride = int64_t Operand::*;
constexpr Stride kRow = &Operand::row, kStep = &Operand::step, kHead = &Operand::head;
constexpr Stride kWidth = &Operand::width, kState = &Operand::state;

// `axes` names the tensor's dimensions. It may lack the last of them.
Operand operand(const at::Tensor& tensor, std::initializer_list<Stride> axes) {
  if (!tensor.defined()) return {};
  Operand result{const_cast<void*>(tensor.const_data_ptr()),
                 kernel_dtype(kName, tensor.scalar_type())};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) result.*axes.begin()[dim] = tensor.stride(dim);
  return result;
}

Operand like_x(const at::Tensor& tensor) { return operand(tensor, {kRow, kStep, kHead, kWidth}); }
Operand like_B(const at::Tensor& tensor) { return operand(tensor, {kRow, kStep, kHead, kState}); }
Operand like_h(const at::Tensor& tensor) {
  if (tensor.defined() && tensor.dim() == 4) return operand(tensor, {kRow, kHead, kWidth, kState});
  return operand(tensor, {kRow, kStep, kHead, kWidth, kState});
}

SelectiveScanPlan plan_of(const Arguments& in, at::ScalarType state_type) {
  SelectiveScanPlan plan;
  plan.batch = in[kX].size(0);
  plan.length = in[kX].size(1);
  plan.heads = in[kX].size(2);
  plan.width = in[kX].size(3);
  plan.groups = in[kB].size(2);
  plan.states = in[kB].size(3);
  plan.state_dtype = kernel_dtype(kName, state_type);
  plan.decay_per_state = in[kA].dim() == 2;
  plan.x = like_x(in[kX]);
  plan.dt = like_x(in[kDt]);
  plan.A = operand(in[kA], {kHead, kState});
  plan.B = like_B(in[kB]);
  plan.C = like_B(in[kC]);
  plan.D = operand(in[kD], {kHead, kWidth});
  plan.initial = like_h(in[kInitial]);
  if (in[kReset].defined()) plan.reset = like_x(in[kReset].expand({plan.batch, plan.length}));
  if (in[kOffsets].defined()) {
    plan.offsets = in[kOffsets].const_data_ptr<int64_t>();
    plan.segments = in[kOffsets].size(0) - 1;
  }
  return plan;
}

bool has_columns(const at::Tensor& x) { return x.size(0) * x.size(2) * x.size(3) > 0; }

// Sums over `dim` by halves, in place. Unlike Tensor.sum, the order is fixed.
at::Tensor sum_in_order(const at::Tensor& terms, int64_t dim) {
  if (terms.size(dim) == 0) return terms.sum(dim);
  for (int64_t count = terms.size(dim); count > 1; count -= count / 2) {
    terms.narrow(dim, 0, count / 2).add_(terms.narrow(dim, count - count / 2, count / 2));
  }
  return terms.select(dim, 0);
}

void fill_gradients(const Arguments& in, const Shapes& shapes, const Tensors& grads) {
  const at::Tensor& x = in[kX];
  const auto options = x.options().dtype(shapes.state_type);
  // The kernel's results have the state's dtype. Those of A and D have one entry for each row.
  std::array<at::Tensor, kDifferentiable> sums;
  for (const Argument i : {kDt, kB, kC, kInitial}) {
    if (!in[i].defined()) continue;
    const bool is_of_state_type = grads[i].scalar_type() == shapes.state_type;
    sums[i] = is_of_state_type ? grads[i] : x.new_empty(in[i].sizes(), options);
    if (i != kDt || !has_columns(x)) sums[i].zero_();
  }
  at::DimVector rows_of_A(in[kA].sizes());
  rows_of_A.insert(rows_of_A.begin(), x.size(0));
  sums[kA] = x.new_zeros(rows_of_A, options);
  if (in[kD].defined()) sums[kD] = x.new_zeros({x.size(0), x.size(2), x.size(3)}, options);

  SelectiveScanBackwardPlan plan{plan_of(in, shapes.state_type)};
  plan.grad_y = like_x(in[kGradY]);
  plan.grad_final = like_h(in[kGradFinal]);
  plan.grad_x = like_x(grads[kX]);
  plan.grad_dt = like_x(sums[kDt]);
  plan.grad_B = like_B(sums[kB]);
  plan.grad_C = like_B(sums[kC]);
  plan.grad_A = operand(sums[kA], {kRow, kHead, kState});
  plan.grad_D = operand(sums[kD], {kRow, kHead, kWidth});
  plan.grad_initial = like_h(sums[kInitial]);
  if (has_columns(x)) DeviceKernel<SelectiveScanBackwardPlan>::run(plan, x.device());

  sums[kA] = sum_in_order(sums[kA], 0);
  if (in[kD].defined()) sums[kD] = sum_in_order(sums[kD], 0);
  if (in[kD].defined() && in[kD].dim() == 1) sums[kD] = sum_in_order(sums[kD], 1);
  for (int i = 0; i < kDifferentiable; ++i) {
    if (sums[i].defined() && !sums[i].is_same(grads[i])) grads[i].copy_(sums[i]);
  }
}

Tensors allocate(Results results, const Arguments& in, const Shapes& shapes) {
  const c10::Device device = in[kX].device();
  Tensors out{new_output(shapes.y, in[kX].scalar_type(), device)};
  if (results == Results::YAndFinal) {
    out.push_back(new_output(shapes.final, shapes.state_type, device));
  }
  for (int i = kDt; results == Results::Gradients && i < kDifferentiable; ++i) {
    out.push_back(in[i].defined() ? new_output(in[i].sym_sizes(), in[i].scalar_type(), device)
                                  : new_output({0}, shapes.state_type, device));
  }
  return out;
}

}  // namespace

Tensors compute(Results results, const Arguments& arguments) {
  const Shapes shapes = check(arguments);
  const c10::Device device = arguments[kX].device();
  if (device.is_meta()) return allocate(results, arguments, shapes);

  Arguments in = arguments;
  if (DeviceKernel<SelectiveScanPlan>::falls_back_to_cpu(device)) {
    for (at::Tensor& tensor : in) tensor = tensor.defined() ? tensor.cpu() : tensor;
    Tensors out = compute(results, in);
    for (at::Tensor& tensor : out) tensor = tensor.to(device);
    return out;
  }

  if (in[kOffsets].defined()) {
    in[kOffsets] = in[kOffsets].to(at::kLong).contiguous();
    if (device.is_cpu()) check_offset_values(kName, in[kOffsets], in[kX].size(1));
  }
  const Tensors out = allocate(results, in, shapes);
  if (results == Results::Gradients) {
    fill_gradients(in, shapes, out);
  } else if (has_columns(in[kX])) {
    SelectiveScanPlan plan = plan_of(in, shapes.state_type);
    plan.y = like_x(out[0]);
    if (results == Results::YAndFinal) plan.final = like_h(out[1]);
    DeviceKernel<SelectiveScanPlan>::run(plan, device);
  }
  return out;
}

}  // namespace torch_ext::selective
