// Every way in which a rank reaches, and waits for, the others. No wait outlasts its timeout, a
// fault elsewhere or Ctrl-C: each then breaks the group, and throws Failure.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "comm/faults/errors.h"
#include "comm/faults/monitor.h"
#include "comm/shm/host_memory.h"
#include "comm/transport/network.h"

namespace torch_ext::comm {

using Timeout = std::chrono::milliseconds;

// Called by a waiting thread at every tick.
using InterruptCheck = bool (*)();

// What a wait belongs to.
struct Call {
  uint64_t sequence;  // Zero outside collectives.
  Timeout timeout;
};

struct Message {
  int peer;  // Negative for any.
  std::unique_ptr<Transfer> transfer;
};

class Peers {
 public:
  // `network` may be null in a group that sends nothing. `ring` is the Monitor's.
  Peers(Members members, std::shared_ptr<const HostMemory> memory, std::unique_ptr<Network> network,
        std::unique_ptr<Network> ring, InterruptCheck interrupted);

  const Members& members() const { return members_; }
  const HostMemory& memory() const { return *memory_; }
  ControlBlock& control() const { return memory_->control(members_.local_rank()); }
  Monitor& monitor() { return monitor_; }
  Network& network() { return *network_; }

  // Waits until a counter in the control block of `local_rank` reaches `value`.
  void await(const Call& call, int local_rank, const Counter& counter, uint64_t value) {
    if (counter.load(std::memory_order_acquire) < value)
      await_slowly(call, local_rank, counter, value);
  }

  Message send(const Call& call, int peer, int tag, const void* data, size_t bytes);
  Message receive(const Call& call, int peer, int tag, void* data, size_t bytes);

  // Who may be the late one if a message is: its peer, any rank of the peer's host, or also a rank
  // of another host, for which the peer waits.
  enum class Suspects { Peer, Host, Anyone };
  void await(const Call& call, const Message& message, Suspects suspects = Suspects::Peer);

  // Throws if the group is broken, or the call is doomed.
  void check(const Call& call) {
    if (broken_.load() || monitor_.fails(call.sequence)) fail(monitor_.cause());
  }

  // From any thread: tells the other ranks, and refuses all further work. The first cause stays.
  void break_group(const std::string& cause);
  [[noreturn]] void fail(const std::string& cause);
  [[noreturn]] void fail_on_lost_connection(const Call& call, int peer,
                                            const std::string& detail = "");

  // Refuses all further work, but lets the other ranks finish theirs.
  void close();

 private:
  void await_slowly(const Call& call, int local_rank, const Counter& counter, uint64_t value);
  bool has_own_core();
  bool poll(const Counter& counter, uint64_t value);
  Clock::duration time_past(const Call& call, Clock::time_point& deadline);
  void check_while_waiting(const Call& call);
  void fail_if_a_rank_is_frozen(const Call& call);
  [[noreturn]] void time_out(const Call& call, const std::string& awaited);
  bool set_broken(const std::string& cause);

  const Members members_;
  const std::shared_ptr<const HostMemory> memory_;
  const std::unique_ptr<Network> network_;
  const InterruptCheck interrupted_;
  Monitor monitor_;
  Clock::time_point yield_again_at_{};

  std::mutex mutex_;
  std::string cause_;
  std::atomic<bool> broken_{false};
};

}  // namespace torch_ext::comm
