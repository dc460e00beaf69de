#include "comm/engine/communicator.h"

#include "comm/engine/agreement.h"

namespace torch_ext::comm {
namespace {

constexpr int kExchangeTag = kAgreementTag + 1;
static_assert(kExchangeTag < kTagsInUse);

// Private contiguous copies of blocks.
class Copies {
 public:
  Block reserve(const Block& block, int element_bytes) {
    memory_.push_back(std::make_unique_for_overwrite<char[]>(block.count * element_bytes));
    return {memory_.back().get(), block.count, nullptr, 0};
  }

  Block copy(const Block& block, int element_bytes) {
    const Block result = reserve(block, element_bytes);
    block.read(0, block.count, element_bytes, result.data);
    return result;
  }

 private:
  std::vector<std::unique_ptr<char[]>> memory_;
};

ScheduleTable checked(ScheduleTable schedules, const Members& members) {
  schedules.check_bounds(members);
  return schedules;
}

}  // namespace

Communicator::Communicator(Config config)
    : schedules_(checked(std::move(config.schedules), config.members)),
      names_(config.names),
      peers_(config.members, std::move(config.memory), std::move(config.network),
             std::move(config.ring), config.interrupted),
      heap_(std::make_shared<SharedHeap>(config.heap_file, config.members.local_size(),
                                         config.members.local_rank())),
      executor_(peers_, *heap_, config.kernel) {}

Communicator::~Communicator() { heap_->close(); }

// Posts the header, calls early(call) while it travels, and body(call, summary) if all headers
// match. A mismatch throws, unless it is in a later part of a coalesced call.
template <typename Early, typename Body>
Summary Communicator::collective(const Header& header, Timeout timeout, Early&& early,
                                 Body&& body) {
  const Call call{collectives_finished() + 1, timeout};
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
    const Members& members = peers_.members();
    peers_.fail(members.name(members.rank()) + " failed: " + error.what());
  }
}

void Communicator::run(std::span<Request> requests, Timeout timeout) {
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
      executor_.begin(call, schedules_.choose(request.collective, shared, bytes), request);
    };
    // With a shared input here, the schedule depends on what the other ranks have.
    const bool known = request.header.heap_offset == kNotShared;
    Copies copies;
    const auto early = [&](const Call& call) {
      if (moves_data && request.overlapping) {
        for (Block& input : request.inputs) input = copies.copy(input, request.element_bytes);
      }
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

void Communicator::run(const Header& header, Timeout timeout,
                       const std::function<void(const Call&)>& move_data) {
  collective(
      header, timeout, [](const Call&) {},
      [&](const Call& call, const Summary&) {
        if (move_data) move_data(call);
      });
}

void Communicator::exchange(const Request& request, bool check_sizes, Timeout timeout) {
  if (check_sizes) {
    run(request.header, timeout);
    compare_sizes(request, timeout);
  }
  run(request.header, timeout, [&](const Call& call) { move_blocks(call, request); });
}

// Gloo would abort the process on a message that is too long, and ignore one that is too short.
void Communicator::compare_sizes(const Request& request, Timeout timeout) {
  const Members& members = peers_.members();
  const int size = members.size();
  struct Counts {
    int64_t sent, expected;
  };
  std::vector<Counts> table(int64_t{size} * size);
  Request gather;
  gather.header.kind = request.header.kind;
  gather.collective = Collective::AllGather;
  gather.element_bytes = sizeof(Counts);
  gather.inputs.resize(size);
  for (int rank = 0; rank < size; ++rank) {
    table[members.rank() * size + rank] = {request.inputs[rank].count, request.outputs[rank].count};
    gather.outputs.push_back({reinterpret_cast<char*>(&table[rank * size]), size, nullptr, 0});
  }
  gather.inputs[members.rank()] = gather.outputs[members.rank()];
  gather.describe_blocks();
  run({&gather, 1}, timeout);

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

void Communicator::move_blocks(const Call& call, const Request& request) {
  const int size = peers_.members().size(), rank = peers_.members().rank();
  const int bytes = request.element_bytes;
  Copies copies;
  std::vector<Block> inputs = request.inputs, outputs = request.outputs;
  for (int peer = 0; peer < size; ++peer) {
    if (inputs[peer].layout || request.overlapping) inputs[peer] = copies.copy(inputs[peer], bytes);
    if (outputs[peer].layout) outputs[peer] = copies.reserve(outputs[peer], bytes);
  }
  std::vector<Message> messages;
  for (int distance = 1; distance < size; ++distance) {
    const int from = (rank + size - distance) % size, to = (rank + distance) % size;
    if (const Block& block = outputs[from]; block.count > 0) {
      messages.push_back(peers_.receive(call, from, kExchangeTag, block.data, block.count * bytes));
    }
    if (const Block& block = inputs[to]; block.count > 0) {
      messages.push_back(peers_.send(call, to, kExchangeTag, block.data, block.count * bytes));
    }
  }
  outputs[rank].write(0, outputs[rank].count, bytes, inputs[rank].data);
  for (const Message& message : messages) peers_.await(call, message);
  for (int peer = 0; peer < size; ++peer) {
    const Block& output = request.outputs[peer];
    if (output.layout) output.write(0, output.count, bytes, outputs[peer].data);
  }
}

}  // namespace torch_ext::comm
