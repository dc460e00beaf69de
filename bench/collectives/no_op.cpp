// A backend that does nothing, not even make a Work. Its time is all torch.distributed's own.

#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

using namespace c10d;
using at::Tensor;
using WorkPointer = c10::intrusive_ptr<Work>;

struct NoOp : Backend {
  using Backend::Backend;

  const std::string getBackendName() const override { return "no_op"; }
  WorkPointer allreduce(std::vector<Tensor>&, const AllreduceOptions&) override { return {}; }
  WorkPointer _allgather_base(Tensor&, Tensor&, const AllgatherOptions&) override { return {}; }
  WorkPointer _reduce_scatter_base(Tensor&, Tensor&, const ReduceScatterOptions&) override {
    return {};
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("create", [](int rank, int size) -> c10::intrusive_ptr<Backend> {
    return c10::make_intrusive<NoOp>(rank, size);
  });
}
