// The Work objects that asynchronous calls return, and the exceptions that calls raise.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/c10d/interpreter.h"
#include "comm/engine/communicator.h"
#include "comm/engine/job_queue.h"

namespace torch_ext::comm {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

[[noreturn]] void raise_backend_error(const char* name, const std::string& cause);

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

// One call of the backend. Its tensors are kept alive until it is over.
struct CallInfo {
  const char* name;
  c10d::OpType type;
  uint64_t sequence_number;
  Timeout timeout;
  at::ArrayRef<at::Tensor> outputs, inputs;

  std::string profiler_title() const { return std::string("torch_ext:") + name; }
};

// Queues `body`, which performs one collective on `communicator`.
WorkPointer queue_collective(const CallInfo& call, const std::shared_ptr<JobQueue>& queue,
                             const std::shared_ptr<Communicator>& communicator,
                             std::function<void()> body);

// For a collective that has already run.
WorkPointer completed_work(const CallInfo& call);

// Sends the call's one input, or receives into its one output. `peer` may be kAnyPeer.
WorkPointer post_message(const CallInfo& call, const std::shared_ptr<Communicator>& communicator,
                         int peer, int tag);

}  // namespace torch_ext::comm
