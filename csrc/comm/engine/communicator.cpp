#include "comm/engine/communicator.h"

#include "comm/engine/agreement.h"

namespace torch_ext::comm {
namespace {

using Buffers = std::vector<std::unique_ptr<char[]>>;

// Points the inputs at private copies, if an output would overwrite them.
Buffers copy_overlapped_inputs(Request& request) {
  Buffers buffers;
  if (!request.overlapping) return buffers;
  for (Block& input : request.inputs) {
    buffers.push_back(std::make_unique_for_overwrite<char[]>(input.count * request.element_bytes));
    input.read(0, input.count, request.element_bytes, buffers.back().get());
    input = {buffers.back().get(), input.count, nullptr, 0};
  }
  return buffers;
}

}  // namespace

Communicator::Communicator(Config config)
    : schedules_(std::move(config.schedules)),
      names_(config.names),
      peers_(config.members, std::move(config.memory), std::move(config.network), config.ring,
             config.interrupted),
      heap_(std::move(config.heap)),
      executor_(peers_, *heap_, config.kernel),
      point_to_point_(peers_, names_) {
  peers_.control().shapes = schedules_->shapes();
}

Communicator::~Communicator() { heap_->close(); }

// Posts the header, calls early(call) while it travels, and body(call, summary) if all headers
// match. A mismatch throws, unless it is in a later part of a coalesced call.
template <typename Early, typename Body>
Summary Communicator::collective(const Header& header, Timeout timeout, Early&& early,
                                 Body&& body) {
  const Call call{peers_.control().finished.load() + 1, timeout};
  try {
    peers_.check(call);
    post_header(peers_, call, header);
    early(call);
    const Summary summary = agree(peers_, call);
    if (summary.all_match()) {
      body(call, summary);
    } else if (!summary.mismatch_is_in_later_part()) {
      peers_.fail(summary.describe_mismatch(peers_.members(), names_));
    }
    peers_.control().finished.store(call.sequence, std::memory_order_release);
    return summary;
  } catch (const Failure&) {
    throw;
  } catch (const std::exception& error) {
    peers_.fail(peers_.own_name() + " failed: " + error.what());
  }
}

void Communicator::run(std::span<Request> requests, Timeout timeout) {
  requests[0].header.kind == Kind::AllToAll ? all_to_all(requests[0], timeout)
                                            : run_parts(requests, timeout);
}

void Communicator::run_parts(std::span<Request> requests, Timeout timeout) {
  uint64_t all_parts = 0;
  for (Request& request : requests) {
    request.header.parts = requests.size();
    if (requests.size() > 1) all_parts = mix(all_parts, digest_of(request.header));
    if (request.overlapping) request.header.heap_offset = kNotShared;
  }
  requests.front().header.all_parts = all_parts;

  bool agreed = true;
  for (Request& request : requests) {
    const bool moves_data = agreed && request.header.count > 0;
    const auto begin = [&](const Call& call, bool shared) {
      const int64_t bytes = request.header.count * request.element_bytes;
      executor_.begin(call, schedules_->choose(request.collective, shared, bytes), request);
    };
    // With a shared input here, the schedule depends on what the other ranks have.
    const bool known = request.header.heap_offset == kNotShared;
    Buffers copies;
    const auto early = [&](const Call& call) {
      if (moves_data) copies = copy_overlapped_inputs(request);
      if (moves_data && known) begin(call, false);
    };
    const auto execute = [&](const Call& call, const Summary& summary) {
      if (moves_data && !known) begin(call, summary.all_shared);
      if (moves_data) executor_.finish();
    };
    // Once a later part is known to mismatch, the parts are only compared, to find which one.
    agreed &= collective(request.header, timeout, early, execute).all_match();
  }
  if (!agreed) peers_.fail("ranks disagree on the tensors that they coalesce");
}

void Communicator::run(const Header& header, Timeout timeout) {
  collective(header, timeout, [](const Call&) {}, [](const Call&, const Summary&) {});
}

void Communicator::all_to_all(Request& request, Timeout timeout) {
  // On one host the headers tell whether the sizes match.
  const bool one_host = peers_.members().hosts().size() == 1;
  if (!one_host) compare_sizes(request, timeout);
  bool sizes_match = true;
  Buffers copies;
  const auto early = [&](const Call&) { copies = copy_overlapped_inputs(request); };
  collective(request.header, timeout, early, [&](const Call& call, const Summary& summary) {
    sizes_match = !one_host || summary.split_sum == 0;
    request.longest_block = summary.max_count;
    if (!sizes_match || request.longest_block == 0) return;
    executor_.begin(call, schedules_->choose(Collective::AllToAll, false, 0), request);
    executor_.finish();
  });
  if (!sizes_match) compare_sizes(request, timeout);
}

// Gathers every rank's sizes, and fails if a rank sends another size than its peer expects.
void Communicator::compare_sizes(const Request& request, Timeout timeout) {
  const Members& members = peers_.members();
  const int size = members.size();
  struct Counts {
    int64_t sent, expected;
  };
  std::vector<Counts> table(int64_t{size} * size);
  Request gather;
  gather.header.kind = request.header.kind;
  gather.header.dtype = request.header.dtype;
  gather.collective = Collective::AllGather;
  gather.element_bytes = sizeof(Counts);
  gather.inputs.resize(size);
  for (int rank = 0; rank < size; ++rank) {
    table[members.rank() * size + rank] = {request.inputs[rank].count, request.outputs[rank].count};
    gather.outputs.push_back({reinterpret_cast<char*>(&table[rank * size]), size, nullptr, 0});
  }
  gather.inputs[members.rank()] = gather.outputs[members.rank()];
  gather.describe_blocks();
  run_parts({&gather, 1}, timeout);

  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const int64_t sent = table[from * size + to].sent;
      const int64_t expected = table[to * size + from].expected;
      if (sent == expected) continue;
      peers_.fail("ranks disagree on size: " + members.name(from) + " sends " +
                  std::to_string(sent) + " elements to " + members.name(to) + ", which expects " +
                  std::to_string(expected));
    }
  }
}

}  // namespace torch_ext::comm
