// Finds out which collectives can no longer succeed, and why.
//
// A rank that stops, in whatever way, dooms the collectives that it has not finished, and only
// those: one that exits after its last collective leaves slower ranks to finish it. That knowledge
// travels as a Notice. Within a host it goes from desk to desk, and between hosts both ways round
// a ring of their leaders, so that it also gets past a dead one. The ring has connections of its
// own, because writing to a rank that has exited makes its kernel drop what it has yet to deliver.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "comm/core/host_memory.h"
#include "comm/core/network.h"

namespace torch_ext::comm {

using Clock = std::chrono::steady_clock;

// How often the monitor looks around, and how often a waiting rank consults it.
constexpr std::chrono::milliseconds kTick{50};

class Monitor {
 public:
  // `ring` connects the hosts' leaders, numbered by host. It is null on other ranks, and on one
  // host.
  Monitor(const Members& members, const HostMemory& memory, std::unique_ptr<Network> ring);
  ~Monitor();

  bool dooms(uint64_t sequence) const { return sequence >= doomed_from_.load(); }
  std::string cause() const;  // Empty while nothing is doomed.

  // Records and passes on a cause, unless one is known that dooms as much.
  void learn(uint64_t from, const std::string& cause);

  // Learns now what the host's other ranks have posted.
  void read_notices();

  // Tells every rank that a wait in this collective has reached its timeout.
  void report_overdue(uint64_t sequence) { spread(Notice::Kind::Overdue, sequence); }
  bool overdue(uint64_t sequence) const { return sequence <= desk_.overdue.load(); }

  // A receive from any source cannot know whom it needs. It outlasts ranks that say farewell.
  void say_farewell();
  void report_casualty(int rank) { spread(Notice::Kind::Casualty, rank + 1); }

  // A rank that has died without a farewell, or any other if all have gone. Negative if none.
  int missed_rank() const;

  // A leader is about to tell other hosts that its own has entered this collective.
  void announce(uint64_t sequence) { announced_.store(sequence); }

  // A rank of this host, or an adjacent leader, without a pulse for this long. Negative if none.
  int silent_rank(Clock::duration silence) const;

  // Transfer::wait, but it returns false within a tick if the transfer is not over.
  bool wait_a_tick(Transfer& transfer);

 private:
  struct Vitals {
    int rank;
    uint64_t pulse = 0;
    Clock::time_point heard = Clock::now();
  };

  // An adjacent leader. Each side answers the other's pulse at its next tick, so that messages to a
  // frozen one do not pile up.
  struct Link {
    int host;
    Vitals vitals;
    bool owed_a_pulse = true, leaving = false, gone = false;
    std::list<std::unique_ptr<Transfer>> pulses{};
    std::thread listener{};
  };

  void patrol();
  void check_presence(int seat);
  void take_pulses();
  void spread(Notice::Kind kind, uint64_t value);
  void listen(Link& link);
  void send(const Link& link, const Notice& notice, std::list<std::unique_ptr<Transfer>>& kept);

  const Members& members_;
  const HostMemory& memory_;
  Desk& desk_;
  const std::unique_ptr<Network> ring_;
  std::atomic<uint64_t> doomed_from_{UINT64_MAX}, announced_{0};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string cause_;
  std::list<Notice> spread_;
  std::list<std::unique_ptr<Transfer>> forwarded_;
  std::vector<Vitals> neighbours_;  // By seat.
  std::list<Link> links_;
  std::list<Transfer*> awaited_, listening_;
  bool closing_ = false;

  std::thread patroller_;
};

}  // namespace torch_ext::comm
