// Finds out which collectives can no longer succeed, and why.
//
// A rank that stops, in whatever way, fails the collectives that it has not finished, and only
// those: one that exits after its last collective leaves slower ranks to finish it. That knowledge
// travels as a Notice. Within a host it goes from control to control, and between hosts both ways
// round a ring of their leaders, so that it also gets past a dead one. The ring has connections of
// its own, because writing to a rank that has exited makes its kernel drop what it has yet to
// deliver.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "comm/shm/host_memory.h"
#include "comm/transport/network.h"

namespace torch_ext::comm {

using Clock = std::chrono::steady_clock;

// How often the monitor looks around, and how often a waiting rank consults it.
constexpr std::chrono::milliseconds kPollInterval{50};

class Monitor {
 public:
  // `ring` connects the hosts' leaders, numbered by host. It is null on other ranks, and on one
  // host.
  Monitor(const Members& members, const HostMemory& memory, std::unique_ptr<Network> ring);
  ~Monitor();

  bool fails(uint64_t sequence) const { return sequence >= first_failed_.load(); }
  std::string cause() const;  // Empty while nothing is doomed.

  // Records and passes on a cause, unless one is known that fails as much.
  void record_failure(uint64_t from, const std::string& cause);

  // Learns now what the host's other ranks have posted.
  void read_notices();

  // Tells every rank that a wait in this collective has reached its timeout.
  void report_timeout(uint64_t sequence) { spread(Notice::Kind::Timeout, sequence); }
  bool overdue(uint64_t sequence) const { return sequence <= control_.overdue.load(); }

  // A receive from any source cannot know whom it needs. It outlasts ranks that say sent.
  void announce_clean_exit();
  void report_death(int rank) { spread(Notice::Kind::DeadRank, rank + 1); }

  // A rank that has died without a sent, or any other if all have gone. Negative if none.
  int missed_rank() const;

  // A leader is about to tell other hosts that its own has entered this collective.
  void announce(uint64_t sequence) { announced_.store(sequence); }

  // A rank of this host, or an adjacent leader, without a heartbeat for this long. Negative if
  // none.
  int silent_rank(Clock::duration silence) const;

  // Transfer::wait, but it returns false within a tick if the transfer is not over.
  bool wait_one_interval(Transfer& transfer);

 private:
  struct Liveness {
    int rank;
    uint64_t heartbeat = 0;
    Clock::time_point heard = Clock::now();
  };

  // An adjacent leader. Each side answers the other's heartbeat at its next tick, so that messages
  // to a frozen one do not pile up.
  struct Link {
    int host;
    Liveness liveness;
    bool heartbeat_due = true, leaving = false, gone = false;
    std::list<std::unique_ptr<Transfer>> heartbeats{};
    std::thread listener{};
  };

  void watch();
  void check_liveness(int local_rank);
  void exchange_heartbeats();
  void spread(Notice::Kind kind, uint64_t value);
  void listen(Link& link);
  void send(const Link& link, const Notice& notice, std::list<std::unique_ptr<Transfer>>& kept);

  const Members& members_;
  const HostMemory& memory_;
  ControlBlock& control_;
  const std::unique_ptr<Network> ring_;
  std::atomic<uint64_t> first_failed_{UINT64_MAX}, announced_{0};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string cause_;
  std::list<Notice> spread_;
  std::list<std::unique_ptr<Transfer>> forwarded_;
  std::vector<Liveness> host_heartbeats_;  // By local_rank.
  std::list<Link> links_;
  std::list<Transfer*> awaited_, listening_;
  bool closing_ = false;

  std::thread watchdog_;
};

}  // namespace torch_ext::comm
