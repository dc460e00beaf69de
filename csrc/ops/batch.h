// One level of vmap, as a rule at the FuncTorchBatched key sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace torch_ext {

// While it exists, calls go on below this level.
class Batch {
 public:
  Batch();

  // Whether the tensor, which may be undefined, differs from sample to sample.
  bool varies(const at::Tensor& tensor) const;

  // All samples of a tensor that varies, along a first dimension. Each gets leading dimensions of
  // size one until it has `dims`.
  at::Tensor samples(const at::Tensor& tensor, int64_t dims = 0) const;

  // The reverse: from samples along the first dimension.
  at::Tensor wrap(const at::Tensor& samples) const;

 private:
  c10::impl::ExcludeDispatchKeyGuard below_{c10::DispatchKey::FuncTorchBatched};
  int64_t level_;
};

}  // namespace torch_ext
