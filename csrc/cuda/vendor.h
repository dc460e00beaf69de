// All that kernels use of a GPU toolkit. csrc/hip has the AMD and Hygon side of it, and
// tests/gpu/emulator replaces this file to run the same kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>

#include "cuda/queue.h"

#define TORCH_EXT_DEVICE __device__ __forceinline__
#define TORCH_EXT_DEVICE_CALL __device__ __attribute__((noinline))
#define TORCH_EXT_UNROLLED _Pragma("unroll")
#define TORCH_EXT_NOT_UNROLLED _Pragma("unroll 1")

#if defined(USE_ROCM) || defined(TORCH_EXT_DTK)
#include "hip/vendor.h"
#else

#ifdef NDEBUG
#error "kernels report bad values through assertions, so they must be compiled without NDEBUG"
#endif
#define TORCH_EXT_KERNEL_ASSERT(condition, message) assert((condition) && message)

// Declares a kernel of up to `threads` per block. From Ampere on, its registers are limited so that
// `blocks` blocks fit a multiprocessor.
#if __CUDA_ARCH__ >= 800
#define TORCH_EXT_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#else
#define TORCH_EXT_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, 1)
#endif

// Before Volta, PTX has no scopes, and a volatile access is the one that other blocks see.
#if __CUDA_ARCH__ >= 700
#define TORCH_EXT_RELAXED "relaxed.gpu"
#else
#define TORCH_EXT_RELAXED "volatile"
#endif

namespace torch_ext::gpu {

// Whether a block may wait for one with a lower index. NVIDIA's own scan, in CUB, counts on it.
TORCH_EXT_DEVICE constexpr bool starts_blocks_in_order() { return true; }

// Store and load two 64-bit words that other blocks see without a fence. Each word is atomic by
// itself; the pair need not be.
TORCH_EXT_DEVICE void store_relaxed(uint64_t* pair, uint64_t first, uint64_t second) {
  asm volatile("st." TORCH_EXT_RELAXED ".global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(first),
               "l"(second)
               : "memory");
}
TORCH_EXT_DEVICE void load_relaxed(const uint64_t* pair, uint64_t& first, uint64_t& second) {
  asm volatile("ld." TORCH_EXT_RELAXED ".global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(pair)
               : "memory");
}

// Pauses between two polls of a word that another block will write.
TORCH_EXT_DEVICE void back_off() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(100);
#else
  __threadfence_block();
#endif
}

// Whether the GPU can copy this many bytes from global to shared memory asynchronously.
TORCH_EXT_DEVICE constexpr bool can_start_copy([[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 800
  return bytes >= 4;
#else
  return false;
#endif
}

// The copy may be under way until this thread calls finish_copies().
template <int kBytes>
TORCH_EXT_DEVICE void start_copy(void* shared, const void* global) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(kBytes)
                 : "memory");
  }
}

TORCH_EXT_DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Returns a kernel's only argument where the launch has put it, so that the compiler does not copy
// it to the stack. See hip/vendor.h.
template <typename Arguments>
TORCH_EXT_DEVICE const Arguments& in_place(const Arguments& arguments) {
  return arguments;
}

// Returns x, but keeps the compiler from hoisting what is computed from it out of an enclosing
// loop. Hoisted values would hold registers all through the inner loops.
TORCH_EXT_DEVICE int not_hoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Conversions round to nearest, with ties to even.
TORCH_EXT_DEVICE float half_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
TORCH_EXT_DEVICE uint16_t float_to_half(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

TORCH_EXT_DEVICE constexpr bool has_bfloat16_conversion() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}
// Converting a pair is several times as fast as converting one.
TORCH_EXT_DEVICE uint16_t float_to_bfloat16(float x) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
  return uint16_t(pair);
}

// The hardware's approximations, to about 2^-22. Subnormal results may be zero. The logarithm's
// error is absolute for arguments from 0.5 to 2.
TORCH_EXT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TORCH_EXT_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TORCH_EXT_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace torch_ext::gpu
#endif

namespace torch_ext::gpu {

TORCH_EXT_DEVICE int thread_index() { return threadIdx.x; }
TORCH_EXT_DEVICE int thread_count() { return blockDim.x; }
TORCH_EXT_DEVICE uint32_t block_index() { return blockIdx.x; }

TORCH_EXT_DEVICE void barrier() { __syncthreads(); }

// The block's dynamic shared memory, aligned to 16 bytes.
TORCH_EXT_DEVICE char* shared_memory() {
  extern __shared__ uint4 block_memory[];
  return reinterpret_cast<char*>(block_memory);
}

TORCH_EXT_DEVICE uint32_t take_ticket(uint32_t* counter) { return atomicAdd(counter, 1u); }

TORCH_EXT_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
TORCH_EXT_DEVICE uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, Queue& queue, const Arguments& arguments) {
  const auto stream = static_cast<cudaStream_t>(queue.stream());
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, stream>>>(arguments);
  queue.check_launch();
}

}  // namespace torch_ext::gpu
