#include "ops/gcd/types.h"

#include <stdexcept>

#include "ops/operands.h"

namespace torch_ext::gcd {
namespace {

using at::ScalarType;

int bytes_of(ScalarType type) { return static_cast<int>(c10::elementSize(type)); }

bool is_signed(ScalarType type) {
  return type == at::kChar || type == at::kShort || type == at::kInt || type == at::kLong;
}

// NumPy's rule, which is torch's wherever torch has one. Nothing holds both uint64 and a sign.
std::optional<ScalarType> promote(ScalarType a, ScalarType b) {
  if (a == at::kBool || b == at::kBool) return a == at::kBool ? b : a;
  if (is_signed(a) == is_signed(b)) return bytes_of(a) > bytes_of(b) ? a : b;
  if (is_signed(b)) std::swap(a, b);
  if (bytes_of(a) > bytes_of(b)) return a;
  if (b == at::kUInt64) return std::nullopt;
  return b == at::kByte ? at::kShort : b == at::kUInt16 ? at::kInt : at::kLong;
}

bool is_negative(const at::Scalar& number) {
  return number.type() == at::kLong && number.toLong() < 0;
}

// A symbolic number is checked when the traced program runs.
bool holds(ScalarType type, const at::Scalar& number) {
  if (number.isSymbolic()) return true;
  if (!is_negative(number)) return magnitude_of_number(number) <= largest_value(type);
  return is_signed(type) && magnitude_of_number(number) - 1 <= largest_value(type);
}

void check_operand_type(const char* op, ScalarType type) {
  TORCH_CHECK_TYPE(c10::isIntegralType(type, /*includeBool=*/true), op,
                   ": expected integers, but got a tensor of ", dtype_name(type));
}

// A number takes the dtype of the tensor, as in torch, where a bool tensor has none to give.
ScalarType type_beside(const char* op, ScalarType tensor, const at::Scalar& number,
                       std::optional<ScalarType> requested) {
  const ScalarType own = type_of_number(op, number);
  if (tensor == at::kBool) return own;
  if (holds(tensor, number)) return tensor;
  if (requested && holds(*requested, number)) return *requested;
  throw std::overflow_error(c10::str(op, ": ", is_negative(number) ? "-" : "",
                                     magnitude_of_number(number), " does not fit ",
                                     dtype_name(tensor), "; pass dtype=torch.", dtype_name(own)));
}

}  // namespace

Types types_of(const char* op, const at::Tensor& a, Second b, std::optional<ScalarType> requested) {
  const ScalarType first = a.scalar_type();
  check_operand_type(op, first);
  if (b.tensor) check_operand_type(op, b.tensor->scalar_type());
  if (requested) check_result_type(op, "dtype", *requested);
  const ScalarType second =
      b.tensor ? b.tensor->scalar_type() : type_beside(op, first, *b.number, requested);
  TORCH_CHECK_TYPE(first != at::kBool || second != at::kBool, op,
                   ": both operands are bool; convert one to an integer dtype");

  std::optional<ScalarType> common = promote(first, second);
  // As in torch, a 0-d tensor does not widen one that has dimensions.
  if (b.tensor && (a.dim() == 0) != (b.tensor->dim() == 0)) {
    const ScalarType leading = a.dim() == 0 ? second : first;
    if (leading != at::kBool) common = leading;
  }
  TORCH_CHECK_TYPE(requested || common, op, ": no dtype holds both ", dtype_name(first), " and ",
                   dtype_name(second), "; pass dtype=torch.uint64 or dtype=torch.int64");
  const ScalarType result = requested ? *requested : *common;
  const bool is_like_abs = is_signed(result) && (result == first || result == second) &&
                           bytes_of(result) >= bytes_of(common.value_or(at::kLong));
  return {result, second, largest_value(result) + is_like_abs};
}

void check_result_type(const char* op, const char* name, ScalarType type) {
  TORCH_CHECK_TYPE(c10::isIntegralType(type, /*includeBool=*/false), op, ": ", name, " is ",
                   dtype_name(type), ", but the result needs an integer dtype");
}

ScalarType type_of_number(const char* op, const at::Scalar& number) {
  TORCH_CHECK_TYPE(number.isIntegral(/*includeBool=*/true), op, ": expected integers, but got a ",
                   number.isComplex() ? "complex" : "float");
  return number.type();
}

uint64_t magnitude_of_number(const at::Scalar& number) {
  return is_negative(number) ? uint64_t{0} - number.toLong() : number.toUInt64();
}

uint64_t largest_value(ScalarType type) {
  return UINT64_MAX >> (64 - 8 * bytes_of(type) + is_signed(type));
}

}  // namespace torch_ext::gcd
