// A set of strided arrays that share one shape, reduced to as few dimensions as possible.
#pragma once

#include <cstdint>
#include <utility>

#include "math/portable.h"

namespace torch_ext {

// Dimensions of size one are dropped, so more than this would mean over 2^40 output elements.
constexpr int kMaxDims = 40;

template <int kOperands>
struct Layout {
  struct Dim {
    int64_t size;
    int64_t stride[kOperands];  // In elements; zero for a broadcast or absent operand.
  };

  int dims = 0;
  Dim dim[kMaxDims];  // Innermost first.

  void add(const Dim& next) {
    if (next.size != 1) dim[dims++] = next;
  }

  // Orders the dimensions by the strides of operand 0, and merges neighbours that are contiguous
  // with each other in every operand. At least one dimension is left.
  void simplify() {
    for (int i = 1; i < dims; ++i) {
      for (int j = i; j > 0 && dim[j].stride[0] < dim[j - 1].stride[0]; --j) {
        std::swap(dim[j], dim[j - 1]);
      }
    }
    if (dims == 0) dim[dims++] = Dim{1, {}};
    int last = 0;
    for (int i = 1; i < dims; ++i) {
      bool continues = true;
      for (int k = 0; k < kOperands; ++k) {
        continues &= dim[i].stride[k] == dim[last].size * dim[last].stride[k];
      }
      if (continues) {
        dim[last].size *= dim[i].size;
      } else {
        dim[++last] = dim[i];
      }
    }
    dims = last + 1;
  }

  // The product of the sizes from dimension `first` outwards.
  TORCH_EXT_HOST_DEVICE int64_t count(int first = 0) const {
    int64_t product = 1;
    for (int i = first; i < dims; ++i) product *= dim[i].size;
    return product;
  }

  // Each operand's offset at a flat index over the dimensions from `first` outwards.
  TORCH_EXT_HOST_DEVICE void locate(int64_t index, int first, int64_t (&offset)[kOperands]) const {
    for (int k = 0; k < kOperands; ++k) offset[k] = 0;
    for (int i = first; i < dims; ++i) {
      const int64_t outer = i + 1 < dims ? index / dim[i].size : 0;
      for (int k = 0; k < kOperands; ++k) {
        offset[k] += (index - outer * dim[i].size) * dim[i].stride[k];
      }
      index = outer;
    }
  }
};

}  // namespace torch_ext
