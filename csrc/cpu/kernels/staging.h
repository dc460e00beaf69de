// Kernels compute on contiguous rows of a few types. Anything else is copied to that form a
// cache-sized block at a time, so that no kernel is compiled per dtype or per stride.
#pragma once

#include "math/dtype.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// A matrix in memory. Strides are in elements, and may be zero or negative.
struct Matrix {
  void* data;
  DType dtype;
  int64_t row_stride, column_stride;
};

// Copies with the conversion of Tensor.to, except that a bool destination expects only 0 and 1.
// At least one side has a column stride of one, and the two do not overlap.
void copy_matrix(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
