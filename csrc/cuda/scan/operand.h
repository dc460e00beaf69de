// One operand of a thread's run, in shared memory.
//
// Elements move in batches. The dtype is looked up once for a batch, and selects unrolled code in
// which it is fixed. So one kernel serves every dtype of an operator, and every mixture of them.
#pragma once

#include "cuda/element.h"
#include "cuda/scan/float32/forms.h"

namespace torch_ext::gpu {

// How a form (form.h) can read an input, from the worst to the best: not at all, an element at a
// time, or a batch at a time.
enum class Access : uint8_t { kNever, kSingly, kInBatches };

// What the host knows of an input.
struct InputType {
  DType dtype;
  // Whether reading it needs more than widening. Each element is then cast to `through` first.
  bool casts;
  DType through;
};

// The Access for an input that a form reads as T. `is_constant` says that the input does not change
// along a line.
template <typename T>
Access access_as(const InputType& type, bool is_constant) {
  const Access usual = type.casts ? Access::kSingly : Access::kInBatches;
  if constexpr (std::is_same_v<T, NoInput>) {
    return Access::kInBatches;
  } else if constexpr (std::is_same_v<T, Index>) {
    return type.dtype == DType::Int64 ? Access::kInBatches : Access::kNever;
  } else if constexpr (std::is_same_v<T, Gate> || std::is_same_v<T, ScaledFloat>) {
    if (type.dtype != DType::Float64) return access_as<float>(type, is_constant);
    return is_constant || std::is_same_v<T, ScaledFloat> ? Access::kInBatches : Access::kSingly;
  } else if constexpr (std::is_same_v<T, float>) {
    const bool is_exact = type.dtype == DType::Float32 || size_of(type.dtype) <= 2 ||
                          (type.casts && type.through != DType::Float64);
    return !is_exact ? Access::kNever : type.dtype == DType::Bool ? Access::kInBatches : usual;
  } else {
    return usual;
  }
}

struct RunOperand {
  int first;  // Bytes from the start of shared memory to the element of step 0.
  int pitch;  // Bytes from one step to the next.

  template <typename Stored>
  TORCH_EXT_DEVICE Stored& at(int step) const {
    return element_at<Stored>(shared_memory() + (first + step * pitch));
  }

  template <typename T, int kCount>
  TORCH_EXT_DEVICE void read(const InputType& type, int step, T (&values)[kCount]) const {
    const auto read_as = [&](auto stored) {
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) {
        values[i] = from_stored<T>(at<typename decltype(stored)::type>(step + i));
      }
    };
    if constexpr (std::is_same_v<T, float>) {
      if (type.dtype == DType::Bool) return read_as(Tag<uint8_t>{});
    }
    if (kCount == 1 && type.casts) {
      using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;
      values[0] = T(read_cast_element<Wide>(&at<char>(step), type.dtype, type.through));
    } else {
      with_stored_type<T>(type.dtype, read_as);
    }
  }

  template <int kCount>
  TORCH_EXT_DEVICE void read(const InputType&, int, NoInput (&)[kCount]) const {}

  template <int kCount>
  TORCH_EXT_DEVICE void read(const InputType&, int step, Index (&values)[kCount]) const {
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) values[i] = {at<int64_t>(step + i)};
  }

  template <int kCount>
  TORCH_EXT_DEVICE void read(const InputType& type, int step, Gate (&values)[kCount]) const {
    read_floats_or_doubles(type, step, 0, values);
  }

  template <int kCount>
  TORCH_EXT_DEVICE void read(const InputType& type, int step, ScaledFloat (&values)[kCount]) const {
    read_floats_or_doubles(type, step, 1, values);
  }

  // Bit i is set if the bool at step + i is true.
  template <int kCount>
  TORCH_EXT_DEVICE uint32_t read_mask(int step) const {
    uint32_t mask = 0;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) mask |= uint32_t{at<uint8_t>(step + i) != 0} << i;
    return mask;
  }

  template <typename T, int kCount>
  TORCH_EXT_DEVICE void write(DType dtype, int step, const T (&values)[kCount]) const {
    with_stored_type<T>(dtype, [&](auto stored) {
      using Stored = typename decltype(stored)::type;
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) at<Stored>(step + i) = to_stored<Stored>(values[i]);
    });
  }

  template <int kCount>
  TORCH_EXT_DEVICE void write(DType dtype, int step, const CheckedFloat (&values)[kCount]) const {
    float floats[kCount];
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) floats[i] = values[i].value;
    write(dtype, step, floats);
  }

  template <int kCount>
  TORCH_EXT_DEVICE void write(DType dtype, int step, const ScaledFloat (&values)[kCount]) const {
    if (dtype == DType::Float64) {
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) at<double>(step + i) = values[i].to_double();
    } else {
      float floats[kCount];
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) floats[i] = values[i].to_float();
      write(dtype, step, floats);
    }
  }

 private:
  // With a `double_step` of zero, one double is converted for the whole batch.
  template <typename T, int kCount>
  TORCH_EXT_DEVICE void read_floats_or_doubles(const InputType& type, int step, int double_step,
                                               T (&values)[kCount]) const {
    if (type.dtype == DType::Float64) {
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) values[i] = T::of(at<double>(step + i * double_step));
    } else {
      float floats[kCount];
      read(type, step, floats);
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) values[i] = T::of(floats[i]);
    }
  }
};

}  // namespace torch_ext::gpu
