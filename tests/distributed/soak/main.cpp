// Runs the engine with ranks as threads, for ThreadSanitizer. test_protocol.py builds it, and
// writes a topology and its schedules to its input. Each life of the group ends with one rank's
// fault.

#include <cstring>
#include <iostream>
#include <random>
#include <thread>

#include "comm/engine/job_queue.h"
#include "thread_group.h"

using namespace torch_ext;
using namespace torch_ext::comm;

namespace {

constexpr Timeout kTimeout{60'000};

int64_t next() {
  int64_t value = 0;
  std::cin >> value;
  return value;
}

template <typename Read>
auto list_of(Read read) {
  std::vector<decltype(read())> items(next());
  for (auto& item : items) item = read();
  return items;
}

std::vector<int> numbers() {
  return list_of([] { return static_cast<int>(next()); });
}

Place read_place() { return {Buffer(next()), int(next()), int(next())}; }

Step read_step() {
  return {Action(next()), int(next()),  int(next()),        numbers(),
          numbers(),      read_place(), list_of(read_place)};
}

ScheduleTable read_schedule_table() {
  ScheduleTable schedules;
  for (int64_t left = next(); left > 0; --left) {
    const int64_t shared = next(), from_bytes = next();
    schedules.add(
        shared, from_bytes,
        {Collective(next()), list_of(read_step), next(), next(), next(), next(), next() != 0});
  }
  return schedules;
}

void sum(const cpu::ReduceTask& task) {
  for (int64_t i = 0; i < task.count; ++i) {
    uint32_t total = 0;
    for (int64_t s = 0; s < task.source_count; ++s) {
      total += reinterpret_cast<const uint32_t*>(task.sources[s].data)[i];
    }
    reinterpret_cast<uint32_t*>(task.target.data)[i] = total;
  }
}

// The last copy first, because the real kernel keeps no order among them either.
void run_batch(const cpu::ReduceTask* task, cpu::CopyTask* copies, int count) {
  if (task) sum(*task);
  while (count-- > 0) std::memcpy(copies[count].target, copies[count].source, copies[count].bytes);
}

void require(bool holds, const std::string& fault) {
  if (holds) return;
  std::cerr << fault << std::endl;
  std::_Exit(1);
}

uint32_t element(uint32_t seed, int from, int to, int64_t index) {
  return mix(mix(mix(seed, from), to), index);
}

Block block_of(std::vector<uint32_t>& data) {
  return {reinterpret_cast<char*>(data.data()), std::ssize(data), nullptr, 0};
}

std::vector<uint32_t> message(uint32_t seed, int from, int to, int64_t count) {
  std::vector<uint32_t> data(count);
  for (int64_t i = 0; i < count; ++i) data[i] = element(seed, from, to, i);
  return data;
}

void run_all_to_all(Communicator& communicator, uint32_t seed) {
  const int size = communicator.peers().members().size();
  const int rank = communicator.peers().members().rank();
  const auto between = [&](int from, int to) {
    return message(seed, from, to, element(seed, from, to, -1) % (seed % 3 ? 20 : 400));
  };
  Request request;
  request.header.kind = Kind::AllToAll;
  request.collective = Collective::AllToAll;
  request.element_bytes = 4;
  std::vector<std::vector<uint32_t>> inputs(size), outputs(size);
  for (int peer = 0; peer < size; ++peer) {
    inputs[peer] = between(rank, peer);
    outputs[peer].resize(between(peer, rank).size());
    request.inputs.push_back(block_of(inputs[peer]));
    request.outputs.push_back(block_of(outputs[peer]));
  }
  request.describe_all_to_all(rank);
  communicator.run({&request, 1}, kTimeout);
  for (int peer = 0; peer < size; ++peer) {
    require(outputs[peer] == between(peer, rank), "a wrong result in an all-to-all");
  }
}

struct SoakMessage : PendingOperation {
  void on_done() override { called_back = true; }

  std::vector<uint32_t> data;
  std::atomic<bool> called_back{false};
};

// Every rank draws the same messages, and posts its own ends of them in an order of its own. It
// then waits for some, and leaves the others to the background thread.
void exchange_messages(Communicator& communicator, uint32_t seed, std::mt19937& own) {
  const int size = communicator.peers().members().size();
  const int rank = communicator.peers().members().rank();
  std::mt19937 draw(seed);
  std::vector<std::shared_ptr<SoakMessage>> messages;
  for (int i = 0; i < 2 * size; ++i) {
    const int from = draw() % size, to = (from + 1 + draw() % (size - 1)) % size;
    const int64_t count = draw() % (draw() % 100 == 0 ? 300'000 : draw() % 4 == 0 ? 20'000 : 50);
    if (rank != from && rank != to) continue;
    SoakMessage& each = *messages.emplace_back(std::make_shared<SoakMessage>());
    each.sending = rank == from;
    each.peer = each.sending ? to : own() % 3 == 0 ? kAnyPeer : from;
    each.tag = seed * 2 * size + i;
    each.data = each.sending ? message(each.tag, from, to, count) : std::vector<uint32_t>(count);
    each.element_bytes = 4;
    each.block = block_of(each.data);
    each.timeout = kTimeout;
  }
  std::ranges::shuffle(messages, own);
  PointToPoint& point_to_point = communicator.point_to_point();
  for (const auto& each : messages) point_to_point.post(each);
  for (const auto& each : messages) {
    if (own() % 3 != 0) {
      point_to_point.wait(*each);
    } else if (point_to_point.request_callback(*each, own() % 2)) {
      while (!each->called_back) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    require(each->error.empty(), "a message failed: " + each->error);
    require(each->sending || each->data == message(each->tag, each->peer, rank, each->data.size()),
            "a wrong result in a message");
  }
}

// Draws the same collective on every rank from the same seed, runs it and checks it.
void run_one(Communicator& communicator, uint32_t seed, bool with_another_size) {
  const Members& members = communicator.peers().members();
  const int size = members.size(), rank = members.rank();
  std::mt19937 draw(seed);
  const auto collective = Collective(draw() % (kCollectiveCount));
  if (collective == Collective::AllToAll) return run_all_to_all(communicator, seed);
  const bool shared = draw() % 3 == 0, gathers = collective == Collective::AllGather;
  const int longest = draw() % 4 == 0 ? 400 : 20;
  std::vector<int64_t> starts{0};
  for (int block = 0; block < size; ++block) {
    starts.push_back(starts.back() + draw() % longest + with_another_size);
  }
  const auto value = [&](int from, int64_t i) -> uint32_t { return mix(mix(seed, from), i); };

  // In place, which is the most that a schedule has to allow for.
  const auto allocation = communicator.heap().allocate(4 * starts.back());
  auto* data = reinterpret_cast<uint32_t*>(allocation->data());
  for (int64_t i = 0; i < starts.back(); ++i) data[i] = value(rank, i);
  Request request;
  request.header.kind = Kind(collective);
  request.collective = collective;
  request.element_bytes = 4;
  request.reduction.element = DType::UInt32;
  const Block whole{allocation->data(), starts.back(), nullptr, 0};
  for (int b = 0; b < size; ++b) {
    request.inputs.push_back(whole.slice(starts[b], starts[b + 1] - starts[b], 4));
  }
  request.outputs = request.inputs;
  request.describe_blocks();
  if (shared) request.header.heap_offset = allocation->offset() + (gathers ? 4 * starts[rank] : 0);
  communicator.run({&request, 1}, kTimeout);

  for (int block = 0; block < size; ++block) {
    if (collective == Collective::ReduceScatter && block != rank) continue;
    for (int64_t i = starts[block]; i < starts[block + 1]; ++i) {
      uint32_t expected = 0;
      for (int r = 0; r < size; ++r) expected += gathers && r != block ? 0 : value(r, i);
      require(data[i] == expected, "a wrong result with seed " + std::to_string(seed));
    }
  }
}

enum Fault { kLeave, kAbort, kDisagree, kFaults };

void live(std::unique_ptr<Communicator> communicator, int life, int collectives) {
  const Members members = communicator->peers().members();
  const int victim = (life + 1) % members.size();
  const auto fault = Fault(life % kFaults);
  const bool own_fault = members.rank() == victim;
  const auto queue = std::make_shared<JobQueue>();
  std::mt19937 own(life * members.size() + members.rank());
  const uint32_t first_seed = life * (collectives + 1);
  for (int i = 0; i < collectives; ++i) {
    if (own() % 50 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 2000));
    if (i % 5 == 0) exchange_messages(*communicator, first_seed + i, own);
    const auto job = [&, i] { run_one(*communicator, first_seed + i, false); };
    if (own() % 2 == 0) {
      queue->push({job, [] {}});
      continue;
    }
    if (const auto turn = queue->try_lock()) {
      job();
      continue;
    }
    const auto done = std::make_shared<std::atomic<bool>>(false);
    queue->push({job, [done] { *done = true; }});
    while (!queue->wait([&] { return done->load(); }, kPollInterval, true)) continue;
  }
  while (!queue->drain(kPollInterval)) continue;

  if (own_fault && fault == kLeave) return;
  // Not an all-to-all, whose sizes are drawn in another way.
  uint32_t last_seed = first_seed + collectives;
  while (std::mt19937(last_seed)() % kCollectiveCount == 3) ++last_seed;
  if (own_fault && fault == kAbort) {
    // Everyone must be past the good collectives, or the abort may rightly cut them off.
    communicator->run(Header{}, kTimeout);
    std::this_thread::sleep_for(kPollInterval);
    return communicator->peers().break_group(members.name(victim) + " has aborted");
  }
  try {
    if (fault == kAbort) communicator->run(Header{}, kTimeout);
    // A receive from the faulty rank must fail too.
    if (fault != kDisagree && members.rank() == (victim + 1) % members.size()) {
      const auto receive = std::make_shared<SoakMessage>();
      receive->peer = victim;
      receive->timeout = kTimeout;
      communicator->point_to_point().post(receive);
      communicator->point_to_point().wait(*receive);
      throw Failure(receive->error);
    }
    run_one(*communicator, last_seed, own_fault);
    require(false, "a collective with a faulty rank returned");
  } catch (const Failure& failure) {
    const std::string cause = failure.what();
    require(cause.find(members.name(victim)) != cause.npos, "the wrong rank is blamed: " + cause);
  }
}

}  // namespace

int main() {
  const int64_t lives = next(), collectives = next();
  const auto hosts = list_of(numbers);
  const auto tables = list_of(read_schedule_table);
  const auto spell = [](uint8_t code) { return std::to_string(code); };
  for (int life = 0; life < lives; ++life) {
    std::vector<std::jthread> ranks;
    for (auto& communicator : connect_threads(hosts, tables, run_batch, {spell, spell})) {
      ranks.emplace_back(live, std::move(communicator), life, collectives);
    }
  }
  std::cout << "ok" << std::endl;
}
