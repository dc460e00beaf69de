// The memory that a host's ranks share. Each rank has a control block, for synchronisation; a
// staging area, through which it copies a collective's data for the others to read; and a ring
// buffer to each other rank, for send and receive. A rank writes only its own parts, except where a
// comment says otherwise. All zeros is the valid initial state.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>

#include "comm/schedule/header.h"
#include "comm/schedule/schedule.h"
#include "comm/shm/mapping.h"

namespace torch_ext::comm {

// A counter only grows. A rank that sees a new value also sees all that was written before it.
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

// A futex, on which threads of any rank sleep until a counter grows.
struct Doorbell {
  // Call it after storing to the counter. It makes a system call only if a thread sleeps.
  void ring() {
    if (sleepers.load() != 0) wake_sleepers();
  }

  // Returns when the counter has reached `value`, after `limit`, or spuriously.
  void sleep(const Counter& counter, uint64_t value, std::chrono::nanoseconds limit);
  void wake_sleepers();

  std::atomic<uint32_t> rings, sleepers;
};

// Counts events of one kind. Any rank may signal one.
struct alignas(64) EventCount {
  void signal() {
    count.fetch_add(1);
    doorbell.ring();
  }

  // Sleeps, for at most `limit`, unless there have been more events than `seen`.
  void sleep(uint64_t seen, std::chrono::nanoseconds limit) {
    doorbell.sleep(count, seen + 1, limit);
  }

  Counter count;
  Doorbell doorbell;
};

// Says that no collective from number `from` on can succeed. Collectives are numbered from 1.
struct FailureNotice {
  uint64_t from;
  char cause[496];
};

// One rank's synchronisation state. Monitor (faults/monitor.h) maintains the fields about faults.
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

  Signal signals[kSignalTags];       // By tag: how many rounds have run that Signal step.
  alignas(64) Counter done_reading;  // The last collective whose shared inputs it is done with.

  alignas(64) Doorbell doorbell;  // For all the counters above.

  std::atomic<int> processor;  // 1 + the number of the core on which this rank last ran.

  alignas(64) ScheduleTable::Shapes shapes;  // Constant once the group is created.

  EventCount packets;  // A packet has arrived for this rank, or there is room to send one.
  EventCount nudges;   // A peer asks this rank's background thread to move a message along.

  alignas(64) Counter finished;  // The last collective that this rank has finished.
  // What this rank's collective is waiting for: 1 + a local rank, -1 for the network, or 0 for
  // nothing. After a timeout, other ranks follow these to find the rank to blame.
  std::atomic<int> awaited;

  // A robust mutex that the rank holds while it lives, so that the kernel marks it when the rank
  // dies. Other ranks try to lock it. Unlike a socket, it is not inherited by a forked child.
  alignas(64) pthread_mutex_t liveness_lock;
  enum class State : uint32_t { Starting, Running, Left, Dead };
  std::atomic<State> state;   // Dead is written by the rank that finds it out.
  Counter heartbeat;          // Grows at each watchdog poll, unless the process is frozen.
  std::atomic<bool> leaving;  // The rank is about to exit normally.
  std::atomic<bool> broken;   // The rank has failed, and takes no more work.

  // Faults that this rank has learned of. The host's other ranks read them and pass them on.
  Counter dead_rank;  // 1 + a rank that has died without setting `leaving`, or 0.
  Counter overdue;    // The last collective in which some rank has reached its timeout.

  // The failures that this rank has recorded. Each notice has a lower `from` than the one before,
  // and ranks are never many collectives apart, so a few notices suffice.
  static constexpr uint32_t kNotices = 4;
  alignas(64) std::atomic<uint32_t> notice_count;
  FailureNotice notices[kNotices];

  // Stores to one of the counters that `doorbell` serves.
  void publish(Counter& counter, uint64_t value) {
    counter.store(value);
    doorbell.ring();
  }
};

// The state of a ring buffer. The counters are in bytes, and the receiver writes `read`.
struct RingState {
  alignas(64) Counter written;
  alignas(64) Counter read;
  std::atomic<bool> writer_waits;  // Set by the writer when the ring is full; reset by the reader.
};

// All ranks are given as local ranks.
class HostMemory {
 public:
  // Every rank passes a descriptor of the same file, empty at first, and the same sizes.
  HostMemory(int descriptor, int local_size, int64_t staging_bytes);

  // A rank commits its own buffers before their first use, which puts them on its NUMA node.
  // Committing backs them with memory, and may throw OutOfMemory.
  void commit_staging(int rank, int64_t bytes) const { commit(staging(rank), bytes); }
  void commit_ring(int from, int to) const { commit(ring(from, to), ring_bytes_); }

  ControlBlock& control(int rank) const {
    return reinterpret_cast<ControlBlock*>(mapping_.get())[rank];
  }
  char* staging(int rank) const { return mapping_.get() + control_bytes_ + rank * rank_bytes_; }

  RingState& ring_state(int from, int to) const {
    return reinterpret_cast<RingState*>(&control(local_size_))[from * local_size_ + to];
  }
  char* ring(int from, int to) const {
    return staging(from) + staging_bytes_ + (to - (to > from)) * ring_bytes_;
  }
  int64_t ring_bytes() const { return ring_bytes_; }

 private:
  void commit(const char* start, int64_t bytes) const {
    file_.commit(start - mapping_.get(), bytes);
  }

  const SharedFile file_;
  const int local_size_;
  const int64_t control_bytes_, staging_bytes_, ring_bytes_, rank_bytes_;
  Mapping mapping_;
};

}  // namespace torch_ext::comm
