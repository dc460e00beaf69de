#include "comm/c10d/interpreter.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace torch_ext::comm {
namespace {

thread_local std::exception_ptr pending_interrupt;

}  // namespace

bool interrupted() {
  if (pending_interrupt) return true;
  if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized()) return false;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  pending_interrupt = std::make_exception_ptr(pybind11::error_already_set());
  return true;
}

void rethrow_interrupt() {
  if (pending_interrupt) std::rethrow_exception(std::exchange(pending_interrupt, nullptr));
}

WithoutGil::WithoutGil() {
  if (Py_IsInitialized() && PyGILState_Check()) thread_state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (thread_state_) PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state_));
}

}  // namespace torch_ext::comm
