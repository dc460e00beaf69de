// A function with a stack of its own, which can stop in the middle and be resumed.
#pragma once

#include <memory>

namespace torch_ext::gpu {

// The tests switch fibers many millions of times. swapcontext would make a system call for each
// switch, and AddressSanitizer intercepts it, so this saves the few registers itself.
class Fiber {
 public:
  // The first resume() calls `function`, which must neither return nor throw.
  explicit Fiber(void (*function)());

  // Runs the fiber until it calls suspend().
  void resume();

  // Called on the fiber: continues after the resume() that is running it.
  void suspend();

 private:
  std::unique_ptr<void*[]> stack_;
  void* fiber_top_ = nullptr;   // The fiber's stack pointer, while it is suspended.
  void* caller_top_ = nullptr;  // That of resume()'s caller, while the fiber runs.
};

}  // namespace torch_ext::gpu
