// Runs a group's collectives one at a time, in the same order on every rank. A background thread
// runs the asynchronous ones, but a caller that would only be waiting runs them itself, which saves
// two thread switches.
//
// The order is that of the calls, with one exception. A future's callback runs on the caller's
// thread if the future is already complete, and otherwise later, when the caller may have queued
// more. So that timing makes no difference, a job keeps the queue to itself while its callbacks
// run, and the collectives that they start run at once, ahead of all that are queued.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace torch_ext::comm {

class JobQueue : public std::enable_shared_from_this<JobQueue> {
 public:
  // One collective. Neither function may throw.
  struct Job {
    std::function<void()> run;
    std::function<void()> complete;  // Runs the callbacks, which may push more jobs.
  };

  // The right to run a collective.
  class RunLock {
   public:
    explicit RunLock(JobQueue* queue) : queue_(queue) {}
    RunLock(const RunLock&) = delete;
    ~RunLock();
    explicit operator bool() const { return queue_ != nullptr; }

   private:
    JobQueue* queue_;
  };

  // Succeeds if nothing is queued or running.
  RunLock try_lock();

  void push(Job job);

  // Waits until a job makes done() true or `limit` has passed, and returns done(). With `help`, the
  // caller runs queued jobs in the meantime, which may take longer than `limit`.
  bool wait(const std::function<bool()>& done, std::chrono::nanoseconds limit, bool help);

  // Waits, at most `limit`, until no job is left, and returns whether none is.
  bool drain(std::chrono::nanoseconds limit);

  // Whether this thread is in the middle of a collective, as it is in a signal handler that
  // interrupts a wait.
  bool held_by_this_thread();

 private:
  bool idle() const { return jobs_.empty() && runner_ == std::thread::id(); }
  bool in_own_callback() const { return runner_ == std::this_thread::get_id() && in_callback_; }
  bool run_next(std::unique_lock<std::mutex>& lock);
  void run(Job job);
  void release();
  void start_worker();

  std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Job> jobs_;
  std::thread::id runner_;    // The thread that is running a collective or its callbacks, if any.
  bool in_callback_ = false;  // Only the thread `runner_` uses it.
  bool worker_started_ = false;
};

}  // namespace torch_ext::comm
