// Reads and writes one element whose dtype may be known only at run time. Value is the type that a
// kernel computes in. With a constant dtype, all but one branch folds away.
#pragma once

#include <type_traits>

#include "cuda/vendor.h"
#include "math/complex.h"
#include "math/dtype.h"

namespace torch_ext::gpu {

// What one instruction loads or stores.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T item[kCount];
};

template <typename T>
TORCH_EXT_DEVICE T& element_at(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

// The widest dtype of Value's sort. There are three sorts: integer, real and complex.
template <typename Value>
constexpr DType kAccumulator = std::is_integral_v<Value>         ? DType::Int64
                               : std::is_floating_point_v<Value> ? DType::Float64
                                                                 : DType::Complex128;

// The half types in memory. These are not c10's, whose headers take as long to compile as a kernel.
struct Float16 {
  uint16_t bits;

  static TORCH_EXT_DEVICE Float16 of(float x) { return {float_to_half(x)}; }
  TORCH_EXT_DEVICE float value() const { return half_to_float(bits); }
};

struct BFloat16 {
  uint16_t bits;

  static TORCH_EXT_DEVICE BFloat16 of(float x) {
    if constexpr (has_bfloat16_conversion()) return {float_to_bfloat16(x)};
    const auto word = bit_cast<uint32_t>(x);
    return {uint16_t(x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }
  TORCH_EXT_DEVICE float value() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename Stored>
constexpr bool kIsHalf = std::is_same_v<Stored, Float16> || std::is_same_v<Stored, BFloat16>;

// Calls visit(Tag<Stored>{}), where Stored is the type in which `dtype` lies in memory. The dtype
// must be of Value's sort and, if Value is float, not float64.
template <typename Value, typename Visit>
TORCH_EXT_DEVICE decltype(auto) with_stored_type(DType dtype, Visit&& visit) {
  if constexpr (std::is_integral_v<Value>) {
    return with_integer_type(dtype, visit);
  } else if constexpr (std::is_floating_point_v<Value>) {
    if constexpr (sizeof(Value) == 8) {
      if (dtype == DType::Float64) return visit(Tag<double>{});
    }
    if (dtype == DType::Float32) return visit(Tag<float>{});
    return dtype == DType::BFloat16 ? visit(Tag<BFloat16>{}) : visit(Tag<Float16>{});
  } else {
    if (dtype == DType::Complex64) return visit(Tag<Pack<float, 2>>{});
    return visit(Tag<Pack<double, 2>>{});
  }
}

template <typename Value, typename Stored>
TORCH_EXT_DEVICE Value from_stored(Stored stored) {
  if constexpr (kIsHalf<Stored>) {
    return stored.value();
  } else if constexpr (std::is_arithmetic_v<Stored>) {
    return static_cast<Value>(stored);
  } else {
    return {stored.item[0], stored.item[1]};
  }
}

// Integers wrap, and half types are rounded through float, as Tensor.to does.
template <typename Stored, typename Value>
TORCH_EXT_DEVICE Stored to_stored(Value value) {
  if constexpr (kIsHalf<Stored>) {
    return Stored::of(float(value));
  } else if constexpr (std::is_arithmetic_v<Stored>) {
    return static_cast<Stored>(value);
  } else {
    using Part = std::remove_extent_t<decltype(Stored::item)>;
    return {{Part(value.re), Part(value.im)}};
  }
}

// Reads an element of any dtype of Value's sort.
template <typename Value>
TORCH_EXT_DEVICE Value read_element(const void* address, DType dtype) {
  if constexpr (std::is_same_v<Value, float>) {
    if (dtype == DType::Float64) return float(element_at<double>(address));
  }
  return with_stored_type<Value>(dtype, [address](auto stored) {
    return from_stored<Value>(element_at<typename decltype(stored)::type>(address));
  });
}

template <typename Value>
TORCH_EXT_DEVICE void write_element(void* address, DType dtype, Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    if (dtype == DType::Float64) return void(element_at<double>(address) = value);
  }
  with_stored_type<Value>(dtype, [address, value](auto stored) {
    using Stored = typename decltype(stored)::type;
    element_at<Stored>(address) = to_stored<Stored>(value);
  });
}

TORCH_EXT_HOST_DEVICE constexpr bool is_same_sort(DType a, DType b) {
  return is_integer(a) == is_integer(b) && is_complex(a) == is_complex(b);
}

// Whether casting to `to` before reading as a Value would change nothing.
TORCH_EXT_HOST_DEVICE constexpr bool is_widening(DType from, DType to) {
  // An integer result keeps only its low bits, and those depend only on the low bits of the inputs.
  return from == to || (is_same_sort(from, to) && (is_integer(to) || size_of(from) < size_of(to)));
}

// Reads an element of any dtype as if it were first cast to `through`, which is of Value's sort.
// This is rarely needed and takes much code, so it is not inlined.
template <typename Value>
TORCH_EXT_DEVICE_CALL Value read_cast_element(const void* address, DType dtype, DType through) {
  const bool is_single = through != DType::Float64 && through != DType::Complex128;
  Complex<double> number{0, 0};
  if (is_complex(dtype)) {
    number = read_element<Complex<double>>(address, dtype);
  } else if (!is_integer(dtype)) {
    number.re = read_element<double>(address, dtype);
  } else if constexpr (std::is_integral_v<Value>) {
    return read_element<Value>(address, dtype);
  } else if (dtype == DType::UInt64) {
    // Not through a double, which would round twice.
    const auto integer = element_at<uint64_t>(address);
    number.re = is_single ? float(integer) : double(integer);
  } else {
    const auto integer = read_element<int64_t>(address, dtype);
    number.re = is_single ? float(integer) : double(integer);
  }

  if constexpr (std::is_integral_v<Value>) {
    return truncated(number.re);
  } else {
    if (is_single) number = {float(number.re), float(number.im)};
    if constexpr (std::is_floating_point_v<Value>) {
      if (through == DType::BFloat16) return BFloat16::of(float(number.re)).value();
      return through == DType::Float16 ? Float16::of(float(number.re)).value() : number.re;
    } else {
      return number;
    }
  }
}

}  // namespace torch_ext::gpu
