// Reads and writes one element whose dtype may be known only at run time. Value is the type that a
// kernel computes in. With a constant dtype, all but one branch folds away.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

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

// The widest dtype of Value's sort.
template <typename Value>
constexpr DType kAccumulator = std::is_integral_v<Value>         ? DType::Int64
                               : std::is_floating_point_v<Value> ? DType::Float64
                                                                 : DType::Complex128;

// For a dtype of Value's own sort: integer, real or complex.
template <typename Value>
TORCH_EXT_DEVICE Value read_element(const void* address, DType dtype) {
  if constexpr (std::is_integral_v<Value>) {
    return with_integer_type(dtype, [address](auto tag) {
      return static_cast<Value>(*static_cast<const typename decltype(tag)::type*>(address));
    });
  } else if constexpr (std::is_floating_point_v<Value>) {
    if (dtype == DType::Float32) return element_at<float>(address);
    if (dtype == DType::BFloat16) return static_cast<float>(element_at<c10::BFloat16>(address));
    if (dtype == DType::Float16) return static_cast<float>(element_at<c10::Half>(address));
    return static_cast<Value>(element_at<double>(address));
  } else if (dtype == DType::Complex64) {
    const auto parts = element_at<Pack<float, 2>>(address);
    return {parts.item[0], parts.item[1]};
  } else {
    const auto parts = element_at<Pack<double, 2>>(address);
    return {parts.item[0], parts.item[1]};
  }
}

// Likewise. Integers wrap, and half types are rounded through float, as Tensor.to does.
template <typename Value>
TORCH_EXT_DEVICE void write_element(void* address, DType dtype, Value value) {
  if constexpr (std::is_integral_v<Value>) {
    with_integer_type(dtype, [address, value](auto tag) {
      using T = std::make_unsigned_t<typename decltype(tag)::type>;
      *static_cast<T*>(address) = static_cast<T>(value);
    });
  } else if constexpr (std::is_floating_point_v<Value>) {
    const auto single = static_cast<float>(value);
    if (dtype == DType::Float32) {
      element_at<float>(address) = single;
    } else if (dtype == DType::BFloat16) {
      element_at<c10::BFloat16>(address) = c10::BFloat16(single);
    } else if (dtype == DType::Float16) {
      element_at<c10::Half>(address) = c10::Half(single);
    } else {
      element_at<double>(address) = value;
    }
  } else if (dtype == DType::Complex64) {
    element_at<Pack<float, 2>>(address) = {{float(value.re), float(value.im)}};
  } else {
    element_at<Pack<double, 2>>(address) = {{value.re, value.im}};
  }
}

TORCH_EXT_HOST_DEVICE constexpr bool is_same_sort(DType a, DType b) {
  return is_integer(a) == is_integer(b) && is_complex(a) == is_complex(b);
}

// Whether casting to `to` before reading as a Value would change nothing.
TORCH_EXT_HOST_DEVICE constexpr bool is_widening(DType from, DType to) {
  // An integer result keeps only its low bits, and those depend only on the low bits of the inputs.
  return from == to || (is_same_sort(from, to) && (is_integer(to) || size_of(from) < size_of(to)));
}

// For any dtype: casts it to `through`, which is of Value's sort, and reads that. This is rare and
// long, so each kernel holds one copy of it.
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
      if (through == DType::BFloat16) return float(c10::BFloat16(float(number.re)));
      return through == DType::Float16 ? float(c10::Half(float(number.re))) : number.re;
    } else {
      return number;
    }
  }
}

}  // namespace torch_ext::gpu
