#include "comm/engine/point_to_point.h"

#include "comm/engine/thread_pool.h"
#include "comm/transport/ring_channel.h"

namespace torch_ext::comm {
namespace {

using namespace std::chrono_literals;

constexpr auto kHelperDelay = 1ms;     // How long operations may go unattended.
constexpr auto kHelperLinger = 100ms;  // How long the background thread stays without work.
constexpr auto kNudgeAfter = 30us;     // How long a wait gives its peer before it nudges it.

// Bounds the time for which a thread keeps the mutex, and for which isend and irecv copy.
constexpr int kMaxPasses = 32;

thread_local bool in_callback = false;

std::unique_ptr<NetworkChannels> connect_other_hosts(Peers& peers) {
  if (peers.members().hosts().size() == 1) return nullptr;
  return std::make_unique<NetworkChannels>(peers.network(), peers.members(),
                                           peers.control().packets);
}

std::vector<std::unique_ptr<Channel>> make_channels(Peers& peers, NetworkChannels* network) {
  const Members& members = peers.members();
  std::vector<std::unique_ptr<Channel>> channels(members.size());
  for (int peer = 0; peer < members.size(); ++peer) {
    if (peer == members.rank()) continue;
    const int local_rank = members.local_rank_of(peer);
    channels[peer] = local_rank < 0
                         ? network->channel_to(peer)
                         : ring_channel(peers.memory(), members.local_rank(), local_rank);
  }
  return channels;
}

}  // namespace

// Holds the mutex. At its end, it completes the operations that the mailbox has finished, and makes
// sure that some thread attends to the rest.
class PointToPoint::Locked {
 public:
  explicit Locked(PointToPoint& owner) : owner_(owner), lock_(owner.mutex_) {}

  ~Locked() {
    if (owner_.peers_.is_broken()) owner_.mailbox_.fail_all(owner_.peers_.cause());
    finished_ = owner_.mailbox_.take_finished();
    for (const auto& each : finished_) {
      auto& operation = static_cast<PendingOperation&>(*each);
      operation.done.store(true, std::memory_order_release);
      if (operation.waiters > 0) {
        owner_.control_.packets.signal();  // It may be another thread, asleep.
      } else if (operation.wants_callback) {
        call_back(each);
      }
    }

    if (!owner_.mailbox_.pending().empty() && owner_.waiters_ == 0) owner_.start_helper();
  }

 private:
  void call_back(std::shared_ptr<Operation> operation) {
    owner_.callbacks_->fetch_add(1);
    run_in_background([running = owner_.callbacks_, operation]() mutable {
      in_callback = true;
      static_cast<PendingOperation&>(*std::exchange(operation, nullptr)).on_done();
      in_callback = false;
      running->fetch_sub(1);
    });
  }

