// Process-wide state in the presence of fork, whose child has the parent's memory but not its
// threads, and may find any mutex locked for good.
#pragma once

#include <pthread.h>

namespace torch_ext::comm {

// The process's one T. It is never destroyed, and a forked child gets a new one.
template <typename T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

// A value that changes in a forked child. It is much cheaper than getpid.
inline const void* process_identity() {
  struct Identity {};
  return &per_process<Identity>();
}

}  // namespace torch_ext::comm
