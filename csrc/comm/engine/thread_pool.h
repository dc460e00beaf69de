// The threads that do the background work of all the process's groups.
#pragma once

#include <functional>

namespace torch_ext::comm {

// Starts `task` at once, on a new thread if none is idle: tasks may wait for each other, through
// other ranks. A thread ends after a second without work. `task` must not throw.
void run_in_background(std::function<void()> task);

}  // namespace torch_ext::comm
