#include "comm/engine/job_queue.h"

#include <utility>

namespace torch_ext::comm {
namespace {

// The queue whose job this thread is completing.
thread_local const JobQueue* completing = nullptr;

}  // namespace

std::shared_ptr<JobQueue> JobQueue::start() {
  auto queue = std::make_shared<JobQueue>();
  queue->worker_ = std::thread([queue] {
    std::unique_lock lock(queue->mutex_);
    while (!queue->stopping_ || !queue->jobs_.empty()) {
      if (!queue->run_next(lock)) queue->work_available_.wait(lock);
    }
  });
  return queue;
}

JobQueue::RunLock::~RunLock() {
  if (queue_ == nullptr) return;
  const std::lock_guard lock(queue_->mutex_);
  queue_->runner_ = {};
  if (!queue_->jobs_.empty()) queue_->work_available_.notify_one();
  queue_->progress_.notify_all();
}

JobQueue::RunLock JobQueue::try_lock() {
  const std::lock_guard lock(mutex_);
  if (!idle()) return RunLock(nullptr);
  runner_ = std::this_thread::get_id();
  return RunLock(this);
}

void JobQueue::push(Job job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  ++incomplete_;
  // A future's callback may wait on the future of a collective that it starts, as DDP's PowerSGD
  // hook does. It may be occupying the only thread that would run that collective.
  if (completing == this || stopping_) {
    while (!jobs_.empty()) {
      if (!run_next(lock)) progress_.wait(lock);
    }
    return;
  }
  lock.unlock();
  work_available_.notify_one();
}

bool JobQueue::wait(const std::function<bool()>& done, std::chrono::nanoseconds limit, bool help) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::unique_lock lock(mutex_);
  while (!done()) {
    if ((help || completing == this) && run_next(lock)) continue;
    if (progress_.wait_until(lock, deadline) == std::cv_status::timeout) return done();
  }
  return true;
}

bool JobQueue::drain(std::chrono::nanoseconds limit) {
  return wait([&] { return idle() && (incomplete_ == 0 || completing == this); }, limit, false);
}

bool JobQueue::held_by_this_thread() {
  const std::lock_guard lock(mutex_);
  return runner_ == std::this_thread::get_id();
}

void JobQueue::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  const auto self = std::this_thread::get_id();
  const bool would_wait_for_itself = worker_.get_id() == self || runner_ == self;
  lock.unlock();
  work_available_.notify_one();
  would_wait_for_itself ? worker_.detach() : worker_.join();
}

bool JobQueue::run_next(std::unique_lock<std::mutex>& lock) {
  if (jobs_.empty() || runner_ != std::thread::id()) return false;
  {
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    runner_ = std::this_thread::get_id();
    lock.unlock();
    {
      const RunLock turn(this);
      std::exchange(job.run, nullptr)();
    }
    const JobQueue* outer = std::exchange(completing, this);
    job.complete();
    completing = outer;
  }
  lock.lock();
  --incomplete_;
  progress_.notify_all();
  if (stopping_) work_available_.notify_one();
  return true;
}

}  // namespace torch_ext::comm
