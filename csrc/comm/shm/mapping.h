// RAII wrappers for an anonymous shared file (a memfd) and for its mappings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

namespace torch_ext::comm {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Holds a duplicate of the descriptor that it is given.
class SharedFile {
 public:
  explicit SharedFile(int descriptor);
  SharedFile(const SharedFile&) = delete;
  ~SharedFile();

  // Backs a range with memory now, so that touching it later cannot raise SIGBUS. Throws
  // OutOfMemory if there is too little.
  void commit(int64_t offset, int64_t bytes) const;
  void discard(int64_t offset, int64_t bytes) const;

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

struct Unmap {
  size_t bytes;
  void operator()(char* data) const;
};

using Mapping = std::unique_ptr<char, Unmap>;

enum class Access {
  Peer,    // Read-only. Forked children do not get it.
  Group,   // Writable. Forked children do not get it.
  Tensor,  // Writable. Forked children get it.
};

Mapping map(const SharedFile& file, int64_t offset, size_t bytes, Access access);

// A multiple of the page size on every system.
constexpr int64_t kPageBytes = 64 << 10;

constexpr int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace torch_ext::comm
