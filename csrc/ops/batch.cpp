#include "ops/batch.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace torch_ext {

Batch::Batch() {
  const py::gil_scoped_acquire gil;
  static py::handle current_level;
  if (!current_level) {
    py::object function = py::module_::import("torch_ext._compat.vmap").attr("current_level");
    current_level = function.release();
  }
  const py::object level = current_level();
  TORCH_CHECK(!level.is_none(), "torch_ext: a tensor has escaped from a function under vmap");
  level_ = level.cast<int64_t>();
}

bool Batch::varies(const at::Tensor& tensor) const {
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched != nullptr && batched->level() == level_;
}

at::Tensor Batch::samples(const at::Tensor& tensor, int64_t dims) const {
  const auto& batched = *at::functorch::maybeGetBatchedImpl(tensor);
  at::Tensor all = batched.value();
  if (batched.bdim() != 0) all = all.movedim(batched.bdim(), 0);
  while (all.dim() <= dims) all = all.unsqueeze(1);
  return all;
}

at::Tensor Batch::wrap(const at::Tensor& samples) const {
  return at::functorch::makeBatched(samples, 0, level_);
}

}  // namespace torch_ext
