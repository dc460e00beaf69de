// What every op does before it calls a kernel: check its tensors, and allocate the output.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "math/dtype.h"
#include "ops/overlap.h"

namespace torch_ext {

// The dispatch keys of a kernel that checks, allocates and computes. Under Meta it is the fake
// kernel. Nested tensors reach it only to get a clear error.
constexpr c10::DispatchKey kComputingKeys[] = {
    c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta,
    c10::DispatchKey::CompositeImplicitAutogradNestedTensor};
// The dispatch keys of an overload that is written in terms of other ops. The last two make vmap
// and functionalization see those ops.
constexpr c10::DispatchKey kCompositeKeys[] = {c10::DispatchKey::CompositeImplicitAutograd,
                                               c10::DispatchKey::FuncTorchBatched,
                                               c10::DispatchKey::Functionalize};

// The dtype's name as users spell it, such as "float32".
std::string dtype_name(at::ScalarType type);

// Raises for a dtype that the op's kernels do not read.
DType kernel_dtype(const char* op, at::ScalarType type, bool takes_float8 = false);

// Raises unless the tensor is an ordinary strided one.
void check_strided(const char* op, const char* name, const at::Tensor& tensor);

// A 0-d CPU tensor. As in torch, it may be combined with tensors on any device.
inline bool is_host_scalar(const at::Tensor& tensor) {
  return tensor.dim() == 0 && tensor.is_cpu();
}

void check_same_device(const char* op, const char* name, const at::Tensor& tensor,
                       const char* other_name, const at::Tensor& other);

// Whether a kernel may use the tensor's memory as it is: the tensor is not being traced,
// transformed or subclassed, and is no lazily negated or conjugated view.
bool is_plain_memory(const at::Tensor& tensor);

// Resizes an empty `out`. Raises if it has another shape, or overlaps itself.
void prepare_out(const char* op, const at::Tensor& out, c10::SymIntArrayRef shape);

// Uninitialised; contiguous unless strides are given.
at::Tensor new_output(c10::SymIntArrayRef shape, at::ScalarType type, c10::Device device,
                      std::optional<c10::SymIntArrayRef> strides = std::nullopt);

}  // namespace torch_ext
