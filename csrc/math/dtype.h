// Element types, as kernels see them: without torch's headers.
#pragma once

#include <cstdint>

#include "math/portable.h"

namespace torch_ext {

// The one table of dtypes: our name, torch's ScalarType, the category, and the size in bytes. Bool
// counts as an integer, a byte that holds 0 or 1. Only reductions across ranks take Float8.
// clang-format off
#define TORCH_EXT_FOR_EACH_DTYPE(ROW)               \
  ROW(Bool,           Bool,            Integer, 1)  \
  ROW(UInt8,          Byte,            Integer, 1)  \
  ROW(Int8,           Char,            Integer, 1)  \
  ROW(UInt16,         UInt16,          Integer, 2)  \
  ROW(Int16,          Short,           Integer, 2)  \
  ROW(UInt32,         UInt32,          Integer, 4)  \
  ROW(Int32,          Int,             Integer, 4)  \
  ROW(UInt64,         UInt64,          Integer, 8)  \
  ROW(Int64,          Long,            Integer, 8)  \
  ROW(Float8E4M3,     Float8_e4m3fn,   Float8,  1)  \
  ROW(Float8E4M3Fnuz, Float8_e4m3fnuz, Float8,  1)  \
  ROW(Float8E5M2,     Float8_e5m2,     Float8,  1)  \
  ROW(Float8E5M2Fnuz, Float8_e5m2fnuz, Float8,  1)  \
  ROW(Float16,        Half,            Half,    2)  \
  ROW(BFloat16,       BFloat16,        Half,    2)  \
  ROW(Float32,        Float,           Float,   4)  \
  ROW(Float64,        Double,          Float,   8)  \
  ROW(Complex64,      ComplexFloat,    Complex, 8)  \
  ROW(Complex128,     ComplexDouble,   Complex, 16)
// clang-format on

#define TORCH_EXT_ROW(name, ...) name,
enum class DType : uint8_t { TORCH_EXT_FOR_EACH_DTYPE(TORCH_EXT_ROW) };
#undef TORCH_EXT_ROW

enum class DTypeCategory { Integer, Float8, Half, Float, Complex };

// This function and size_of pack the table into one constant, so a lookup on a GPU is one shift.
template <DTypeCategory kCategory>
TORCH_EXT_HOST_DEVICE constexpr bool is_of_category(DType dtype) {
#define TORCH_EXT_ROW(name, torch, category, bytes) \
  | uint32_t{DTypeCategory::category == kCategory} << int(DType::name)
  constexpr uint32_t kMembers = 0 TORCH_EXT_FOR_EACH_DTYPE(TORCH_EXT_ROW);
#undef TORCH_EXT_ROW
  return kMembers >> int(dtype) & 1;
}

TORCH_EXT_HOST_DEVICE constexpr bool is_integer(DType dtype) {
  return is_of_category<DTypeCategory::Integer>(dtype);
}
TORCH_EXT_HOST_DEVICE constexpr bool is_half(DType dtype) {
  return is_of_category<DTypeCategory::Half>(dtype);
}
TORCH_EXT_HOST_DEVICE constexpr bool is_complex(DType dtype) {
  return is_of_category<DTypeCategory::Complex>(dtype);
}

TORCH_EXT_HOST_DEVICE constexpr int size_of(DType dtype) {
#define TORCH_EXT_ROW(name, torch, category, bytes) \
  | uint64_t{(bytes > 1) + (bytes > 2) + (bytes > 4) + (bytes > 8)} << 3 * int(DType::name)
  constexpr uint64_t kLog2Sizes = 0 TORCH_EXT_FOR_EACH_DTYPE(TORCH_EXT_ROW);
#undef TORCH_EXT_ROW
  return 1 << (kLog2Sizes >> 3 * int(dtype) & 7);
}

// Rounds towards zero. The bits are right for both int64 and uint64. Outside their ranges the
// result is INT64_MIN, as x86's conversion gives.
TORCH_EXT_INLINE int64_t truncated(double x) {
  if (x >= 0x1p63 && x < 0x1p64) return static_cast<int64_t>(static_cast<uint64_t>(x));
  return x >= -0x1p63 && x < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;
}

// For the default case of a switch over dtypes that were already checked. Reaching it is a bug.
[[noreturn]] TORCH_EXT_INLINE void unexpected_dtype() {
#if defined(__CUDA_ARCH__)
  __trap();
  __builtin_unreachable();
#else
  __builtin_trap();
#endif
}

// Calls visit(Tag<T>{}) with the C++ type of an integer dtype.
template <typename Visit>
TORCH_EXT_INLINE decltype(auto) with_integer_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8:
      return visit(Tag<uint8_t>{});
    case DType::Int8:
      return visit(Tag<int8_t>{});
    case DType::UInt16:
      return visit(Tag<uint16_t>{});
    case DType::Int16:
      return visit(Tag<int16_t>{});
    case DType::UInt32:
      return visit(Tag<uint32_t>{});
    case DType::Int32:
      return visit(Tag<int32_t>{});
    case DType::UInt64:
      return visit(Tag<uint64_t>{});
    case DType::Int64:
      return visit(Tag<int64_t>{});
    default:
      unexpected_dtype();
  }
}

}  // namespace torch_ext
