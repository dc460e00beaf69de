// One rank's end of a group. Collectives must be called one at a time; each throws Failure, or
// returns with the right result.
#pragma once

#include <functional>
#include <span>

#include "comm/engine/executor.h"

namespace torch_ext::comm {

// Tags from here on are free for other messages on the group's network.
constexpr int kTagsInUse = kTransferTags + 2;

class Communicator {
 public:
  struct Config {
    Members members;
    ScheduleTable schedules;
    std::shared_ptr<const HostMemory> memory;  // Sized by schedules.staging_bytes().
    int heap_file;                             // It stays the caller's to close.
    std::unique_ptr<Network> network, ring;
    cpu::BatchKernel* kernel;
    CodeNames names;
    InterruptCheck interrupted;
  };

  // No rank may call a collective until all have been constructed.
  explicit Communicator(Config config);
  ~Communicator();

  // Runs coalesced collectives, one or more. No output is written unless the ranks agree on all.
  void run(std::span<Request> requests, Timeout timeout);

  // A collective whose data, if it has any, `move_data` moves after the ranks have agreed.
  void run(const Header& header, Timeout timeout,
           const std::function<void(const Call&)>& move_data = nullptr);

  // Sends request.inputs[r] to each rank r, and receives request.outputs[r] from it. This serves
  // gather, scatter and all-to-all, which gain nothing from a schedule. `check_sizes` is for when
  // the header cannot vouch for the blocks' lengths, because each pair of ranks has its own.
  void exchange(const Request& request, bool check_sizes, Timeout timeout);

  Peers& peers() { return peers_; }
  SharedHeap& heap() { return *heap_; }
  uint64_t collectives_finished() const { return peers_.control().finished.load(); }

 private:
  template <typename Early, typename Body>
  Summary collective(const Header& header, Timeout timeout, Early&& early, Body&& body);
  void compare_sizes(const Request& request, Timeout timeout);
  void move_blocks(const Call& call, const Request& request);

  const ScheduleTable schedules_;
  const CodeNames names_;
  Peers peers_;
  const std::shared_ptr<SharedHeap> heap_;
  Executor executor_;
};

}  // namespace torch_ext::comm
