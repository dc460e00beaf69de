// Macros and functions that let one definition compile for the CPU, CUDA and HIP.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TORCH_EXT_HOST_DEVICE __host__ __device__
#else
#define TORCH_EXT_HOST_DEVICE
#endif

// Mathematics is always inlined: kernels count on constants folding through it.
#define TORCH_EXT_INLINE TORCH_EXT_HOST_DEVICE inline __attribute__((always_inline))

namespace torch_ext {

template <typename To, typename From>
TORCH_EXT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Carries a type into a generic lambda.
template <typename T>
struct Tag {
  using type = T;
};

}  // namespace torch_ext
