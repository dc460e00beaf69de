// torch_ext._C.comm, through which torch_ext/distributed/runtime creates a backend.

#include <ATen/PythonTorchFunctionTLS.h>

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/c10d/backend.h"
#include "comm/c10d/gloo.h"
#include "comm/c10d/session.h"
#include "ops/operands.h"

namespace py = pybind11;

namespace torch_ext::comm {
namespace {

template <typename T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

Place read_place(py::handle place, int own_rank) {
  return {static_cast<Buffer>(field<int>(place, "buffer")), field<int>(place, "slot"),
          field<std::optional<int>>(place, "rank").value_or(own_rank)};
}

Step read_step(py::handle from, int own_rank) {
  const auto name = field<std::string>(py::type::of(from), "__name__");
  const auto* found = std::find(std::begin(kActionNames), std::end(kActionNames), name);
  if (found == std::end(kActionNames)) throw py::type_error(name + " is no step of a schedule");

  Step step{static_cast<Action>(found - kActionNames)};
  const auto has = [&](const char* name) { return py::hasattr(from, name); };
  step.lag = field<int>(from, "lag");
  if (has("tag")) step.tag = field<int>(from, "tag");
  if (has("blocks")) step.blocks = field<std::vector<int>>(from, "blocks");
  if (has("peers")) step.peers = field<std::vector<int>>(from, "peers");
  if (has("peer")) step.peers = {field<int>(from, "peer")};
  if (has("target")) step.target = read_place(from.attr("target"), own_rank);
  if (has("source")) step.sources = {read_place(from.attr("source"), own_rank)};
  if (has("sources")) {
    for (py::handle place : from.attr("sources"))
      step.sources.push_back(read_place(place, own_rank));
  }
  return step;
}

// `choices` holds pairs: whether the inputs are shared, and a Choice.
std::shared_ptr<ScheduleTable> read_schedule_table(py::handle choices, int own_rank) {
  auto schedules = std::make_shared<ScheduleTable>();
  for (py::handle entry : choices) {
    const auto [shared, choice] = entry.cast<std::pair<bool, py::object>>();
    const py::object from = choice.attr("schedule");
    Schedule schedule{static_cast<Collective>(field<int>(from, "collective")),
                      {},
                      field<int>(from, "stage_slots"),
                      field<int>(from, "partial_slots"),
                      field<int>(from, "depth"),
                      field<int64_t>(from, "chunk_bytes"),
                      field<bool>(from, "shared")};
    for (py::handle step : from.attr("steps")) schedule.steps.push_back(read_step(step, own_rank));
    schedules->add(shared, field<int64_t>(choice, "from_bytes"), std::move(schedule));
  }
  return schedules;
}

// torch_ext/distributed/runtime/backend.py has the meaning of the arguments.
BackendPointer create_backend(int rank, std::vector<std::vector<int>> hosts,
                              std::vector<int> global_ranks,
                              std::shared_ptr<ScheduleTable> schedules, std::pair<int, int> files,
                              int64_t max_file_bytes, std::optional<BackendPointer> gloo,
                              const std::map<int, int>& ring, Timeout timeout, bool recorded,
                              py::handle create_subgroup) {
  // Never released, because a backend may be destroyed without the GIL.
  create_subgroup.inc_ref();
  const auto call_python = [create_subgroup](auto... arguments) {
    const py::gil_scoped_acquire gil;
    return create_subgroup(arguments...).template cast<BackendPointer>();
  };
  const py::gil_scoped_release released;
  const Members members(rank, std::move(hosts), std::move(global_ranks));
  schedules->check_bounds(members);
  const int local_size = members.local_size();
  Communicator::Config config{
      members, schedules,
      std::make_shared<HostMemory>(files.first, local_size, schedules->staging_bytes()),
      std::make_shared<SharedHeap>(files.second, max_file_bytes, local_size, members.local_rank()),
      gloo ? gloo_network(std::move(*gloo)) : nullptr};
  for (const auto& [peer, socket] : ring) config.ring.push_back({peer, socket});
  return make_backend(std::move(config), {timeout, recorded, call_python});
}

// all_reduce(group, tensor, op), without torch's Python wrapper and dispatcher, which take several
// times as long as a small all-reduce. An `op` of None is SUM. Returns False, having done nothing,
// for a group with another backend, for arguments of other types, and for a call that a tensor
// subclass or a mode might want to see.
PyObject* all_reduce(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3, "all_reduce: takes a group, a tensor and an op");
  py::detail::make_caster<c10d::ProcessGroup> group;
  if (!THPVariable_CheckExact(arguments[1]) || at::impl::torch_function_mode_enabled() ||
      !group.load(arguments[0], /*convert=*/false)) {
    Py_RETURN_FALSE;
  }
  std::vector<at::Tensor> tensors{THPVariable_Unpack(arguments[1])};
  const BackendPointer backend = our_backend(py::detail::cast_op<c10d::ProcessGroup&>(group));
  if (!backend || !tensors[0].is_cpu() || !is_plain_memory(tensors[0])) Py_RETURN_FALSE;
  c10d::AllreduceOptions options;
  options.asyncOp = false;
  using OpType = c10d::ReduceOp::RedOpType;
  if (const py::handle op = arguments[2]; op.is_none()) {
    options.reduceOp = c10d::ReduceOp::SUM;
  } else if (py::isinstance<OpType>(op)) {
    options.reduceOp = op.cast<OpType>();
  } else if (py::type::of(op).is(py::type::of<c10d::ReduceOp>())) {
    options.reduceOp = op.cast<c10d::ReduceOp>();
  } else {
    Py_RETURN_FALSE;
  }
  {
    const py::gil_scoped_release released;
    backend->allreduce(tensors, options);
  }
  Py_RETURN_TRUE;
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind(py::module_& parent) {
  py::module_ module = parent.def_submodule("comm");
  py::class_<ScheduleTable, std::shared_ptr<ScheduleTable>>(module, "ScheduleTable")
      .def(py::init(&read_schedule_table));
  module.def("create_backend", &create_backend);
  module.def("drain_all", [](bool failed) {
    Session::drain_all(failed);
    rethrow_interrupt();
  });
  static PyMethodDef methods[] = {
      {"all_reduce", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&all_reduce)),
       METH_FASTCALL, nullptr},
      {}};
  PyModule_AddFunctions(module.ptr(), methods);
}

}  // namespace torch_ext::comm
