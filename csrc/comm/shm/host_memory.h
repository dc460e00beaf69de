// The memory that a host's ranks share. Each rank has a control block, for synchronisation, and a
// staging area, through which it copies data for the others to read. A rank writes only its own,
// except where a comment says otherwise. All zeros is the valid initial state.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <vector>

#include "comm/schedule/header.h"
#include "comm/schedule/schedule.h"
#include "comm/shm/mapping.h"

namespace torch_ext::comm {

// A counter only grows. A rank that sees a new value also sees all that was written before it.
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

// Collectives are numbered from 1. No collective from number `from` on can succeed.
struct Notice {
  uint64_t from;
  char cause[496];

  // The other kinds travel only between leaders, and `from` is their value, if they have one.
  enum class Kind : uint64_t { Failure, Heartbeat, CleanExit, DeadRank, Timeout };
  Kind kind = Kind::Failure;
};

struct ControlBlock {
  template <typename Content>
  struct alignas(64) Slot {
    Counter sequence;
    Content content;
  };
  struct alignas(64) Signal {
    Counter rounds;
  };

  // Collective n uses slot n % 2. A rank writes header n + 2 only after it has seen every rank's
  // header n + 1, so by then no rank still reads header n.
  Slot<Header> headers[2];
  Slot<Summary> summaries[2];  // With several hosts: the leader's summary of all ranks' headers.

  Signal signals[kSignalTags];
  alignas(64) Counter done_reading;  // The last collective in which it read peers' tensors.

  alignas(64) std::atomic<uint32_t> doorbell;  // A futex, for those who wait on any counter here.
  std::atomic<uint32_t> sleepers;
  std::atomic<int> processor;  // One more than where this rank was last seen running.

  alignas(64) Counter finished;
  // One more than the local_rank that this rank sleeps on, or -1 while it waits for the network, or
  // 0.
  std::atomic<int> awaited;

  // A robust mutex, held while the rank lives. Unlike a socket, a forked child cannot keep it.
  alignas(64) pthread_mutex_t liveness_lock;
  enum class State : uint32_t { Starting, Running, Left, Dead };
  std::atomic<State> state;
  Counter heartbeat;          // Beats at every tick, unless the process is frozen.
  std::atomic<bool> leaving;  // It has said that its end, when it comes, is no fault.

  // What the rank has heard. Each only grows.
  Counter dead_rank;  // One more than a rank that has died without announcing it.
  Counter overdue;    // A collective in which some rank has reached its timeout.

  // Each has a lower `from` than the one before, and ranks are never far apart, so few suffice.
  static constexpr uint32_t kNotices = 4;
  alignas(64) std::atomic<uint32_t> notice_count;
  Notice notices[kNotices];

  // Stores to one of this block's counters, and wakes the ranks that sleep on it.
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
  // `own_local_ranks` are committed here, which puts each on the NUMA node of its rank.
  HostMemory(const SharedFile& file, int local_size, const std::vector<int>& own_local_ranks,
             int64_t staging_bytes);

  ControlBlock& control(int local_rank) const {
    return reinterpret_cast<ControlBlock*>(mapping_.get())[local_rank];
  }
  char* staging(int local_rank) const {
    return mapping_.get() + control_bytes_ + local_rank * staging_bytes_;
  }

 private:
  int64_t control_bytes_, staging_bytes_;
  Mapping mapping_;
};

}  // namespace torch_ext::comm
