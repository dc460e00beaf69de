#include "comm/c10d/session.h"

#include <set>

// From ProcessGroup.hpp, which takes as long to compile as this whole file.
namespace c10d {
bool allow_inflight_collective_as_graph_input();
}

namespace torch_ext::comm {
namespace {

using namespace std::chrono_literals;
using c10::ivalue::Future;

// For a rank that has raised, or dropped its group without destroying it. Its peers may never come.
constexpr auto kExitTimeout = 2s;
constexpr auto kUntilInterrupted = Clock::duration::max();

struct Registry {
  std::mutex mutex;
  std::set<Session*> sessions;
};

// Never destroyed, and new in a forked child, where the old mutex may be locked for good.
Registry& registry() {
  static Registry* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Registry; });
    return new Registry;
  }();
  return *instance;
}

void break_group(Communicator& communicator, const char* reason) {
  const Members& members = communicator.peers().members();
  communicator.peers().break_group(members.name(members.rank()) + reason);
}

// Returns once no job is left. If they take too long, they are made to fail.
void drain(JobQueue& queue, Communicator& communicator, Clock::duration limit) {
  if (queue.held_by_this_thread()) return break_group(communicator, " was interrupted");
  for (const auto start = Clock::now(); !queue.drain(kPollInterval);) {
    if (Clock::now() - start > limit || (limit == kUntilInterrupted && interrupted())) {
      break_group(communicator, " has left the group with a collective unfinished");
    }
  }
}

class QueuedWork : public c10d::Work {
 public:
  QueuedWork(const Submission& submission, const char* title, std::shared_ptr<JobQueue> queue,
             std::weak_ptr<Communicator> owner)
      : Work(-1, submission.type, title,
             title ? std::optional(submission.inputs.vec()) : std::nullopt),
        name_(name_of(submission.kind)),
        outputs_(submission.outputs.vec()),
        queue_(std::move(queue)),
        owner_(std::move(owner)),
        future_(c10::make_intrusive<Future>(c10::ListType::ofTensors())) {}

  void run(const std::function<void()>& body) {
    try {
      try {
        body();
      } catch (const Failure& failure) {
        raise_backend_error(name_, failure.what());
      }
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  void complete() {
    finish(error_);
    error_ ? future_->setError(error_) : future_->markCompleted(outputs_);
  }

  bool isCompleted() override { return future_->completed(); }
  c10::intrusive_ptr<Future> getFuture() override { return future_; }
  std::vector<at::Tensor> result() override { return outputs_; }

  // Passing the time limit leaves the collective running, and the group usable.
  bool wait(std::chrono::milliseconds limit) override {
    const auto start = Clock::now();
    const bool limited = limit != kNoTimeout;
    while (!isCompleted()) {
      TORCH_CHECK(fork_generation() == generation_, name_, ": a forked child cannot wait on it");
      TORCH_CHECK(!queue_->held_by_this_thread(), name_, ": a signal handler cannot wait on it");
      const auto left = limited ? limit - (Clock::now() - start) : Clock::duration(kPollInterval);
      if (left <= 0s) {
        const auto cause = "timed out after waiting " + std::to_string(limit.count()) + " ms";
        raise_backend_error(name_, cause.c_str());
      }
      const auto done = [&] { return isCompleted(); };
      if (queue_->wait(done, std::min<Clock::duration>(left, kPollInterval), !limited)) break;
      if (interrupted()) {
        if (const auto owner = owner_.lock()) break_group(*owner, " was interrupted");
        // The caller is about to get its tensors back.
        while (!queue_->wait(done, kPollInterval, false)) continue;
      }
    }
    rethrow_interrupt();
    return Work::wait();
  }

 private:
  const char* const name_;
  const std::vector<at::Tensor> outputs_;
  const std::shared_ptr<JobQueue> queue_;
  const std::weak_ptr<Communicator> owner_;
  const c10::intrusive_ptr<Future> future_;
  const int generation_ = fork_generation();
  std::exception_ptr error_;
};

}  // namespace

void raise_backend_error(const char* name, const char* cause) {
  C10_THROW_ERROR(DistBackendError, std::string(name) + ": " + cause);
}

Session::Session(Communicator::Config config)
    : communicator_(std::make_shared<Communicator>(std::move(config))), queue_(JobQueue::start()) {
  const std::lock_guard lock(registry().mutex);
  registry().sessions.insert(this);
}

Session::~Session() {
  const WithoutGil released;
  {
    const std::lock_guard lock(registry().mutex);
    registry().sessions.erase(this);
  }
  close(kExitTimeout);
}

std::shared_ptr<Communicator> Session::communicator(const char* name) const {
  if (forked()) raise_backend_error(name, "a forked child cannot use its parent's group");
  const std::lock_guard lock(mutex_);
  if (!communicator_) raise_backend_error(name, "the group has been destroyed");
  return communicator_;
}

const char* Session::profiler_title(Kind kind) {
  static const auto* titles = [] {
    auto* result = new std::vector<std::string>;
    for (int kind = 0; kind <= static_cast<int>(Kind::Refused); ++kind) {
      result->push_back(std::string("torch_ext:") + name_of(static_cast<Kind>(kind)));
    }
    return result;
  }();
  return (*titles)[static_cast<int>(kind)].c_str();
}

Session::WorkPointer Session::blocking_result(const Submission& submission) {
  // In this mode torch keeps every collective's Work, and waits on it later.
  if (!c10d::allow_inflight_collective_as_graph_input()) return nullptr;
  auto work =
      c10::make_intrusive<QueuedWork>(submission, nullptr, nullptr, std::weak_ptr<Communicator>());
  work->complete();
  return work;
}

Session::WorkPointer Session::enqueue(const Submission& submission,
                                      const std::shared_ptr<Communicator>& communicator,
                                      std::function<void()> body) {
  const char* name = name_of(submission.kind);
  TORCH_CHECK(!queue_->held_by_this_thread(), name,
              ": a signal handler cannot use the group whose wait it interrupts");
  reporting_failure(name, [&] { communicator->peers().check({0, {}}); });

  // Storages too, because assigning to a tensor's `data` gives it another.
  std::vector<c10::IValue> kept;
  for (const auto& tensors : {submission.outputs, submission.inputs}) {
    for (const at::Tensor& tensor : tensors) {
      kept.push_back(tensor.has_storage() ? c10::IValue(tensor.storage()) : c10::IValue(tensor));
    }
  }
  auto work = c10::make_intrusive<QueuedWork>(submission, profiler_title(submission.kind), queue_,
                                              communicator);
  queue_->push({[work, body = std::move(body)] { work->run(body); },
                [work, kept = std::move(kept)] { work->complete(); }});
  if (submission.async) return work;
  work->wait(kNoTimeout);
  return blocking_result(submission);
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
  std::shared_ptr<Communicator> communicator;
  {
    const std::lock_guard lock(mutex_);
    communicator = communicator_;
  }
  if (!communicator) return;
  // Callbacks may start more collectives until this is over.
  drain(*queue_, *communicator, limit);
  communicator->peers().close();
  {
    const std::lock_guard lock(mutex_);
    communicator_.reset();
  }
  queue_->stop();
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
    const std::lock_guard lock(registry().mutex);
    for (Session* session : registry().sessions) {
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
