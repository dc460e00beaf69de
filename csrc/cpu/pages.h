#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace torch_ext::cpu {

// Page faults are most of the cost of filling a large fresh allocation.
inline void prefer_huge_pages(void* data, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: may fail.
}

}  // namespace torch_ext::cpu
