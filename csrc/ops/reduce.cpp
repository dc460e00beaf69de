#include "ops/reduce.h"

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>

#include "ops/operands.h"
#include "plan/device_kernel.h"
#include "plan/reduce.h"

namespace torch_ext {
namespace {

using reduce::Operator;

// What the dispatcher passes for a `str`: std::string_view, or in old releases a class like it.
using Text = decltype(c10::IValue().toStringView());

struct NamedOperator {
  std::string_view name;
  Operator op;
  std::optional<Operator> on_bool;  // Absent if it is not defined there.
  bool on_integer, on_real, on_complex;
};

constexpr NamedOperator kOperators[] = {
    {"SUM", Operator::Sum, Operator::Or, true, true, true},
    {"AVG", Operator::Sum, std::nullopt, true, true, true},
    {"PREMUL_SUM", Operator::Sum, std::nullopt, false, true, true},
    {"PRODUCT", Operator::Product, Operator::And, true, true, false},
    {"MIN", Operator::Min, Operator::And, true, true, false},
    {"MAX", Operator::Max, Operator::Or, true, true, false},
    {"BAND", Operator::And, Operator::And, true, false, false},
    {"BOR", Operator::Or, Operator::Or, true, false, false},
    {"BXOR", Operator::Xor, Operator::Xor, true, false, false},
};

constexpr const char* kName = "reduce_ranks";

reduce::Reduction checked(const at::Tensor& x, Text op, double factor) {
  check_strided(kName, "x", x);
  TORCH_CHECK_VALUE(x.dim() > 0 && x.sym_size(0) > 0, kName,
                    ": x needs one or more ranks along its first dimension, but has shape ",
                    x.sym_sizes());
  return plan_reduction(kName, x.scalar_type(), {op.data(), op.size()}, factor, 1);
}

void run(const at::Tensor& x, Text op, double factor, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const at::Tensor rows = x.select(0, 0).is_contiguous() ? x : x.contiguous();
  const int64_t parts = x.is_complex() ? 2 : 1;
  const ReducePlan plan{
      plan_reduction(kName, x.scalar_type(), {op.data(), op.size()}, factor, x.size(0)),
      rows.const_data_ptr(),
      out.mutable_data_ptr(),
      x.size(0),
      out.numel() * parts,
      rows.stride(0) * parts};
  DeviceKernel<ReducePlan>::run(plan, x.device());
  // Only the CPU's kernel divides integers itself.
  if (!x.is_cpu() && is_integer(plan.reduction.element) && plan.reduction.divisor != 1) {
    out.div_(plan.reduction.divisor, "trunc");
  }
}

at::Tensor reduce_ranks(const at::Tensor& x, Text op, double factor) {
  checked(x, op, factor);
  const bool meta = x.is_meta();
  if (!meta && DeviceKernel<ReducePlan>::falls_back_to_cpu(x.device())) {
    return reduce_ranks(x.cpu(), op, factor).to(x.device());
  }
  at::Tensor out = new_output(x.sym_sizes().slice(1), x.scalar_type(), x.device());
  if (!meta) run(x, op, factor, out);
  return out;
}

void reduce_ranks_into(const at::Tensor& x, Text op, double factor, const at::Tensor& out) {
  checked(x, op, factor);
  check_strided(kName, "out", out);
  check_same_device(kName, "out", out, "x", x);
  TORCH_CHECK_TYPE(out.scalar_type() == x.scalar_type(), kName, ": out is ",
                   dtype_name(out.scalar_type()), ", but x is ", dtype_name(x.scalar_type()));
  prepare_out(kName, out, x.sym_sizes().slice(1));
  if (x.is_meta()) return;
  if (out.is_contiguous() && !out.is_alias_of(x) && is_plain_memory(out) && is_plain_memory(x) &&
      !DeviceKernel<ReducePlan>::falls_back_to_cpu(x.device())) {
    out.unsafeGetTensorImpl()->bump_version();
    run(x, op, factor, out);
  } else {
    out.copy_(reduce_ranks(x.resolve_conj().resolve_neg(), op, factor));
  }
}

}  // namespace

reduce::Reduction plan_reduction(const char* caller, c10::ScalarType type, std::string_view op,
                                 double factor, int64_t ranks) {
  const DType element = kernel_dtype(caller, c10::toRealValueType(type), /*takes_float8=*/true);
  for (const NamedOperator& named : kOperators) {
    if (named.name != op) continue;
    TORCH_CHECK_TYPE(type == c10::kBool         ? named.on_bool.has_value()
                     : is_integer(element)      ? named.on_integer
                     : c10::isComplexType(type) ? named.on_complex
                                                : named.on_real,
                     caller, ": ", op, " is not defined for ", dtype_name(type));
    TORCH_CHECK_VALUE(factor == 1 || op == "PREMUL_SUM", caller, ": ", op, " takes no factor");
    return {element, type == c10::kBool ? *named.on_bool : named.op, factor,
            op == "AVG" ? ranks : 1};
  }
  TORCH_CHECK_VALUE(false, caller, ": unknown op '", op,
                    "'; choose among SUM, AVG, PREMUL_SUM, PRODUCT, MIN, MAX, BAND, BOR and BXOR");
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("reduce_ranks(Tensor x, str op=\"SUM\", float factor=1.0) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def("reduce_ranks_into(Tensor x, str op, float factor, Tensor(a!) out) -> ()",
              {at::Tag::pt2_compliant_tag});
  // Torch's own handling of lazy views takes an op that writes to return what it wrote, and
  // crashes.
  for (const c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library.impl("reduce_ranks_into", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

// One kernel serves every device, meta and fake tensors included.
TORCH_LIBRARY_IMPL(torch_ext, CompositeExplicitAutograd, library) {
  library.impl("reduce_ranks", &reduce_ranks);
  library.impl("reduce_ranks_into", &reduce_ranks_into);
}

}  // namespace torch_ext
