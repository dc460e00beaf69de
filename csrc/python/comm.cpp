// torch_ext._C.comm, which torch_ext/distributed calls once per group.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "comm/c10d/arguments.h"
#include "comm/c10d/backend.h"

#include "comm/c10d/gloo.h"
#include "comm/c10d/session.h"

namespace py = pybind11;

namespace torch_ext::comm {
namespace {

using Hosts = std::vector<std::vector<int>>;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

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
ScheduleTable read_schedule_table(py::handle choices, int own_rank) {
  ScheduleTable schedules;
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
    schedules.add(shared, field<int64_t>(choice, "from_bytes"), std::move(schedule));
  }
  return schedules;
}

BackendPointer create_backend(int rank, Hosts hosts, std::vector<int> global_ranks,
                              py::handle choices, int staging_file, int heap_file,
                              BackendPointer gloo, std::optional<BackendPointer> ring,
                              Timeout timeout) {
  Members members(rank, std::move(hosts), std::move(global_ranks));
  ScheduleTable schedules = read_schedule_table(choices, rank);
  const py::gil_scoped_release released;
  auto memory =
      std::make_shared<HostMemory>(SharedFile(staging_file), members.local_size(),
                                   std::vector{members.local_rank()}, schedules.staging_bytes());
  return make_backend(
      {std::move(members), std::move(schedules), std::move(memory), heap_file,
       gloo_network(std::move(gloo)), ring ? gloo_network(std::move(*ring)) : nullptr,
       /*kernel=*/nullptr, kCodeNames, &interrupted},
      timeout);
}

}  // namespace

void bind(py::module_& parent) {
  py::module_ module = parent.def_submodule("comm");
  module.def("create_backend", &create_backend);
  module.def("drain_all", [](bool failed) {
    Session::drain_all(failed);
    rethrow_interrupt();
  });
}

}  // namespace torch_ext::comm
