// Reductions across ranks. Every device and every schedule combines in the same tree, in the same
// accumulator, and finishes in the same way, so they all give the same bits.
#pragma once

#include <cstdint>

#include "math/lanes.h"

namespace torch_ext::reduce {

// Bool and complex numbers need no entry: they reduce as bytes and as pairs of reals.
enum class Element : uint8_t {
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  Float8E4M3,
  Float8E4M3Fnuz,
  Float8E5M2,
  Float8E5M2Fnuz,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

enum class Operator : uint8_t { Sum, Product, Min, Max, And, Or, Xor };

// Floats narrower than float32 accumulate in float32, and every other element in its own type.
struct Reduction {
  Element element;
  Operator op;
  double factor = 1;    // Floats only: multiplies each widened input (PREMUL_SUM).
  int64_t divisor = 1;  // Floats only: divides the complete result (AVG).
};

TORCH_EXT_HOST_DEVICE constexpr int size_of(Element element) {
  if (element <= Element::Int64) return 1 << (static_cast<int>(element) / 2);
  if (element < Element::Float16) return 1;
  return element < Element::Float32 ? 2 : element == Element::Float32 ? 4 : 8;
}

TORCH_EXT_HOST_DEVICE constexpr int accumulator_size_of(Element element) {
  return element > Element::Int64 && element < Element::Float32 ? 4 : size_of(element);
}

// V is an accumulator, or a vector of them. Sum and Product take integers as unsigned, to wrap.
template <Operator kOp, typename V>
TORCH_EXT_INLINE V combine(V left, V right) {
  if constexpr (kOp == Operator::Sum) {
    return left + right;
  } else if constexpr (kOp == Operator::Product) {
    return left * right;
  } else if constexpr (kOp == Operator::Min) {
    return ((left <= right) | (left != left)) ? left : right;
  } else if constexpr (kOp == Operator::Max) {
    return ((left >= right) | (left != left)) ? left : right;
  } else if constexpr (kOp == Operator::And) {
    return left & right;
  } else if constexpr (kOp == Operator::Or) {
    return left | right;
  } else {
    return left ^ right;
  }
}

// The last step before a float is rounded to its element type. Which of two NaNs survives an
// addition depends on the processor and the compiler, so all become the same one.
template <typename V>
TORCH_EXT_INLINE V finish(V total, int64_t divisor) {
  using Scalar = typename Lanes<V>::Scalar;
  if (divisor != 1) total = total / splat<V>(static_cast<Scalar>(divisor));
  return total == total ? total : splat<V>(static_cast<Scalar>(__builtin_nanf("")));
}

// The tree, in which neighbours pair up round after round: ((x0 + x1) + (x2 + x3)) + x4. A node
// over `count` >= 2 leaves has this many of them on its left. Equivalently, push the leaves on a
// stack, combine the top two whenever they cover as many leaves, and fold what is left from the
// top.
TORCH_EXT_HOST_DEVICE constexpr int64_t left_leaves(int64_t count) {
  int64_t left = 1;
  while (2 * left < count) left *= 2;
  return left;
}

}  // namespace torch_ext::reduce
