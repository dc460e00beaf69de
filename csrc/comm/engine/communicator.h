// One rank's end of a group. Collectives must be called one at a time; each throws Failure, or
// returns with the right result.
#pragma once

#include <span>

#include "comm/engine/executor.h"
#include "comm/engine/point_to_point.h"

namespace torch_ext::comm {

class Communicator {
 public:
  struct Config {
    Members members;
    std::shared_ptr<const ScheduleTable> schedules;
    std::shared_ptr<const HostMemory> memory;  // Sized by schedules->staging_bytes().
    std::shared_ptr<SharedHeap> heap;
    std::unique_ptr<Network> network;  // Null on one host.
    std::vector<RingLink> ring;        // See monitor.h. Only hosts' leaders have links.
    cpu::BatchKernel* kernel = nullptr;
    CodeNames names{};
    InterruptCheck interrupted = nullptr;
  };

  // No rank may call a collective until all have been constructed.
  explicit Communicator(Config config);
  ~Communicator();

  // Runs one collective, or several coalesced ones. No output is written unless the ranks' headers
  // match for all of them.
  void run(std::span<Request> requests, Timeout timeout);

  // A collective without data, such as a barrier.
  void run(const Header& header, Timeout timeout);

  Peers& peers() { return peers_; }
  SharedHeap& heap() { return *heap_; }
  PointToPoint& point_to_point() { return point_to_point_; }

 private:
  template <typename Early, typename Body>
  Summary collective(const Header& header, Timeout timeout, Early&& early, Body&& body);
  void run_parts(std::span<Request> requests, Timeout timeout);
  void all_to_all(Request& request, Timeout timeout);
  void compare_sizes(const Request& request, Timeout timeout);

  const std::shared_ptr<const ScheduleTable> schedules_;
  const CodeNames names_;
  Peers peers_;
  const std::shared_ptr<SharedHeap> heap_;
  Executor executor_;
  PointToPoint point_to_point_;
};

}  // namespace torch_ext::comm
