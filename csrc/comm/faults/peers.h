// How a collective reaches, and waits for, the other ranks. No wait outlasts its timeout, a fault
// elsewhere or Ctrl-C: each of those breaks the group, and throws Failure.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "comm/faults/monitor.h"

namespace torch_ext::comm {

// The group is broken, for the reason given, and takes no more work.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Timeout = std::chrono::milliseconds;

// A longer timeout would overflow the clock.
inline Timeout clamp_timeout(Timeout timeout) {
  return std::min<Timeout>(timeout, std::chrono::years(100));
}

// How long the true cause of a fault, or a rank's last message, may take to come from another host.
constexpr auto kGracePeriod = 6 * kPollInterval;

// Whether the user has pressed Ctrl-C. A waiting thread calls it every kPollInterval.
using InterruptCheck = bool (*)();

// The collective that a wait belongs to.
struct Call {
  uint64_t sequence;
  Timeout timeout;
};

// A network send or receive that a collective has started.
struct Message {
  int peer;
  std::unique_ptr<Transfer> transfer;
};

class Peers {
 public:
  // `network` is null in a group on one host.
  Peers(Members members, std::shared_ptr<const HostMemory> memory, std::unique_ptr<Network> network,
        const std::vector<RingLink>& ring, InterruptCheck interrupted);

  const Members& members() const { return members_; }
  const HostMemory& memory() const { return *memory_; }
  ControlBlock& control() const { return memory_->control(members_.local_rank()); }
  Monitor& monitor() { return monitor_; }
  Network& network() { return *network_; }
  std::string own_name() const { return members_.name(members_.rank()); }

  // Waits until a counter in the control block of `local_rank` reaches `value`.
  void await(const Call& call, int local_rank, const Counter& counter, uint64_t value) {
    if (counter.load(std::memory_order_acquire) >= value) return;
    await_slowly(call, local_rank, counter, value);
  }

  // Spins and then yields, for at most `limit` and never more than about half a millisecond.
  // Returns whether the counter has reached `value`.
  bool poll(const Counter& counter, uint64_t value, Clock::duration limit = kPollInterval);

  Message send(const Call& call, int peer, int tag, const void* data, size_t bytes);
  Message receive(const Call& call, int peer, int tag, void* data, size_t bytes);

  // Whom a timeout may be blamed on: the message's peer; any rank of the peer's host; or also a
  // rank of another host, for which the peer may be waiting.
  enum class Suspects { Peer, Host, Anyone };
  void await(const Call& call, const Message& message, Suspects suspects = Suspects::Peer);

  // Throws if the group is broken, or the collective is known to fail.
  void check(const Call& call) {
    if (is_broken() || monitor_.fails(call.sequence)) fail(monitor_.cause());
  }

  bool is_broken() const { return broken_.load(); }
  const std::string& cause() const { return cause_; }  // Only once it is broken.

  // From any thread: tells the other ranks, and refuses all further work. The first cause stays.
  void break_group(const std::string& cause);
  void break_if_interrupted();
  [[noreturn]] void fail(const std::string& cause);

  // Refuses all further work, but lets the other ranks finish theirs.
  void close();

  std::string describe_timeout(Timeout timeout, const std::string& awaited) const;
  std::string describe_lost_connection(int peer) const;

 private:
  void await_slowly(const Call& call, int local_rank, const Counter& counter, uint64_t value);
  bool has_own_core();
  Clock::duration time_past(const Call& call, Clock::time_point& deadline);
  void check_while_waiting(const Call& call);
  void fail_if_a_rank_is_frozen(const Call& call);
  std::string name_late_ranks(const Call& call, int local_rank) const;
  [[noreturn]] void fail_on_lost_connection(const Call& call, int peer);
  bool set_broken(const std::string& cause);

  const Members members_;
  const std::shared_ptr<const HostMemory> memory_;
  const std::unique_ptr<Network> network_;
  const InterruptCheck interrupted_;
  Monitor monitor_;
  std::atomic<Clock::time_point> yield_again_at_{};

  std::mutex mutex_;
  std::string cause_;
  std::atomic<bool> broken_{false};
};

}  // namespace torch_ext::comm
