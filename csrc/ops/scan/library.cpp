// The scans' schemas, and the translation between their arguments and a ScanCall.
// Exported programs hold these names and schemas, the private ones too: they may only grow.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>
#include <torch/library.h>

#include "ops/batch.h"
#include "ops/scan/call.h"

namespace torch_ext {
namespace {

using at::Tensor;
using c10::DispatchKeySet;
using c10::SymInt;
using MaybeTensor = const std::optional<Tensor>&;
using MaybeType = std::optional<at::ScalarType>;
using Pair = std::tuple<Tensor, Tensor>;

Tensor or_undefined(MaybeTensor tensor) { return tensor.value_or(Tensor()); }

std::optional<Tensor> or_none(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

ScanForm form_of(bool exclusive) { return exclusive ? ScanForm::Exclusive : ScanForm::Inclusive; }

// Each op's kernel, for any layer that takes a ScanCall.
template <ScanResult (*kLayer)(DispatchKeySet, const ScanCall&)>
struct Kernels {
  template <ScanKind kKind>
  static Tensor accumulate(DispatchKeySet keys, const Tensor& x, SymInt dim, bool exclusive,
                           bool reverse, MaybeTensor offsets, MaybeType dtype) {
    return kLayer(keys,
                  {kKind, {x}, dim, form_of(exclusive), reverse, or_undefined(offsets), dtype})
        .values;
  }

  template <ScanKind kKind>
  static Pair extremum(DispatchKeySet keys, const Tensor& x, SymInt dim, bool reverse,
                       MaybeTensor offsets) {
    auto [values, positions] =
        kLayer(keys, {kKind, {x}, dim, ScanForm::Inclusive, reverse, or_undefined(offsets)});
    return {std::move(values), std::move(positions)};
  }

  static Tensor recurrence(DispatchKeySet keys, const Tensor& a, const Tensor& b, SymInt dim,
                           MaybeTensor initial, MaybeTensor weight, int64_t form, bool reverse,
                           MaybeTensor offsets) {
    TORCH_CHECK(form == 0 || form == 1 || (form == 2 && !initial),
                "_recurrence: form must be 0, 1, or 2 with no initial, not ", form);
    return kLayer(keys, {ScanKind::Recurrence,
                         {b, a, or_undefined(weight), or_undefined(initial)},
                         dim,
                         static_cast<ScanForm>(form),
                         reverse,
                         or_undefined(offsets)})
        .values;
  }

  static Tensor linear_scan(DispatchKeySet keys, const Tensor& a, const Tensor& b, SymInt dim,
                            MaybeTensor initial, bool reverse, MaybeTensor offsets) {
    return recurrence(keys, a, b, dim, initial, std::nullopt, 0, reverse, offsets);
  }

  static Tensor softmax_sum(DispatchKeySet keys, const Tensor& g, const Tensor& y, const Tensor& x,
                            SymInt dim, bool exclusive, bool reverse, MaybeTensor offsets) {
    return kLayer(keys, {ScanKind::SoftmaxSum,
                         {g, y, x},
                         dim,
                         form_of(exclusive),
                         reverse,
                         or_undefined(offsets)})
        .values;
  }

  static Tensor record_sum(DispatchKeySet keys, const Tensor& g, const Tensor& indices, SymInt dim,
                           bool reverse, MaybeTensor offsets) {
    return kLayer(keys, {ScanKind::RecordSum,
                         {g, indices},
                         dim,
                         ScanForm::Inclusive,
                         reverse,
                         or_undefined(offsets)})
        .values;
  }

  static void register_in(torch::Library& library) {
    library.impl("cumsum", &accumulate<ScanKind::Sum>);
    library.impl("cumprod", &accumulate<ScanKind::Product>);
    library.impl("logcumsumexp", &accumulate<ScanKind::LogSum>);
    library.impl("cummax", &extremum<ScanKind::Maximum>);
    library.impl("cummin", &extremum<ScanKind::Minimum>);
    library.impl("linear_scan", TORCH_FN(linear_scan));
    library.impl("_recurrence", TORCH_FN(recurrence));
    library.impl("_softmax_sum", TORCH_FN(softmax_sum));
    library.impl("_record_sum", TORCH_FN(record_sum));
  }
};

ScanResult compute_layer(DispatchKeySet, const ScanCall& call) { return compute(call); }
using Computing = Kernels<compute_layer>;

// An op with the signature of a kernel above.
template <typename Kernel>
struct Op;
template <typename Result, typename... Arguments>
struct Op<Result(DispatchKeySet, Arguments...)> {
  Op(Result (*)(DispatchKeySet, Arguments...), const char* name)
      : handle(c10::Dispatcher::singleton()
                   .findSchemaOrThrow(name, "")
                   .template typed<Result(Arguments...)>()) {}

  Result operator()(std::optional<DispatchKeySet> keys, Arguments... arguments) const {
    return keys ? handle.redispatch(*keys, arguments...) : handle.call(arguments...);
  }

  c10::TypedOperatorHandle<Result(Arguments...)> handle;
};
template <typename Kernel>
Op(Kernel*, const char*) -> Op<Kernel>;

template <ScanKind kKind>
Tensor& accumulate_into(const Tensor& x, SymInt dim, bool exclusive, bool reverse,
                        MaybeTensor offsets, MaybeType dtype, Tensor& out) {
  compute_into({kKind, {x}, dim, form_of(exclusive), reverse, or_undefined(offsets), dtype}, out);
  return out;
}

Tensor linear_scan_by_number(const at::Scalar& a, const Tensor& b, SymInt dim, MaybeTensor initial,
                             bool reverse, MaybeTensor offsets) {
  // With no dimensions the gate keeps its precision, yet does not widen the result.
  const at::ScalarType promoted = at::result_type(b, a);
  const at::ScalarType gate_type = b.dim() == 0 || c10::isIntegralType(promoted, true) ? promoted
                                   : a.isComplex() ? at::kComplexDouble
                                                   : at::kDouble;
  // Some other devices have no doubles, and they compute on the CPU anyway.
  const c10::Device device = b.is_cuda() ? b.device() : at::kCPU;
  const Tensor gate = at::scalar_tensor(a, at::TensorOptions(gate_type).device(device));
  const Tensor terms = c10::isIntegralType(b.scalar_type(), true) ? b.to(promoted) : b;
  return dispatch({ScanKind::Recurrence,
                   {terms, gate, {}, or_undefined(initial)},
                   dim,
                   ScanForm::Inclusive,
                   reverse,
                   or_undefined(offsets)})
      .values;
}

Tensor vectorize_offsets(const Tensor& lengths) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_ext::lengths_to_offsets", "")
                             .typed<decltype(compute_offsets)>();
  const Batch batch;
  if (!batch.varies(lengths)) return op.call(lengths);
  TORCH_CHECK(lengths.dim() > 0, "lengths_to_offsets: lengths must have at least one dimension");
  return batch.wrap(op.call(batch.samples(lengths)));
}

// These are made of other ops whenever they are traced or transformed.
void register_composites(torch::Library& library) {
  library.impl("cumsum.out", &accumulate_into<ScanKind::Sum>);
  library.impl("cumprod.out", &accumulate_into<ScanKind::Product>);
  library.impl("logcumsumexp.out", &accumulate_into<ScanKind::LogSum>);
  library.impl("linear_scan.Scalar", TORCH_FN(linear_scan_by_number));
}

void register_computing(torch::Library& library) {
  Computing::register_in(library);
  library.impl("lengths_to_offsets", TORCH_FN(compute_offsets));
}

}  // namespace

ScanResult dispatch(const ScanCall& call, std::optional<DispatchKeySet> keys) {
  constexpr auto kAccumulate = Computing::accumulate<ScanKind::Sum>;
  constexpr auto kExtremum = Computing::extremum<ScanKind::Maximum>;
  static const Op cumsum(kAccumulate, "torch_ext::cumsum");
  static const Op cumprod(kAccumulate, "torch_ext::cumprod");
  static const Op logcumsumexp(kAccumulate, "torch_ext::logcumsumexp");
  static const Op cummax(kExtremum, "torch_ext::cummax");
  static const Op cummin(kExtremum, "torch_ext::cummin");
  static const Op linear_scan(Computing::linear_scan, "torch_ext::linear_scan");
  static const Op recurrence(Computing::recurrence, "torch_ext::_recurrence");
  static const Op softmax_sum(Computing::softmax_sum, "torch_ext::_softmax_sum");
  static const Op record_sum(Computing::record_sum, "torch_ext::_record_sum");

  const auto& [first, second, third, initial] = call.tensors;
  const bool exclusive = call.form == ScanForm::Exclusive;
  const std::optional<Tensor> offsets = or_none(call.offsets);
  switch (call.kind) {
    case ScanKind::Maximum:
    case ScanKind::Minimum: {
      const auto& op = call.kind == ScanKind::Maximum ? cummax : cummin;
      auto [values, positions] = op(keys, first, call.dim, call.reverse, offsets);
      return {std::move(values), std::move(positions)};
    }
    case ScanKind::RecordSum:
      return {record_sum(keys, first, second, call.dim, call.reverse, offsets)};
    case ScanKind::SoftmaxSum:
      return {softmax_sum(keys, first, second, third, call.dim, exclusive, call.reverse, offsets)};
    case ScanKind::Recurrence:
      if (call.form == ScanForm::Inclusive && !third.defined()) {
        return {
            linear_scan(keys, second, first, call.dim, or_none(initial), call.reverse, offsets)};
      }
      return {recurrence(keys, second, first, call.dim, or_none(initial), or_none(third),
                         static_cast<int64_t>(call.form), call.reverse, offsets)};
    default: {
      const auto& op = call.kind == ScanKind::Sum       ? cumsum
                       : call.kind == ScanKind::Product ? cumprod
                                                        : logcumsumexp;
      return {op(keys, first, call.dim, exclusive, call.reverse, offsets, call.dtype)};
    }
  }
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const auto define = [&](const std::string& schema) {
    // Inputs may have any strides, and results are contiguous, so Inductor need copy nothing.
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  };
  for (const std::string name : {"cumsum", "cumprod", "logcumsumexp"}) {
    const std::string arguments =
        "(Tensor x, SymInt dim, bool exclusive=False, bool reverse=False, Tensor? offsets=None, "
        "ScalarType? dtype=None";
    define(name + arguments + ") -> Tensor");
    define(name + ".out" + arguments + ", *, Tensor(a!) out) -> Tensor(a!)");
  }
  for (const std::string name : {"cummax", "cummin"}) {
    define(name +
           "(Tensor x, SymInt dim, bool reverse=False, Tensor? offsets=None) -> "
           "(Tensor values, Tensor indices)");
  }
  for (const std::string start : {"linear_scan(Tensor", "linear_scan.Scalar(Scalar"}) {
    define(start +
           " a, Tensor b, SymInt dim, Tensor? initial=None, bool reverse=False, "
           "Tensor? offsets=None) -> Tensor");
  }
  define("lengths_to_offsets(Tensor lengths) -> Tensor");

  // The derivatives.
  define(
      "_recurrence(Tensor a, Tensor b, SymInt dim, Tensor? initial, Tensor? weight, int form, "
      "bool reverse, Tensor? offsets) -> Tensor");
  define(
      "_softmax_sum(Tensor g, Tensor y, Tensor x, SymInt dim, bool exclusive, bool reverse, "
      "Tensor? offsets) -> Tensor");
  define(
      "_record_sum(Tensor g, Tensor indices, SymInt dim, bool reverse, Tensor? offsets) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ext, CompositeExplicitAutograd, library) { register_computing(library); }
TORCH_LIBRARY_IMPL(torch_ext, Meta, library) { register_computing(library); }
// Nested tensors reach the checks, to be refused in clear words.
TORCH_LIBRARY_IMPL(torch_ext, CompositeImplicitAutogradNestedTensor, library) {
  register_computing(library);
}
TORCH_LIBRARY_IMPL(torch_ext, CompositeImplicitAutograd, library) { register_composites(library); }

TORCH_LIBRARY_IMPL(torch_ext, FuncTorchBatched, library) {
  register_composites(library);
  Kernels<vectorize>::register_in(library);
  library.impl("lengths_to_offsets", TORCH_FN(vectorize_offsets));
}

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  Kernels<differentiate>::register_in(library);
  library.impl("lengths_to_offsets", torch::CppFunction::makeFallthrough());
}

}  // namespace torch_ext
