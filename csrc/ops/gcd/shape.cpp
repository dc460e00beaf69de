#include "ops/gcd/shape.h"

namespace torch_ext::gcd {
namespace {

// False where the answer depends on a tensor's contents, which tracing cannot see.
bool known(const c10::SymBool& condition) {
  if (const auto value = condition.maybe_as_bool()) return *value;
  return condition.has_hint() && condition.guard_bool(__FILE__, __LINE__);
}

}  // namespace

at::SymDimVector broadcast_shape(const char* op, c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  const c10::SymIntArrayRef shorter = a.size() < b.size() ? a : b;
  at::SymDimVector shape(a.size() < b.size() ? b : a);
  for (size_t i = 0; i < shorter.size(); ++i) {
    c10::SymInt& size = shape[shape.size() - shorter.size() + i];
    if (known(shorter[i].sym_eq(1))) continue;
    if (known(size.sym_eq(1))) size = shorter[i];
    TORCH_SYM_CHECK(size.sym_eq(shorter[i]), op, ": shapes ", a, " and ", b, " do not broadcast");
  }
  return shape;
}

std::optional<at::SymDimVector> strides_like(const at::Tensor& operand, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef sizes = operand.sym_sizes(), strides = operand.sym_strides();
  if (sizes.size() != shape.size()) return std::nullopt;
  const auto is_inside = [&](int64_t i, int64_t j) {
    return known(strides[i].sym_le(strides[j])) && !known(strides[i].sym_eq(strides[j]));
  };
  at::DimVector order;  // Innermost first.
  for (int64_t i = operand.dim() - 1; i >= 0; --i) {
    const bool repeats = known(sizes[i].sym_eq(1)) || known(strides[i].sym_eq(0));
    if (repeats && !known(shape[i].sym_eq(1))) return std::nullopt;
    auto place = order.end();
    while (place != order.begin() && is_inside(i, place[-1])) --place;
    order.insert(place, i);
  }
  at::SymDimVector dense(shape.size());
  c10::SymInt stride = 1;
  for (const int64_t i : order) {
    dense[i] = stride;
    stride *= shape[i].max(1);
  }
  return dense;
}

}  // namespace torch_ext::gcd
