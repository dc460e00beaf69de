#include "ops/scan/derivatives.h"

#include <ATen/ops/where.h>

#include "ops/scan/checks.h"

namespace torch_ext {
namespace {

using at::Tensor;
using Form = ScanForm;

// Further scans along the same axis and segments as a call, in its direction or against it.
struct Scans {
  const ScanCall& call;

  Tensor with(ScanKind kind, Form form, ScanTensors tensors) const {
    return dispatch({kind, std::move(tensors), call.dim, form, call.reverse, call.offsets}).values;
  }
  Tensor against(ScanKind kind, Form form, ScanTensors tensors) const {
    return dispatch({kind, std::move(tensors), call.dim, form, !call.reverse, call.offsets}).values;
  }
};

Tensor conj(const Tensor& x) { return x.defined() ? x.conj() : x; }

Tensor plus(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}

Tensor times(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() ? a.mul(b) : Tensor();
}

// What `dtype=` made of x.
Tensor cast_like(const Tensor& x, const Tensor& result) { return x.to(result.scalar_type()); }

Tensor gather_along(const ScanCall& call, const Tensor& x, const Tensor& positions) {
  return x.gather(scan_axis(call, x.dim()), positions);
}

// The form whose scan the other way is the transpose of this one's.
Form adjoint(Form form) {
  return form == Form::Inclusive    ? Form::Transposed
         : form == Form::Transposed ? Form::Inclusive
                                    : Form::Exclusive;
}

// The form that shows what each gate multiplies.
Form gated(Form form) { return form == Form::Transposed ? Form::Transposed : Form::Exclusive; }

// The product of all the factors before each. It is kept in double precision, because later
// factors may bring a derivative back from where a narrower type would have lost it.
Tensor product_before(const ScanCall& call, const Tensor& x) {
  // Some other devices have no doubles.
  const at::ScalarType type = !x.is_cpu() && !x.is_cuda() ? x.scalar_type()
                              : x.is_complex()            ? at::kComplexDouble
                                                          : at::kDouble;
  return dispatch(
             {ScanKind::Product, {x}, call.dim, Form::Exclusive, call.reverse, call.offsets, type})
      .values;
}

// From the gradient of b, and for an exclusive scan that of the output, where each segment starts.
Tensor initial_gradient(const ScanCall& call, const Tensor& grad, const Tensor& grad_b) {
  const Tensor& initial = call.tensors[ScanCall::kInitial];
  const int64_t dims = grad.dim(), axis = scan_axis(call, dims);
  if (dims > 0 && grad.sym_size(axis).maybe_as_int() == 0) {
    return grad.new_zeros_symint(initial.sym_sizes());
  }
  Tensor starts, present;
  if (call.offsets.defined() && dims > 0) {
    const Tensor begins = call.offsets.slice(0, 0, -1), ends = call.offsets.slice(0, 1);
    present = ends.gt(begins);
    starts = (call.reverse ? ends.sub(1) : begins).mul(present);
    for (int64_t d = axis + 1; d < dims; ++d) present = present.unsqueeze(-1);
  }
  const auto at_starts = [&](const Tensor& x) {
    if (dims == 0) return x;
    const Tensor whole = x.expand_symint(grad.sym_sizes());
    return starts.defined() ? whole.index_select(axis, starts)
                            : whole.narrow(axis, call.reverse ? -1 : 0, 1);
  };
  Tensor gradient = at_starts(call.tensors[1]).conj().mul(at_starts(grad_b));
  if (call.form == Form::Exclusive) gradient = gradient.add(at_starts(grad));
  if (present.defined()) gradient = at::where(present, gradient, 0);
  return gradient.sum_to_size_symint(aligned_initial(initial, dims, axis).sym_sizes())
      .reshape_symint(initial.sym_sizes());
}

ScanTensors recurrence_backward(const ScanCall& call, const Tensor& grad, const ScanMask& wanted) {
  constexpr ScanKind kKind = ScanKind::Recurrence;
  const Scans scan{call};
  const Tensor b = conj(call.tensors[0]), a = conj(call.tensors[1]);
  const Tensor weight = conj(call.tensors[2]), initial = conj(call.tensors[3]);
  const Tensor weighted = weight.defined() ? grad.mul(weight) : grad;
  ScanTensors grads;
  grads[0] = scan.against(kKind, adjoint(call.form), {weighted, a});
  if (wanted[1]) {
    const Tensor after = call.form == Form::Transposed
                             ? scan.against(kKind, Form::Exclusive, {weighted, a})
                             : grads[0];
    grads[1] = scan.with(kKind, gated(call.form), {b, a, after, initial});
  }
  if (wanted[2]) grads[2] = scan.with(kKind, call.form, {b, a, grad, initial});
  if (wanted[3]) grads[3] = initial_gradient(call, weighted, grads[0]);
  return grads;
}

Tensor recurrence_tangent(const ScanCall& call, const Tensor& result, const ScanTensors& tangents) {
  constexpr ScanKind kKind = ScanKind::Recurrence;
  const Scans scan{call};
  const auto& [b, a, weight, initial] = call.tensors;
  const auto& [d_b, d_a, d_weight, d_initial] = tangents;
  // Makes a term as wide as the result, in shape and dtype, whichever tensors it was made of.
  const auto whole = [&](const Tensor& x) {
    const Tensor term = x.defined() ? cast_like(x, result) : result.new_zeros({});
    return term.expand_symint(result.sym_sizes());
  };
  Tensor terms = d_b, total;
  if (d_a.defined()) {
    const Tensor by_gate = scan.with(kKind, gated(call.form), {whole(b), a, d_a, initial});
    if (call.form == Form::Transposed) {
      total = scan.with(kKind, Form::Exclusive, {by_gate, a, weight});
    } else {
      terms = plus(terms, by_gate);
    }
  }
  if (terms.defined() || d_initial.defined()) {
    total = plus(total, scan.with(kKind, call.form, {whole(terms), a, weight, d_initial}));
  }
  if (d_weight.defined()) {
    total = plus(total, scan.with(kKind, call.form, {whole(b), a, d_weight, initial}));
  }
  return total;
}

}  // namespace

ScanNeeds needs_of(const ScanCall& call, const ScanMask& wanted) {
  switch (call.kind) {
    case ScanKind::Product:
      return {{true}, false};
    case ScanKind::LogSum:
    case ScanKind::SoftmaxSum:
      return {{true, true, true}, true};
    case ScanKind::RecordSum:
      return {{false, true}, false};
    case ScanKind::Recurrence:
      return {{wanted[1] || wanted[2], true, true, true}, false};
    default:
      return {{}, false};
  }
}

ScanTensors backward(const ScanCall& call, const ScanResult& result, const Tensor& grad,
                     const ScanMask& wanted) {
  const Scans scan{call};
  const auto& [first, second, third, initial] = call.tensors;
  switch (call.kind) {
    case ScanKind::Product: {
      const Tensor x = cast_like(first, grad);
      return {scan.against(ScanKind::Recurrence, adjoint(call.form),
                           {grad, x.conj(), product_before(call, x).conj()})};
    }
    case ScanKind::Maximum:
    case ScanKind::Minimum:
      return {scan.against(ScanKind::RecordSum, Form::Inclusive, {grad, result.positions})};
    case ScanKind::RecordSum:
      return {gather_along(call, grad, second)};
    case ScanKind::LogSum:
      return {scan.against(ScanKind::SoftmaxSum, call.form,
                           {grad, result.values.conj(), cast_like(first, grad).conj()})};
    case ScanKind::SoftmaxSum: {
      const Tensor grad_g = scan.against(ScanKind::SoftmaxSum, call.form,
                                         {grad, third.conj().neg(), second.conj().neg()});
      return {grad_g, grad_g.mul(first.conj()).neg(), grad.mul(result.values.conj())};
    }
    case ScanKind::Recurrence:
      return recurrence_backward(call, grad, wanted);
    default:
      return {scan.against(ScanKind::Sum, call.form, {grad})};
  }
}

Tensor tangent(const ScanCall& call, const ScanResult& result, const ScanTensors& tangents) {
  const Scans scan{call};
  const Tensor& y = result.values;
  const auto& [first, second, third, initial] = call.tensors;
  switch (call.kind) {
    case ScanKind::Product: {
      const Tensor x = cast_like(first, y);
      const Tensor terms = product_before(call, x).mul(cast_like(tangents[0], y));
      return scan.with(ScanKind::Recurrence, call.form, {terms, x});
    }
    case ScanKind::Maximum:
    case ScanKind::Minimum:
      return gather_along(call, tangents[0], result.positions);
    case ScanKind::RecordSum:
      return scan.with(call.kind, call.form, {tangents[0], second});
    case ScanKind::LogSum:
      return scan.with(ScanKind::SoftmaxSum, call.form,
                       {cast_like(tangents[0], y), cast_like(first, y).neg(), y.neg()});
    case ScanKind::SoftmaxSum: {
      const Tensor terms =
          plus(tangents[0], tangents[1].defined() ? first.mul(tangents[1]).neg() : Tensor());
      return plus(terms.defined() ? scan.with(call.kind, call.form, {terms, second, third}) : terms,
                  times(y, tangents[2]));
    }
    case ScanKind::Recurrence:
      return recurrence_tangent(call, y, tangents);
    default:
      return scan.with(ScanKind::Sum, call.form, {cast_like(tangents[0], y)});
  }
}

}  // namespace torch_ext
