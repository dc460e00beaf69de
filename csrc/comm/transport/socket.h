// A connected stream socket that carries small records of a fixed size, and never blocks. No child
// process inherits it, so the other end sees it close as soon as this process ends.
#pragma once

#include <cstddef>
#include <string>

namespace torch_ext::comm {

class Socket {
 public:
  explicit Socket(int descriptor);  // Keeps a duplicate of the descriptor.
  Socket(const Socket&) = delete;
  ~Socket();

  int descriptor() const { return descriptor_; }

  // Ignores errors, which receive() reports as Closed. The caller must send too little to fill the
  // socket's buffer.
  void send(const void* record, size_t bytes) const;

  enum class Status { Received, Nothing, Closed };
  Status receive(void* record, size_t bytes);

 private:
  int descriptor_;
  std::string partial_;  // What has arrived of the next record.
};

}  // namespace torch_ext::comm
