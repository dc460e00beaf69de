#include "comm/c10d/session.h"

#include <set>

// From ProcessGroup.hpp, which takes as long to compile as this whole file.
namespace c10d {
bool allow_inflight_collective_as_graph_input();
}

namespace torch_ext::comm {
namespace {

// For a rank that has raised, or dropped its group without destroying it. Its peers may never come.
constexpr std::chrono::seconds kExitTimeout{2};
constexpr auto kUntilInterrupted = Clock::duration::max();

struct Registry {
  std::mutex mutex;
  std::set<Session*> sessions;
};

void break_group(Communicator& communicator, const char* reason) {
  communicator.peers().break_group(communicator.peers().own_name() + reason);
}

// Returns once no collective or message is left. If they take too long, they are made to fail.
void drain(JobQueue& queue, Communicator& communicator, Clock::duration limit) {
  if (queue.held_by_this_thread()) return break_group(communicator, " was interrupted");
  const auto drain_collectives = [&] {
    for (const auto start = Clock::now(); !queue.drain(kPollInterval);) {
      if (Clock::now() - start > limit || (limit == kUntilInterrupted && interrupted())) {
        break_group(communicator, " has left the group with a collective unfinished");
      }
    }
  };
  // The callbacks of messages may start collectives, and those of either may start messages.
  drain_collectives();
  for (bool was_busy = true; was_busy; drain_collectives()) {
    was_busy = communicator.point_to_point().drain(limit);
  }
}

}  // namespace

Session::Session(Communicator::Config config, bool recorded)
    : recorded_(recorded),
      max_threads_(cores_per_rank(config.members.local_size())),
      communicator_(std::make_shared<Communicator>(std::move(config))) {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.sessions.insert(this);
}

Session::~Session() {
  const WithoutGil released;
  {
    Registry& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    registry.sessions.erase(this);
  }
  close(kExitTimeout);
}

std::shared_ptr<Communicator> Session::communicator(const char* name) const {
  if (forked()) raise_backend_error(name, "a forked child cannot use its parent's group");
  const std::lock_guard lock(mutex_);
  if (!communicator_) raise_backend_error(name, "the group has been destroyed");
  return communicator_;
}

WorkPointer Session::blocking_result(const CallInfo& call) const {
  // In that mode torch keeps every collective's Work, and waits on it later.
  const bool wanted = recorded_ || c10d::allow_inflight_collective_as_graph_input();
  return wanted ? completed_work(call) : nullptr;
}

WorkPointer Session::enqueue(const CallInfo& call, bool async,
                             const std::shared_ptr<Communicator>& communicator,
                             std::function<void()> body) {
  TORCH_CHECK(!queue_->held_by_this_thread(), call.name,
              ": a signal handler cannot use the group whose wait it interrupts");
  reporting_failure(call.name, [&] { communicator->peers().check({0, {}}); });
  WorkPointer work = queue_collective(call, queue_, communicator, std::move(body));
  if (async) return work;
  const IntraOpScope threads(max_threads_);
  work->wait(kNoTimeout);
  return blocking_result(call);
}

void Session::skip_collective(const std::shared_ptr<Communicator>& communicator, Timeout timeout) {
  queue_->push({[communicator, timeout] {
                  try {
                    communicator->run(Header{.kind = Kind::Refused}, timeout);
                  } catch (const Failure&) {
                    // The group is broken now, and the next call will say why.
                  }
                },
                [] {}});
}

void Session::close(Clock::duration limit) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Communicator> communicator = communicator_;
  if (!communicator) return;
  lock.unlock();
  // Callbacks may start more collectives until this is over.
  drain(*queue_, *communicator, limit);
  communicator->peers().close();
  const std::lock_guard relocked(mutex_);
  communicator_.reset();
}

void Session::close() {
  if (forked()) return;
  {
    const WithoutGil released;
    close(kUntilInterrupted);
  }
  rethrow_interrupt();
}

void Session::abort() {
  if (forked()) return;
  const WithoutGil released;
  std::unique_lock lock(mutex_);
  if (communicator_) break_group(*communicator_, " has aborted the group");
  lock.unlock();
  close(kExitTimeout);
}

void Session::drain_all(bool failed) {
  const WithoutGil released;
  std::vector<std::pair<std::shared_ptr<JobQueue>, std::shared_ptr<Communicator>>> open;
  {
    Registry& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    for (Session* session : registry.sessions) {
      const std::lock_guard session_lock(session->mutex_);
      if (session->communicator_) open.emplace_back(session->queue_, session->communicator_);
    }
  }
  for (const auto& [queue, communicator] : open) {
    drain(*queue, *communicator, failed ? kExitTimeout : kUntilInterrupted);
    Peers& peers = communicator->peers();
    failed ? peers.monitor().report_death(peers.members().rank())
           : peers.monitor().announce_clean_exit();
  }
}

}  // namespace torch_ext::comm
