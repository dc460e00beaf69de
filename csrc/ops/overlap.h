// Whether strided tensors share memory. Torch's own checks give up on any that are not dense.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext {

// Whether two of the tensor's indices may name one element.
bool overlaps_itself(const at::Tensor& tensor);

enum class Overlap { None, Same, Partial };

// Same means element for element. Partial means that the two may share memory in another way.
Overlap overlap_of(const at::Tensor& a, const at::Tensor& b);

}  // namespace torch_ext
