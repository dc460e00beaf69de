#include "comm/schedule/block.h"

#include <algorithm>
#include <cstring>

namespace torch_ext::comm {
namespace {

template <bool kWrite>
void move_elements(const Block& block, int64_t start, int64_t length, int bytes, char* packed) {
  if (length == 0) return;
  if (!block.layout) {
    char* there = block.data + start * bytes;
    std::memmove(kWrite ? there : packed, kWrite ? packed : there, length * bytes);
    return;
  }
  const StridedLayout& layout = *block.layout;
  const auto inner = layout.dim[0];
  const auto outer = layout.dims > 1 ? layout.dim[1] : Layout<1>::Dim{1, {0}};
  for (int64_t index = block.first + start, end = index + length; index < end;) {
    int64_t offset[1];
    layout.locate(index, 0, offset);
    const int64_t columns = std::min(inner.size - index % inner.size, end - index);
    const int64_t rows_left = outer.size - index / inner.size % outer.size;
    const int64_t rows = columns < inner.size ? 1 : std::min(rows_left, (end - index) / columns);
    const cpu::StridedRows there{block.data + offset[0] * bytes, outer.stride[0], inner.stride[0]};
    const cpu::StridedRows here{packed, columns, 1};
    layout.copy_rows(kWrite ? there : here, kWrite ? here : there, rows, columns, bytes);
    index += rows * columns;
    packed += rows * columns * bytes;
  }
}

}  // namespace

void Block::read(int64_t start, int64_t length, int element_bytes, char* to) const {
  move_elements<false>(*this, start, length, element_bytes, to);
}

void Block::write(int64_t start, int64_t length, int element_bytes, const char* from) const {
  move_elements<true>(*this, start, length, element_bytes, const_cast<char*>(from));
}

}  // namespace torch_ext::comm
