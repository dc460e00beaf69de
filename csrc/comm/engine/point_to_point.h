// One rank's sends and receives. Any thread may use it, beside the group's collectives.
//
// A thread that waits for one operation makes progress on all of them. When operations are pending
// and no thread waits, a background thread (the helper) takes over. It does so only after a
// millisecond, or when a stalled peer signals ControlBlock::nudges, because dist.send and dist.recv
// post and then wait at once, and waking a thread for each would cost more than the message.
#pragma once

#include <optional>

#include "comm/faults/peers.h"
#include "comm/transport/mailbox.h"
#include "comm/transport/network_channels.h"

namespace torch_ext::comm {

struct PendingOperation : Operation {
  // Once `done` is set, no thread changes `peer` or `error`, which hold the result.
  std::atomic<bool> done{false};
  Timeout timeout{};  // How long a wait may last without progress.

  // See PointToPoint::request_callback.
  virtual void on_done() {}

 private:
  friend class PointToPoint;
  bool timed() const { return has_future || timed_waiters > 0; }

  bool wants_callback = false, has_future = false;
  int waiters = 0, timed_waiters = 0;
  int64_t last_moved = -1;  // `moved` at the last check for faults. Negative restarts the timeout.
  Clock::time_point last_progress{};
};

class PointToPoint {
 public:
  PointToPoint(Peers& peers, CodeNames names);
  ~PointToPoint();

  // Throws Failure if the group is broken. Later failures end up in the operation's `error`.
  void post(std::shared_ptr<PendingOperation> operation);

  // Does what can be done without waiting.
  void poll();

  // Returns whether the operation is done. Reaching `limit` leaves it running. Without a `limit`,
  // the operation's own timeout applies, and reaching that breaks the group.
  bool wait(PendingOperation& operation, std::optional<Timeout> limit = std::nullopt);

  // Arranges for a background thread to call on_done() when the operation ends, unless a thread is
  // then in wait() for it. Returns false if it has already ended. `has_future` starts the
  // operation's timeout, because this class cannot see a thread that waits on the future.
  bool request_callback(PendingOperation& operation, bool has_future);

  // Fails the receives that have no message, and waits for all other operations and for callbacks.
  // If an operation takes longer than `limit`, this breaks the group.
  // Returns whether there was any, in which case a callback may have started more.
  bool drain(Clock::duration limit);

 private:
  class Locked;

  bool progress();
  void step(Clock::time_point now, PendingOperation* awaited, Clock::duration limit);
  void check_for_faults(Clock::time_point now);
  std::string find_fault(PendingOperation& operation, Clock::time_point now);
  bool has_gone(int peer, Clock::time_point now);
  void start_helper();
  void help();

  Peers& peers_;
  ControlBlock& control_;
  const std::unique_ptr<NetworkChannels> network_channels_;  // Null on one host.
  // How many on_done() calls are running. It is shared because one of them may destroy this object.
  const std::shared_ptr<std::atomic<int>> callbacks_ = std::make_shared<std::atomic<int>>(0);
  uint64_t nudges_seen_ = 0;  // Only the helper uses it.

  std::mutex mutex_;
  std::condition_variable helper_ended_;
  Mailbox mailbox_;
  // By rank: when a peer on another host was first found dead or disconnected.
  std::vector<std::optional<Clock::time_point>> gone_since_;
  Clock::time_point next_fault_check_{};
  int waiters_ = 0;
  bool helper_running_ = false, stopping_ = false;
};

}  // namespace torch_ext::comm
