// Reductions across ranks. Every device and every collective algorithm uses the same tree of
// operations, accumulator type and final rounding, so they all give the same bits.
#pragma once

#include <cstdint>

#include "math/dtype.h"
#include "math/lanes.h"

namespace torch_ext::reduce {

enum class Operator : uint8_t { Sum, Product, Min, Max, And, Or, Xor };

// Floats narrower than float32 accumulate in float32, and every other element in its own type.
struct Reduction {
  DType element;  // Never complex: those reduce as pairs of reals.
  Operator op;
  double factor = 1;    // Floats only: multiplies each widened input (PREMUL_SUM).
  int64_t divisor = 1;  // Divides the complete result (AVG); integers towards zero.
};

TORCH_EXT_HOST_DEVICE constexpr int accumulator_size_of(DType element) {
  return is_integer(element) || size_of(element) > 4 ? size_of(element) : 4;
}

// V is an accumulator, or a vector of them. Sum and Product need unsigned integers, which wrap.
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

// The shape of the reduction tree, in which neighbours pair up round after round: ((x0 + x1) + (x2
// + x3)) + x4. Returns how many of a node's `count` >= 2 leaves are in its left subtree.
// Equivalently, push the leaves on a stack, combine the top two entries whenever they cover equally
// many leaves, and at the end fold the stack from the top.
TORCH_EXT_HOST_DEVICE constexpr int64_t left_leaves(int64_t count) {
  int64_t left = 1;
  while (2 * left < count) left *= 2;
  return left;
}

}  // namespace torch_ext::reduce
