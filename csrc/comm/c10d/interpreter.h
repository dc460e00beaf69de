// What the backend needs of the Python interpreter: its signal handlers and its GIL.
#pragma once

namespace torch_ext::comm {

// On the main thread, runs Python's pending signal handlers. If one raises, as Ctrl-C's does, this
// keeps the exception for rethrow_interrupt, and returns true.
bool interrupted();

void rethrow_interrupt();

// Releases the GIL, if this thread has it.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  void* thread_state_ = nullptr;
};

}  // namespace torch_ext::comm
