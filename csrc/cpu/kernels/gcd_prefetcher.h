// gcd.cpp works on one tile of rows and columns at a time. This class prefetches the next tile a
// little at a time, so that it arrives during the current tile's arithmetic instead of after it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/kernels/staging.h"
#include "plan/gcd.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class Prefetcher {
 public:
  // Requests are spread over the work on this many elements.
  explicit Prefetcher(int64_t elements) : elements_(elements) {}

  // At most one matrix for each operand, with no negative stride.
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
    Stream& stream = streams_[count_++];
    stream.row = stream.line = reinterpret_cast<uintptr_t>(matrix.data);
    stream.row_bytes = outer.bytes;
    stream.step = std::max(inner.bytes, kLineBytes);
    stream.rows_left = outer.count;
    stream.lines = stream.lines_left =
        ((inner.count - 1) * inner.bytes + stream.step - 1) / stream.step + 1;
    stream.rate = (stream.lines * outer.count * kRateElements + elements_ - 1) / elements_;
  }

  // Call this each time that `elements` more elements are worked on.
  void advance(int elements) {
    for (int i = 0; i < count_; ++i) {
      Stream& stream = streams_[i];
      stream.request((stream.rate * elements + kRateElements - 1) / kRateElements);
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  static constexpr uint64_t kRateElements = 128;

  struct Stream {
    uintptr_t row, line;
    int64_t row_bytes, step;
    int64_t lines;  // Cache lines in each row.
    int64_t rows_left, lines_left;
    uint64_t rate;  // Cache lines for every kRateElements.

    void request(int64_t wanted) {
      while (wanted > 0 && rows_left > 0) {
        const int64_t taken = std::min(wanted, lines_left);
        for (int64_t i = 0; i < taken; ++i) {
          __builtin_prefetch(reinterpret_cast<const void*>(line + i * step), 0, 2);
        }
        wanted -= taken;
        line += taken * step;
        if ((lines_left -= taken) > 0) return;
        line = row += row_bytes;
        lines_left = lines;
        --rows_left;
      }
    }
  };

  int64_t elements_;
  int count_ = 0;
  Stream streams_[GcdPlan::kRoles];
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
