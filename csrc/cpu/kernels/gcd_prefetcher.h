// Requests the memory of the next tile a little at a time, so that it arrives during this tile's
// arithmetic instead of after it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/kernels/staging.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class Prefetcher {
 public:
  // Requests are spread over the work on this many elements.
  explicit Prefetcher(int64_t elements) : elements_(static_cast<int>(elements)) {}

  // Takes as much of a matrix with no negative stride as there is room for.
  void add(const Matrix& matrix, int64_t rows, int64_t columns) {
    struct Axis {
      int64_t count, bytes;
    };
    Axis outer{matrix.row_stride == 0 ? 1 : rows, matrix.row_stride * size_of(matrix.dtype)};
    Axis inner{matrix.column_stride == 0 ? 1 : columns,
               matrix.column_stride * size_of(matrix.dtype)};
    if (outer.count > 1 && (inner.count == 1 || outer.bytes < inner.bytes)) std::swap(outer, inner);
    if (outer.bytes <= std::max(inner.count * inner.bytes, kLineBytes)) {
      // Rows that touch are one span.
      inner = {(outer.count - 1) * outer.bytes + (inner.count - 1) * inner.bytes + 1, 1};
      outer.count = 1;
    }
    const int64_t step = std::max(inner.bytes, kLineBytes);
    const int64_t lines = ((inner.count - 1) * inner.bytes + step - 1) / step + 1;
    for (int64_t row = 0; row < outer.count; ++row) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(matrix.data) + row * outer.bytes;
      const int taken = static_cast<int>(std::min<int64_t>(lines, kCapacity - count_));
      for (int i = 0; i < taken; ++i) line_[count_ + i] = start + i * step;
      count_ += taken;
    }
  }

  // To be called with the work on each few elements.
  void advance(int elements) {
    const int end = std::min(count_, requested_ + count_ * elements / elements_ + 1);
    for (int i = requested_; i < end; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_[i]), 0, 2);
    }
    requested_ = end;
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  static constexpr int kCapacity = 3072;

  int elements_, count_ = 0, requested_ = 0;
  uintptr_t line_[kCapacity];
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
