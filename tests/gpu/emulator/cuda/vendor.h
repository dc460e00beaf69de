// Stands in for csrc/cuda/vendor.h, so that the kernels compile for the host as they are.
#pragma once

#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>
#include <functional>

#include "cuda/queue.h"
#include "math/portable.h"

#define TORCH_EXT_DEVICE inline
#define TORCH_EXT_DEVICE_CALL
#define TORCH_EXT_KERNEL(threads, blocks)
#define TORCH_EXT_UNROLLED
#define TORCH_EXT_NOT_UNROLLED
#define TORCH_EXT_KERNEL_ASSERT(condition, message) \
  ((condition) ? void() : ::torch_ext::gpu::fail_assertion(message))

namespace torch_ext::gpu {

bool starts_blocks_in_order();
int thread_index();
int thread_count();
uint32_t block_index();
char* shared_memory();

void barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE());

uint32_t take_ticket(uint32_t* counter);
void store_relaxed(uint64_t* pair, uint64_t first, uint64_t second);
void load_relaxed(const uint64_t* pair, uint64_t& first, uint64_t& second);
void back_off();

void start_copy(void* shared, const void* global, int bytes);
void finish_copies();

constexpr bool can_start_copy(int bytes) { return bytes >= 4; }

template <int kBytes>
void start_copy(void* shared, const void* global) {
  start_copy(shared, global, kBytes);
}

inline uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t multiply_high(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }

template <typename Arguments>
const Arguments& in_place(const Arguments& arguments) {
  return arguments;
}

inline int not_hoisted(int x) { return x; }

inline float half_to_float(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
inline uint16_t float_to_half(float x) { return c10::Half(x).x; }

constexpr bool has_bfloat16_conversion() { return false; }
uint16_t float_to_bfloat16(float x);

// The approximations are as far off as NVIDIA's documentation allows, in a direction that depends
// on the argument. Exact results, such as 2^0, stay exact.
inline float approximate(float argument, double exact, double error) {
  const bool is_above = bit_cast<uint32_t>(argument) * 0x9E3779B1u >> 31;
  return exact == float(exact) ? exact : is_above ? exact + error : exact - error;
}
inline float fast_exp2(float x) {
  const double exact = x < -126 ? 0 : std::exp2(double{x});
  return approximate(x, exact, exact * 0x1.8p-23);
}
inline float fast_log2(float x) {
  const double exact = std::log2(double{x});
  return approximate(x, exact, std::fmax(exact, 1) * 0x1.8p-23);
}
inline float fast_reciprocal(float x) { return approximate(x, 1.0 / x, 0x1p-24 / x); }

// The kernel runs on, which shows whether it stays in bounds; its launch then raises.
void fail_assertion(const char* message);

void run_grid(const Grid& grid, const std::function<void()>& thread);

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, Queue& queue, const Arguments& arguments) {
  run_grid(grid, [&] { kernel(arguments); });
  queue.check_launch();
}

}  // namespace torch_ext::gpu
