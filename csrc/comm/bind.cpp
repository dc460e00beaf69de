// torch_ext._C.comm, which torch_ext/distributed calls once per group.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "comm/arguments.h"
#include "comm/backend.h"
#include "comm/core/thread_group.h"
#include "comm/gloo.h"
#include "comm/session.h"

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
  // In the order of Action.
  constexpr std::string_view kClasses[] = {"Copy", "Reduce",  "Signal", "Wait",
                                           "Send", "Receive", "Finish"};
  const auto name = field<std::string>(py::type::of(from), "__name__");
  const auto* found = std::find(std::begin(kClasses), std::end(kClasses), name);
  if (found == std::end(kClasses)) throw py::type_error(name + " is no step of a schedule");

  Step step{static_cast<Action>(found - kClasses)};
  const auto has = [&](const char* name) { return py::hasattr(from, name); };
  step.lag = field<int>(from, "lag");
  if (has("tag")) step.tag = field<int>(from, "tag");
  if (has("back")) step.back = field<int>(from, "back");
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
Repertoire read_repertoire(py::handle choices, int own_rank) {
  Repertoire repertoire;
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
    repertoire.add(shared, field<int64_t>(choice, "from_bytes"), std::move(schedule));
  }
  return repertoire;
}

BackendPointer create_backend(int rank, Hosts hosts, std::vector<int> global_ranks,
                              py::handle choices, int staging_file, int heap_file,
                              BackendPointer gloo, std::optional<BackendPointer> ring,
                              Timeout timeout) {
  Members members(rank, std::move(hosts), std::move(global_ranks));
  Repertoire repertoire = read_repertoire(choices, rank);
  const py::gil_scoped_release released;
  auto memory =
      std::make_shared<HostMemory>(SharedFile(staging_file), members.seats(),
                                   std::vector{members.seat()}, repertoire.staging_bytes());
  return make_backend(
      {std::move(members), std::move(repertoire), std::move(memory), heap_file,
       gloo_network(std::move(gloo)), ring ? gloo_network(std::move(*ring)) : nullptr,
       TORCH_EXT_FOR_CURRENT_ISA(run_batch), kVocabulary, &interrupted},
      timeout);
}

// A group whose ranks are threads. Each rank's thread calls `run`.
class ThreadGroup {
 public:
  ThreadGroup(const Hosts& hosts, const std::vector<py::object>& choices) {
    std::vector<Repertoire> repertoires;
    for (size_t rank = 0; rank < choices.size(); ++rank) {
      repertoires.push_back(read_repertoire(choices[rank], rank));
    }
    ranks_ = connect_threads(hosts, std::move(repertoires), TORCH_EXT_FOR_CURRENT_ISA(run_batch),
                             kVocabulary);
  }

  at::Tensor empty(int rank, int64_t count, const at::Tensor& model) {
    return shared_tensor(ranks_.at(rank)->heap(), count, model.scalar_type());
  }

  // Sums. A tensor with every block holds them one after another, with these lengths.
  void run(int rank, int collective, const at::Tensor& output, const at::Tensor& input,
           const std::vector<int64_t>& counts, Timeout timeout) {
    Communicator& communicator = *ranks_.at(rank);
    const Arguments arguments(static_cast<Kind>(collective), rank, ranks_.size(),
                              &communicator.heap());
    Request request = static_cast<Collective>(collective) == Collective::AllGather
                          ? arguments.all_gather(output.split_with_sizes(counts), input)
                          : arguments.reduce_scatter(own_part(collective, output, counts, rank),
                                                     input.split_with_sizes(counts), Op{});
    if (static_cast<Collective>(collective) == Collective::AllReduce) {
      request.collective = Collective::AllReduce;
      request.outputs = request.inputs;
    }
    request.header.heap_offset = arguments.heap_offset(input);
    reporting_failure(name_of(request.header.kind),
                      [&] { communicator.run({&request, 1}, timeout); });
  }

 private:
  static at::Tensor own_part(int collective, const at::Tensor& output,
                             const std::vector<int64_t>& counts, int rank) {
    const bool whole = static_cast<Collective>(collective) == Collective::AllReduce;
    return whole ? output.split_with_sizes(counts).at(rank) : output;
  }

  std::vector<std::unique_ptr<Communicator>> ranks_;
};

}  // namespace

void bind(py::module_& parent) {
  py::module_ module = parent.def_submodule("comm");
  module.def("create_backend", &create_backend);
  module.def("settle_all", [](bool failed) {
    Session::settle_all(failed);
    rethrow_interrupt();
  });
  py::class_<ThreadGroup>(module, "ThreadGroup")
      .def(py::init<const Hosts&, const std::vector<py::object>&>())
      .def("empty", &ThreadGroup::empty)
      .def("run", &ThreadGroup::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace torch_ext::comm
