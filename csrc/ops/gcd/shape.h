// The shape and strides of an elementwise result, for real and symbolic sizes alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torch_ext::gcd {

// Raises if the shapes do not broadcast.
at::SymDimVector broadcast_shape(const char* op, c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// Dense strides in the operand's own order, or nullopt if it is broadcast to `shape` or expanded.
std::optional<at::SymDimVector> strides_like(const at::Tensor& operand, c10::SymIntArrayRef shape);

}  // namespace torch_ext::gcd
