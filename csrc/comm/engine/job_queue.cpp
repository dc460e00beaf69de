#include "comm/engine/job_queue.h"

#include <utility>

#include "comm/engine/thread_pool.h"

namespace torch_ext::comm {

JobQueue::RunLock::~RunLock() {
  if (queue_ == nullptr) return;
  const std::lock_guard lock(queue_->mutex_);
  queue_->release();
}

JobQueue::RunLock JobQueue::try_lock() {
  const std::lock_guard lock(mutex_);
  if (!idle()) return RunLock(nullptr);
  runner_ = std::this_thread::get_id();
  return RunLock(this);
}

void JobQueue::push(Job job) {
  std::unique_lock lock(mutex_);
  if (in_own_callback()) {
    lock.unlock();
    return run(std::move(job));
  }
  jobs_.push_back(std::move(job));
  if (runner_ == std::thread::id()) start_worker();
}

bool JobQueue::wait(const std::function<bool()>& done, std::chrono::nanoseconds limit, bool help) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::unique_lock lock(mutex_);
  while (!done()) {
    // While a callback waits, no other thread can run a job.
    if ((help || in_own_callback()) && run_next(lock)) continue;
    if (progress_.wait_until(lock, deadline) == std::cv_status::timeout) return done();
  }
  return true;
}

bool JobQueue::drain(std::chrono::nanoseconds limit) {
  return wait([&] { return idle() || (jobs_.empty() && in_own_callback()); }, limit, false);
}

bool JobQueue::held_by_this_thread() {
  const std::lock_guard lock(mutex_);
  return runner_ == std::this_thread::get_id() && !in_callback_;
}

bool JobQueue::run_next(std::unique_lock<std::mutex>& lock) {
  const bool nested = in_own_callback();
  if (jobs_.empty() || (runner_ != std::thread::id() && !nested)) return false;
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  runner_ = std::this_thread::get_id();
  lock.unlock();
  run(std::move(job));
  lock.lock();
  if (!nested) release();
  return true;
}

// The job's captures are freed here too, before the queue can be seen idle.
void JobQueue::run(Job job) {
  const bool nested = std::exchange(in_callback_, false);
  std::exchange(job.run, nullptr)();
  in_callback_ = true;
  std::exchange(job.complete, nullptr)();
  in_callback_ = nested;
}

void JobQueue::release() {
  runner_ = {};
  if (!jobs_.empty()) start_worker();
  progress_.notify_all();
}

void JobQueue::start_worker() {
  if (worker_started_) return;
  run_in_background([queue = shared_from_this()] {
    std::unique_lock lock(queue->mutex_);
    while (queue->run_next(lock)) continue;
    queue->worker_started_ = false;
  });
  worker_started_ = true;
}

}  // namespace torch_ext::comm
