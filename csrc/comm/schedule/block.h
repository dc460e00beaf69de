// A collective divides its data into one block per rank. A block is a range of a tensor's elements
// in row-major order, wherever the tensor's strides put them in memory.
#pragma once

#include <cstdint>
#include <memory>

#include "cpu/reduce.h"
#include "plan/layout.h"

namespace torch_ext::comm {

// The sizes and strides of a non-contiguous tensor, and the kernel that copies its elements.
struct StridedLayout : Layout<1> {
  cpu::RowsKernel* copy_rows;
};

struct Block {
  // The first element; with a layout, the first of the whole tensor.
  char* data = nullptr;
  int64_t count = 0;
  std::shared_ptr<const StridedLayout> layout;  // Null if the elements are contiguous.
  int64_t first = 0;  // With a layout, the index at which the block starts.

  Block slice(int64_t start, int64_t length, int element_bytes) const {
    if (layout) return {data, length, layout, first + start};
    return {data + start * element_bytes, length, nullptr, 0};
  }

  // Copy elements [start, start + length) to and from contiguous memory.
  void read(int64_t start, int64_t length, int element_bytes, char* to) const;
  void write(int64_t start, int64_t length, int element_bytes, const char* from) const;
};

}  // namespace torch_ext::comm
