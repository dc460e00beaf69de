#include "comm/transport/socket.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <system_error>

namespace torch_ext::comm {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> descriptors;
};

// Locked across a fork, so that the child finds the set whole, and can close them all.
OpenSockets& open_sockets() {
  static OpenSockets* sockets = [] {
    pthread_atfork([] { sockets->mutex.lock(); }, [] { sockets->mutex.unlock(); },
                   [] {
                     for (int descriptor : sockets->descriptors) close(descriptor);
                     sockets->descriptors.clear();
                     sockets->mutex.unlock();
                   });
    return new OpenSockets;
  }();
  return *sockets;
}

}  // namespace

Socket::Socket(int descriptor) {
  const std::lock_guard lock(open_sockets().mutex);
  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "socket");
  open_sockets().descriptors.insert(descriptor_);
}

Socket::~Socket() {
  const std::lock_guard lock(open_sockets().mutex);
  if (open_sockets().descriptors.erase(descriptor_)) close(descriptor_);
}

void Socket::send(const void* record, size_t bytes) const {
  ::send(descriptor_, record, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
}

Socket::Status Socket::receive(void* record, size_t bytes) {
  char* target = static_cast<char*>(record);
  const ssize_t count = recv(descriptor_, target, bytes - partial_.size(), MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return Status::Nothing;
  if (count <= 0) return Status::Closed;
  partial_.append(target, count);
  if (partial_.size() < bytes) return Status::Nothing;
  partial_.copy(target, bytes);
  partial_.clear();
  return Status::Received;
}

}  // namespace torch_ext::comm
