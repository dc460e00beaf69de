// The AMD and Hygon side of cuda/vendor.h, which says what each function is for.
#pragma once

#include <cstdint>

// The kernels and csrc/math join conditions by & and | on purpose: that needs no branch, and also
// suits vectors.
#if __has_warning("-Wbitwise-instead-of-logical")
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif

#define TORCH_EXT_KERNEL(threads, blocks) __global__ __launch_bounds__(threads)

// Many ROCm builds of torch compile their own assertions away; a trap depends on none of that.
// Printing the message would need PCIe atomics, which not every host has.
#define TORCH_EXT_KERNEL_ASSERT(condition, message) ((condition) ? void() : __builtin_trap())

namespace torch_ext::gpu {

TORCH_EXT_DEVICE constexpr bool starts_blocks_in_order() { return false; }

#ifdef USE_ROCM

TORCH_EXT_DEVICE void store_relaxed(uint64_t* pair, uint64_t first, uint64_t second) {
  __hip_atomic_store(pair, first, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  __hip_atomic_store(pair + 1, second, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
TORCH_EXT_DEVICE void load_relaxed(const uint64_t* pair, uint64_t& first, uint64_t& second) {
  first = __hip_atomic_load(pair, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  second = __hip_atomic_load(pair + 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

TORCH_EXT_DEVICE void back_off() { __builtin_amdgcn_s_sleep(2); }

#else  // Hygon's CUDA dialect, which has neither PTX nor HIP's names.

// Forbids fusing a multiplication and an addition, as a compiler flag does for the other toolkits.
// Kernels must include this header before any of csrc/math.
#pragma clang fp contract(off)

TORCH_EXT_DEVICE void store_relaxed(volatile uint64_t* pair, uint64_t first, uint64_t second) {
  pair[0] = first;
  pair[1] = second;
}
TORCH_EXT_DEVICE void load_relaxed(const volatile uint64_t* pair, uint64_t& first,
                                   uint64_t& second) {
  first = pair[0];
  second = pair[1];
}

TORCH_EXT_DEVICE void back_off() { __threadfence(); }

#endif

TORCH_EXT_DEVICE constexpr bool can_start_copy(int) { return false; }
template <int kBytes>
TORCH_EXT_DEVICE void start_copy(void* shared, const void* global);
TORCH_EXT_DEVICE void finish_copies() {}

// Clang copies an argument to each thread's stack if it is read in more than some 300 places.
template <typename Arguments>
TORCH_EXT_DEVICE const Arguments& in_place([[maybe_unused]] const Arguments& arguments) {
#ifdef __AMDGCN__
  return *(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return arguments;
#endif
}

TORCH_EXT_DEVICE int not_hoisted(int x) { return x; }

TORCH_EXT_DEVICE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
TORCH_EXT_DEVICE uint16_t float_to_half(float x) {
  return __builtin_bit_cast(uint16_t, _Float16(x));
}

TORCH_EXT_DEVICE constexpr bool has_bfloat16_conversion() { return false; }
__device__ uint16_t float_to_bfloat16(float x);

TORCH_EXT_DEVICE float fast_exp2(float x) { return ::exp2f(x); }
TORCH_EXT_DEVICE float fast_log2(float x) { return ::log2f(x); }
TORCH_EXT_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

}  // namespace torch_ext::gpu
