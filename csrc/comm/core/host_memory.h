// The memory that a host's ranks share: a desk and a staging area for each. A rank writes only its
// own, but for `sleepers` and `presence`. Zeroed memory is the right state to start from.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <vector>

#include "comm/core/header.h"
#include "comm/core/mapping.h"
#include "comm/core/schedule.h"

namespace torch_ext::comm {

// Counters only grow, and a store to one publishes whatever its rank wrote before.
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

// Collectives are numbered from 1. No collective from number `from` on can succeed.
struct Notice {
  uint64_t from;
  char cause[496];

  // The other kinds travel only between leaders, and `from` is their value, if they have one.
  enum class Kind : uint64_t { Doom, Pulse, Farewell, Casualty, Overdue };
  Kind kind = Kind::Doom;
};

struct Desk {
  template <typename Content>
  struct alignas(64) Post {
    Counter sequence;
    Content content;
  };
  struct alignas(64) Signal {
    Counter rounds;
  };

  // Indexed by the collective's parity. A rank posts number n + 2 only after it has seen every
  // header n + 1, by when nobody reads number n any more.
  Post<Header> headers[2];
  Post<Summary> verdicts[2];  // A leader's, on all hosts' headers.

  Signal signals[kSignalTags];
  alignas(64) Counter done_reading;  // The last collective in which it read peers' tensors.

  alignas(64) std::atomic<uint32_t> doorbell;  // A futex, for those who wait on any counter here.
  std::atomic<uint32_t> sleepers;
  std::atomic<int> processor;  // One more than where this rank was last seen running.

  alignas(64) Counter finished;
  // One more than the seat that this rank sleeps on, or -1 while it waits for the network, or 0.
  std::atomic<int> awaited;

  // A robust mutex, held while the rank lives. Unlike a socket, a forked child cannot keep it.
  alignas(64) pthread_mutex_t presence;
  enum class State : uint32_t { Arriving, Present, Left, Dead };
  std::atomic<State> state;
  Counter pulse;              // Beats at every tick, unless the process is frozen.
  std::atomic<bool> leaving;  // It has said that its end, when it comes, is no fault.

  // What the rank has heard. Each only grows.
  Counter casualty;  // One more than a rank that has died without a farewell.
  Counter overdue;   // A collective in which some rank has reached its timeout.

  // Each has a lower `from` than the one before, and ranks are never far apart, so few suffice.
  static constexpr uint32_t kNotices = 4;
  alignas(64) std::atomic<uint32_t> notice_count;
  Notice notices[kNotices];

  // Stores to one of this desk's counters, and wakes those who sleep on it.
  void publish(Counter& counter, uint64_t value) {
    counter.store(value);
    if (sleepers.load() != 0) ring();
  }

  void ring();

  // Returns when the counter has reached `value`, after `limit`, or spuriously.
  void sleep(const Counter& counter, uint64_t value, std::chrono::nanoseconds limit);
};

class HostMemory {
 public:
  // Every rank passes the same file, empty at first, and the same sizes. Only the staging areas of
  // `own_seats` are committed here, which puts each on the NUMA node of its rank.
  HostMemory(const SharedFile& file, int seats, const std::vector<int>& own_seats,
             int64_t staging_bytes);

  Desk& desk(int seat) const { return reinterpret_cast<Desk*>(mapping_.get())[seat]; }
  char* staging(int seat) const { return mapping_.get() + desk_bytes_ + seat * staging_bytes_; }

 private:
  int64_t desk_bytes_, staging_bytes_;
  Mapping mapping_;
};

}  // namespace torch_ext::comm