  PointToPoint& owner_;
  // Destroyed after the mutex is released, because freeing a tensor may need Python's GIL.
  Operation::List finished_;
  const std::lock_guard<std::mutex> lock_;
};

PointToPoint::PointToPoint(Peers& peers, CodeNames names)
    : peers_(peers),
      control_(peers.control()),
      network_channels_(connect_other_hosts(peers)),
      mailbox_(peers.members(), names, make_channels(peers, network_channels_.get())),
      gone_since_(peers.members().size()) {}

PointToPoint::~PointToPoint() {
  peers_.close();
  {
    const Locked fail_what_is_left(*this);
  }
  std::unique_lock lock(mutex_);
  stopping_ = true;
  control_.nudges.signal();
  control_.packets.signal();
  helper_ended_.wait(lock, [&] { return !helper_running_; });
}

void PointToPoint::post(std::shared_ptr<PendingOperation> operation) {
  const Locked locked(*this);
  if (peers_.is_broken()) throw Failure(peers_.cause());
  mailbox_.post(std::move(operation));
  progress();
}

void PointToPoint::poll() {
  const Locked locked(*this);
  progress();
}

// With the mutex held.
bool PointToPoint::progress() {
  int passes = 0;
  try {
    while (passes < kMaxPasses && !peers_.is_broken() && !mailbox_.pending().empty() &&
           mailbox_.progress()) {
      ++passes;
    }
  } catch (const std::exception& error) {
    peers_.break_group(peers_.own_name() + " failed: " + error.what());
  }
  return passes > 0;
}

bool PointToPoint::wait(PendingOperation& operation, std::optional<Timeout> limit) {
  if (operation.done.load(std::memory_order_acquire)) return true;
  const auto start = Clock::now();
  const auto deadline = limit ? start + clamp_timeout(*limit) : Clock::time_point::max();
  auto next_interrupt_check = start + kPollInterval;
  const auto enter = [&](int change) {
    waiters_ += change;
    operation.waiters += change;
    operation.timed_waiters += limit ? 0 : change;
  };
  {
    const Locked locked(*this);
    if (!operation.timed()) operation.last_moved = -1;
    enter(+1);
  }
  for (auto now = start; !operation.done.load(std::memory_order_acquire) && now < deadline;
       now = Clock::now()) {
    step(now, &operation, deadline - now);
    if (now < next_interrupt_check) continue;
    next_interrupt_check = now + kPollInterval;
    peers_.break_if_interrupted();
  }
  const Locked locked(*this);
  enter(-1);
  return operation.done.load(std::memory_order_acquire);
}

// Makes progress, or else waits for an event, for at most `limit`. `awaited` is the caller's
// operation, if it has one.
void PointToPoint::step(Clock::time_point now, PendingOperation* awaited, Clock::duration limit) {
  EventCount& events = control_.packets;
  const uint64_t seen = events.count.load();
  int stalled_on = -1;  // A local rank.
  {
    const Locked locked(*this);
    const bool progressed = progress();
    if (now >= next_fault_check_) check_for_faults(now);
    if (progressed || peers_.is_broken() || mailbox_.pending().empty()) return;
    if (awaited && awaited->done.load()) return;
    const Operation& oldest = awaited ? *awaited : *mailbox_.pending().front();
    if (oldest.needs_peer) stalled_on = peers_.members().local_rank_of(oldest.peer);
  }
  if (stalled_on >= 0) {
    if (peers_.poll(events.count, seen + 1, kNudgeAfter)) return;
    peers_.memory().control(stalled_on).nudges.signal();
  }
  // The background thread does not keep a core from the program for a message that has not begun.
  if ((awaited || stalled_on >= 0) && peers_.poll(events.count, seen + 1)) return;
  events.sleep(seen, std::min<Clock::duration>(limit, kPollInterval));
}

// With the mutex held.
void PointToPoint::check_for_faults(Clock::time_point now) {
  next_fault_check_ = now + kPollInterval / 2;
  peers_.monitor().read_notices();
  const auto first_fault = [&]() -> std::string {
    for (const auto& each : mailbox_.pending()) {
      std::string fault = find_fault(static_cast<PendingOperation&>(*each), now);
      if (!fault.empty()) return fault;
    }
    return "";
  };
  // A peer may have sent its last packets just before it went, so those are read first.
  if (const std::string fault = first_fault(); !fault.empty() && !progress()) {
    peers_.break_group(fault);
  }
}

// Returns why the operation cannot succeed, or nothing.
std::string PointToPoint::find_fault(PendingOperation& operation, Clock::time_point now) {
  const Members& members = peers_.members();
  if (operation.peer == kAnyPeer) {
    const int dead = peers_.monitor().dead_rank();
    if (dead >= 0 && has_gone(dead, now)) return members.name(dead) + " has died or exited";
    int peer = 0;
    while (peer < members.size() && (peer == members.rank() || has_gone(peer, now))) ++peer;
    if (peer == members.size() && peer > 1) {
      return members.name(members.rank() == 0) + " has died or exited, and no other rank is left";
    }
  } else if (has_gone(operation.peer, now)) {
    return peers_.describe_lost_connection(operation.peer);
  }
  if (std::exchange(operation.last_moved, operation.moved) != operation.moved) {
    operation.last_progress = now;
  }
  if (!operation.timed() || now - operation.last_progress < clamp_timeout(operation.timeout)) {
    return "";
  }
  const bool any = operation.peer == kAnyPeer;
  return peers_.describe_timeout(operation.timeout,
                                 any ? "the other ranks" : members.name(operation.peer));
}

// Whether a peer has left or failed, and all that it sent before must have arrived.
bool PointToPoint::has_gone(int peer, Clock::time_point now) {
  if (const int local_rank = peers_.members().local_rank_of(peer); local_rank >= 0) {
    const ControlBlock& other = peers_.memory().control(local_rank);
    return other.state.load() >= ControlBlock::State::Left || other.broken.load();
  }
  std::optional<Clock::time_point>& since = gone_since_[peer];
  if (!since && (peer == peers_.monitor().dead_rank() || !network_channels_->connected_to(peer))) {
    since = now;
  }
  return since && now - *since > kGracePeriod;
}

bool PointToPoint::request_callback(PendingOperation& operation, bool has_future) {
  const Locked locked(*this);
  if (operation.done.load()) return false;
  operation.wants_callback = true;
  if (has_future && !operation.timed()) operation.last_moved = -1;
  operation.has_future |= has_future;
  if (has_future) control_.nudges.signal();
  return true;
}

bool PointToPoint::drain(Clock::duration limit) {
  const auto oldest = [&](bool closing) {
    const Locked locked(*this);
    progress();
    mailbox_.set_closing(closing);
    const Operation::List& pending = mailbox_.pending();
    return std::static_pointer_cast<PendingOperation>(pending.empty() ? nullptr : pending.front());
  };
  const bool limited = limit != Clock::duration::max();
  bool was_busy = callbacks_->load() > in_callback;
  while (const auto operation = oldest(true)) {
    was_busy = true;
    if (!limited) {
      wait(*operation);
    } else if (!wait(*operation, std::chrono::ceil<Timeout>(limit))) {
      peers_.break_group(peers_.own_name() + " has left the group with a message unfinished");
    }
    // This thread was its waiter, so no background thread does this.
    if (operation->done.load()) operation->on_done();
  }
  oldest(false);
  for (; callbacks_->load() > in_callback; was_busy = true)
    std::this_thread::sleep_for(kHelperDelay);
  return was_busy || oldest(false);
}

// With the mutex held.
void PointToPoint::start_helper() {
  if (!std::exchange(helper_running_, true)) run_in_background([this] { help(); });
}

void PointToPoint::help() {
  std::unique_lock lock(mutex_);
  const auto needed = [&] { return waiters_ == 0 && !mailbox_.pending().empty(); };
  for (auto last_needed = Clock::now(); !stopping_;) {
    if (!needed() && Clock::now() - last_needed > kHelperLinger) break;
    lock.unlock();
    control_.nudges.sleep(nudges_seen_, kHelperDelay);
    nudges_seen_ = control_.nudges.count.load();
    for (lock.lock(); needed(); lock.lock()) {
      lock.unlock();
      step(last_needed = Clock::now(), nullptr, kPollInterval);
    }
  }
  helper_running_ = false;
  helper_ended_.notify_all();
}

}  // namespace torch_ext::comm
