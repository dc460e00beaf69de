// Which dtypes and values gcd and lcm accept, and which dtype they return.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torch_ext::gcd {

// The second operand. The ops are commutative, so a lone Python int always takes this place.
struct Second {
  Second(const at::Tensor& tensor) : tensor(&tensor) {}
  Second(const at::Scalar& number) : number(&number) {}

  const at::Tensor* tensor = nullptr;
  const at::Scalar* number = nullptr;
};

struct Types {
  at::ScalarType result;
  // The second operand's dtype. A number takes the first operand's dtype, if that can hold it.
  at::ScalarType second;
  // The largest gcd that may be stored. A signed dtype also admits the magnitude of its most
  // negative value, which wraps as in abs: gcd(-128, 0) is -128 in int8. That applies only if an
  // operand has the result's dtype, and the result is no narrower than the promoted dtype.
  uint64_t gcd_limit;
};

// Raises unless both operands are integers, and a number fits the tensor's dtype or `requested`.
Types types_of(const char* op, const at::Tensor& a, Second b,
               std::optional<at::ScalarType> requested);

// `name` is "dtype" or "out".
void check_result_type(const char* op, const char* name, at::ScalarType type);

// The dtype of a number that stands alone.
at::ScalarType type_of_number(const char* op, const at::Scalar& number);

uint64_t magnitude_of_number(const at::Scalar& number);

uint64_t largest_value(at::ScalarType type);

}  // namespace torch_ext::gcd
