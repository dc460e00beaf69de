#include "comm/faults/peers.h"

#include <sched.h>

#include <thread>

namespace torch_ext::comm {
namespace {

using namespace std::chrono_literals;

// A wait spins, then yields, and then sleeps. Spinning must outlast a wake-up, or two ranks would
// keep finding each other asleep; but ranks often outnumber cores, and then it only delays them.
constexpr auto kSpinFor = 100us;
constexpr auto kYieldFor = 500us;

// A yield that takes this long went to a thread that computes, and cost a whole time slice, where
// a sleeper would have been woken ahead of that thread. Yielding is then given up for a while.
constexpr auto kSlowYield = 1ms;
constexpr int kBackoffPerSlowYield = 20;

// A dead rank's connections stay open while a child process has them, so a message from it is
// given up after this many polls.
constexpr int kPollsForDeadPeer = 15;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

Peers::Peers(Members members, std::shared_ptr<const HostMemory> memory,
             std::unique_ptr<Network> network, const std::vector<RingLink>& ring,
             InterruptCheck interrupted)
    : members_(std::move(members)),
      memory_(std::move(memory)),
      network_(std::move(network)),
      interrupted_(interrupted),
      monitor_(members_, *memory_, ring) {}

bool Peers::has_own_core() {
  // The network's threads want one too.
  if (members_.hosts().size() > 1) return false;
  const int own = sched_getcpu() + 1;
  if (control().processor.load(std::memory_order_relaxed) != own) {
    control().processor.store(own, std::memory_order_relaxed);
  }
  int sharers = 0;
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    sharers += memory_->control(local_rank).processor.load(std::memory_order_relaxed) == own;
  }
  return sharers == 1;
}

bool Peers::poll(const Counter& counter, uint64_t value, Clock::duration limit) {
  const auto reached = [&] { return counter.load(std::memory_order_acquire) >= value; };
  const auto start = Clock::now();
  auto now = start;
  const auto spin_for = has_own_core() ? std::min<Clock::duration>(kSpinFor, limit) : 0us;
  for (; now - start < spin_for; now = Clock::now()) {
    for (int i = 0; i < 16; ++i, relax()) {
      if (reached()) return true;
    }
  }
  while (now - start < std::min<Clock::duration>(kYieldFor, limit) &&
         now >= yield_again_at_.load()) {
    const auto before = now;
    sched_yield();
    now = Clock::now();
    if (now - before > kSlowYield) {
      yield_again_at_ =
          now + kBackoffPerSlowYield * std::min<Clock::duration>(now - before, kPollInterval);
    }
    if (reached()) return true;
  }
  return false;
}

void Peers::await_slowly(const Call& call, int local_rank, const Counter& counter, uint64_t value) {
  if (poll(counter, value)) return;
  auto deadline = Clock::now() + clamp_timeout(call.timeout);
  control().awaited.store(local_rank + 1, std::memory_order_relaxed);
  while (true) {
    memory_->control(local_rank).doorbell.sleep(counter, value, kPollInterval);
    if (counter.load(std::memory_order_acquire) >= value) break;
    monitor_.read_notices();
    check_while_waiting(call);
    const auto overdue = time_past(call, deadline);
    if (overdue < 0s) continue;
    fail_if_a_rank_is_frozen(call);

    // The rank to blame is then the one at the end of the chain of waiting ranks. If that one is
    // waiting for the network, it is about to give a better reason itself.
    int late = local_rank;
    for (int hops = 0; hops < members_.local_size(); ++hops) {
      const int next = memory_->control(late).awaited.load(std::memory_order_relaxed) - 1;
      if (next < 0 || next == members_.local_rank()) break;
      late = next;
    }
    const bool on_network = memory_->control(late).awaited.load(std::memory_order_relaxed) < 0;
    if (!on_network || overdue > 3 * kGracePeriod) {
      fail(describe_timeout(call.timeout, name_late_ranks(call, late)));
    }
  }
  control().awaited.store(0, std::memory_order_relaxed);
}

// Names `late`, a local rank, and the host's other ranks that have not entered the collective.
std::string Peers::name_late_ranks(const Call& call, int late) const {
  std::string names = members_.name(members_.host_ranks()[late]);
  for (int other = 0; other < members_.local_size(); ++other) {
    const Counter& entered = memory_->control(other).headers[call.sequence % 2].sequence;
    if (other == late || entered.load() >= call.sequence) continue;
    names += ", " + members_.name(members_.host_ranks()[other]);
  }
  return names;
}

Message Peers::send(const Call& call, int peer, int tag, const void* data, size_t bytes) {
  try {
    return {peer, network_->send(peer, tag, data, bytes)};
  } catch (const ConnectionLost&) {
    fail_on_lost_connection(call, peer);
  }
}

Message Peers::receive(const Call& call, int peer, int tag, void* data, size_t bytes) {
  try {
    return {peer, network_->receive(peer, tag, data, bytes)};
  } catch (const ConnectionLost&) {
    fail_on_lost_connection(call, peer);
  }
}

void Peers::await(const Call& call, const Message& message, Suspects suspects) {
  auto deadline = Clock::now() + clamp_timeout(call.timeout);
  control().awaited.store(-1, std::memory_order_relaxed);
  try {
    for (int polls_since_death = 0; !monitor_.wait_one_interval(*message.transfer);) {
      check_while_waiting(call);
      if (monitor_.dead_rank() == message.peer && ++polls_since_death > kPollsForDeadPeer) {
        fail(describe_lost_connection(message.peer));
      }
      const auto overdue = time_past(call, deadline);
      if (overdue < 0s) continue;
      fail_if_a_rank_is_frozen(call);
      // The peer may itself be waiting, and then a rank nearer to the cause is about to name it.
      if (overdue < (suspects == Suspects::Anyone ? 2 : 1) * kGracePeriod) continue;
      std::string awaited = members_.name(message.peer);
      for (const std::vector<int>& host : members_.hosts()) {
        if (suspects != Suspects::Peer && host[0] == message.peer && host.size() > 1) {
          awaited = "the host of " + awaited + (host.size() > 2 ? " to " : " and ") +
                    members_.name(host.back());
        }
      }
      if (suspects == Suspects::Anyone) awaited += ", or a rank that it waits for";
      fail(describe_timeout(call.timeout, awaited));
    }
  } catch (const ConnectionLost&) {
    fail_on_lost_connection(call, message.peer);
  }
  control().awaited.store(0, std::memory_order_relaxed);
}

// How far the deadline lies in the past. The first rank to time out in a collective brings every
// rank's deadline forward. Otherwise the rank that waits for the absent one, and alone can name it,
// would stay silent if it had itself come late.
Clock::duration Peers::time_past(const Call& call, Clock::time_point& deadline) {
  const auto now = Clock::now();
  if (now >= deadline) monitor_.report_timeout(call.sequence);
  if (monitor_.overdue(call.sequence)) deadline = std::min(deadline, now + kPollInterval);
  return now - deadline;
}

void Peers::check_while_waiting(const Call& call) {
  check(call);
  break_if_interrupted();
  check(call);
}

void Peers::break_if_interrupted() {
  if (interrupted_()) break_group(own_name() + " was interrupted");
}

void Peers::fail_if_a_rank_is_frozen(const Call& call) {
  const int frozen = monitor_.silent_rank(std::max(call.timeout / 2, kGracePeriod));
  if (frozen < 0) return;
  fail(describe_timeout(call.timeout, members_.name(frozen) + ", which does not respond"));
}

std::string Peers::describe_timeout(Timeout timeout, const std::string& awaited) const {
  return own_name() + " timed out after " + std::to_string(timeout.count()) + " ms, waiting for " +
         awaited;
}

std::string Peers::describe_lost_connection(int peer) const {
  const std::string name = members_.name(peer), known = monitor_.cause();
  if (known.starts_with(name + " ")) return known;
  // Other hosts may know that a leader is gone without knowing that this call needed it.
  const std::string lost = own_name() + " lost its connection to " + name;
  return known.empty() ? lost : lost + ", and " + known;
}

void Peers::fail_on_lost_connection(const Call& call, int peer) {
  // The peer may only have hung up because of a third rank.
  const auto deadline = Clock::now() + kGracePeriod;
  while (!is_broken() && !monitor_.fails(call.sequence) && Clock::now() < deadline) {
    std::this_thread::sleep_for(kPollInterval / 10);
  }
  check(call);
  fail(describe_lost_connection(peer));
}

bool Peers::set_broken(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (broken_.load()) return false;
  cause_ = cause;
  broken_.store(true);
  return true;
}

void Peers::break_group(const std::string& cause) {
  if (!set_broken(cause)) return;
  monitor_.record_failure(control().finished.load() + 1, cause);
  control().broken.store(true);
  control().doorbell.ring();
  control().packets.signal();
  if (network_) network_->disconnect();
}

void Peers::fail(const std::string& cause) {
  break_group(cause);
  // If another thread broke the group, the notice must still be up before this rank's tensors,
  // which peers may be reading, go back to their owner.
  monitor_.record_failure(control().finished.load() + 1, cause_);
  throw Failure(cause_);
}

void Peers::close() { set_broken("the group has been destroyed"); }

}  // namespace torch_ext::comm
