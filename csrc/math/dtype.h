// Element types, as kernels see them: without torch's headers.
#pragma once

#include <cstdint>

#include "math/portable.h"

namespace torch_ext {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  // Only reductions across ranks take these four.
  Float8E4M3,
  Float8E4M3Fnuz,
  Float8E5M2,
  Float8E5M2Fnuz,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
  Complex128,
};

// Bool counts: it is a byte that holds 0 or 1.
TORCH_EXT_HOST_DEVICE constexpr bool is_integer(DType dtype) { return dtype <= DType::Int64; }

TORCH_EXT_HOST_DEVICE constexpr bool is_complex(DType dtype) {
  return dtype == DType::Complex64 || dtype == DType::Complex128;
}

TORCH_EXT_HOST_DEVICE constexpr bool is_half(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16;
}

TORCH_EXT_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8:
    case DType::Int8:
    case DType::Float8E4M3:
    case DType::Float8E4M3Fnuz:
    case DType::Float8E5M2:
    case DType::Float8E5M2Fnuz:
      return 1;
    case DType::UInt16:
    case DType::Int16:
    case DType::Float16:
    case DType::BFloat16:
      return 2;
    case DType::UInt32:
    case DType::Int32:
    case DType::Float32:
      return 4;
    case DType::Complex128:
      return 16;
    default:
      return 8;
  }
}

// Towards zero, as bits that serve int64 and uint64. Beyond both, this gives what x86 does.
TORCH_EXT_INLINE int64_t truncated(double x) {
  if (x >= 0x1p63 && x < 0x1p64) return static_cast<int64_t>(static_cast<uint64_t>(x));
  return x >= -0x1p63 && x < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;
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
    default:
      return visit(Tag<int64_t>{});
  }
}

}  // namespace torch_ext
