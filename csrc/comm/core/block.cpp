#include "comm/core/block.h"

#include <algorithm>
#include <cstring>

namespace torch_ext::comm {
namespace {

// Moves `rows` runs of `columns` elements between the tensor and packed memory.
template <int kBytes, bool kWrite>
void move_rows(char* tensor, int64_t row_stride, int64_t column_stride, char* packed, int64_t rows,
               int64_t columns) {
  const auto move = [&](int64_t row, int64_t column, size_t bytes) {
    char* there = tensor + (row * row_stride + column * column_stride) * kBytes;
    char* here = packed + (row * columns + column) * kBytes;
    std::memcpy(kWrite ? there : here, kWrite ? here : there, bytes);
  };
  if (column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) move(row, 0, columns * kBytes);
    return;
  }
  // In a transposed tensor the rows share cache lines, so they advance together, in strips.
  const int64_t strip = rows > 1 && row_stride < column_stride ? 8 : columns;
  for (int64_t first = 0; first < columns; first += strip) {
    const int64_t last = std::min(first + strip, columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < last; ++column) move(row, column, kBytes);
    }
  }
}

template <int kBytes, bool kWrite>
void move_strided(const Block& block, int64_t index, int64_t length, char* packed) {
  const Layout<1>& layout = *block.layout;
  const auto inner = layout.dim[0];
  const auto outer = layout.dims > 1 ? layout.dim[1] : Layout<1>::Dim{1, {0}};
  for (const int64_t end = index + length; index < end;) {
    int64_t offset[1];
    layout.locate(index, 0, offset);
    const int64_t columns = std::min(inner.size - index % inner.size, end - index);
    const int64_t rows_left = outer.size - index / inner.size % outer.size;
    const int64_t rows = columns < inner.size ? 1 : std::min(rows_left, (end - index) / columns);
    move_rows<kBytes, kWrite>(block.data + offset[0] * kBytes, outer.stride[0], inner.stride[0],
                              packed, rows, columns);
    index += rows * columns;
    packed += rows * columns * kBytes;
  }
}

template <bool kWrite>
void move_elements(const Block& block, int64_t start, int64_t length, int bytes, char* packed) {
  if (length == 0) return;
  if (!block.layout) {
    char* there = block.data + start * bytes;
    std::memmove(kWrite ? there : packed, kWrite ? packed : there, length * bytes);
    return;
  }
  const auto move = bytes == 1   ? move_strided<1, kWrite>
                    : bytes == 2 ? move_strided<2, kWrite>
                    : bytes == 4 ? move_strided<4, kWrite>
                    : bytes == 8 ? move_strided<8, kWrite>
                                 : move_strided<16, kWrite>;
  move(block, block.first + start, length, packed);
}

}  // namespace

void Block::read(int64_t start, int64_t length, int element_bytes, char* to) const {
  move_elements<false>(*this, start, length, element_bytes, to);
}

void Block::write(int64_t start, int64_t length, int element_bytes, const char* from) const {
  move_elements<true>(*this, start, length, element_bytes, const_cast<char*>(from));
}

}  // namespace torch_ext::comm
