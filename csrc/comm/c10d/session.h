// A group's life, from creation to destruction, and the way its collectives get run: at once on
// the calling thread where that keeps their order, and otherwise through the queue.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/c10d/interpreter.h"
#include "comm/engine/communicator.h"
#include "comm/engine/job_queue.h"

namespace torch_ext::comm {

[[noreturn]] void raise_backend_error(const char* name, const char* cause);

// Turns a Failure into the exception of the signal that caused it, or into a DistBackendError.
template <typename Body>
void reporting_failure(const char* name, Body&& body) {
  try {
    body();
  } catch (const Failure& failure) {
    rethrow_interrupt();
    raise_backend_error(name, failure.what());
  }
}

struct Submission {
  Kind kind;
  c10d::OpType type;
  bool async;
  at::ArrayRef<at::Tensor> outputs, inputs;  // To keep alive.
};

class Session {
 public:
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;

  explicit Session(Communicator::Config config);
  ~Session();

  // Raises if the group is destroyed, or belongs to the process that this one was forked from.
  std::shared_ptr<Communicator> communicator(const char* name) const;

  // `body` makes the calls of `communicator`. A blocking submission returns null, as NCCL's do:
  // making a Work and waiting on it from Python would take longer than a small collective does.
  template <typename Body>
  WorkPointer submit(const Submission& submission,
                     const std::shared_ptr<Communicator>& communicator, Body&& body) {
    if (!submission.async) {
      if (const auto turn = queue_->try_lock()) {
        RECORD_USER_SCOPE(profiler_title(submission.kind));
        reporting_failure(name_of(submission.kind), body);
        return blocking_result(submission);
      }
    }
    return enqueue(submission, communicator, std::forward<Body>(body));
  }

  // Takes the place of a collective whose arguments this rank refused, without waiting. If every
  // rank refused, the group goes on; if not, the others raise, and none pairs with the wrong call.
  void skip_collective(const std::shared_ptr<Communicator>& communicator, Timeout timeout);

  // Lets queued work finish, and frees everything.
  void close();
  void abort();

  bool forked() const { return fork_generation() != generation_; }

  // For the interpreter's exit, after which no thread may complete a future or free a tensor.
  // `failed` says that an exception ends it.
  static void drain_all(bool failed);

 private:
  static const char* profiler_title(Kind kind);
  static WorkPointer blocking_result(const Submission& submission);
  WorkPointer enqueue(const Submission& submission,
                      const std::shared_ptr<Communicator>& communicator,
                      std::function<void()> body);
  void close(Clock::duration limit);

  const int generation_ = fork_generation();
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  const std::shared_ptr<JobQueue> queue_;
};

}  // namespace torch_ext::comm
