// One level of vmap, as a rule at the FuncTorchBatched key sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace torch_ext {

// While a Batch exists, ops skip the FuncTorchBatched key, so they run below this level of vmap.
class Batch {
 public:
  Batch();

  // Whether the tensor, which may be undefined, differs from sample to sample.
  bool varies(const at::Tensor& tensor) const;

  // Unwraps a tensor that varies, with the batch dimension first. Dimensions of size one are
  // inserted after it until each sample has at least `dims`.
  at::Tensor samples(const at::Tensor& tensor, int64_t dims = 0) const;

  // The inverse of samples(): makes a batched tensor whose batch dimension is the first.
  at::Tensor wrap(const at::Tensor& samples) const;

 private:
  c10::impl::ExcludeDispatchKeyGuard below_{c10::DispatchKey::FuncTorchBatched};
  int64_t level_;
};

}  // namespace torch_ext
