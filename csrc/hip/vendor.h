// The AMD and Hygon side of cuda/vendor.h, which says what each function is for.
#pragma once

#include <cstdint>

#define TORCH_EXT_KERNEL(threads, blocks) __global__ __launch_bounds__(threads)

// ROCm builds of torch 2.5 define CUDA_KERNEL_ASSERT as nothing. Printing the message would need
// PCIe atomics, which not every host has.
#define TORCH_EXT_KERNEL_ASSERT(condition, message) ((condition) ? void() : __builtin_trap())

namespace torch_ext::gpu {

// One binary may hold code for both sizes, so the host never asks.
TORCH_EXT_DEVICE constexpr int warp_size() {
#if defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__)
  return 32;
#else
  return 64;
#endif
}

TORCH_EXT_DEVICE constexpr bool starts_blocks_in_order() { return false; }

#ifdef USE_ROCM

// ROCm 5 has no _sync form.
TORCH_EXT_DEVICE uint32_t shuffle_up(uint32_t word, int distance) {
  return __shfl_up(word, distance, warp_size());
}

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

// The other toolkits are told by a flag. Kernels include this before any mathematics.
#pragma clang fp contract(off)

TORCH_EXT_DEVICE uint32_t shuffle_up(uint32_t word, int distance) {
  return __shfl_up_sync(__activemask(), word, distance, warp_size());
}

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

}  // namespace torch_ext::gpu
