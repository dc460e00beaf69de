// Checks a collective's tensors, and describes them to the engine.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/engine/communicator.h"

namespace torch_ext::comm {

// `code` is a c10d::ReduceOp::RedOpType.
struct Op {
  uint8_t code = 0;
  double factor = 1;
};

extern const CodeNames kCodeNames;

// A flat tensor that the host's other ranks can read in place.
at::Tensor shared_tensor(SharedHeap& heap, int64_t count, at::ScalarType type);

// Builds the request of one collective of `kind`, or raises an error that says what is wrong.
class Arguments {
 public:
  using Tensor = at::Tensor;
  using Tensors = at::ArrayRef<at::Tensor>;

  Arguments(Kind kind, int rank, int size, const SharedHeap* heap)
      : kind_(kind), name_(name_of(kind)), rank_(rank), size_(size), heap_(heap) {}

  Request reduce_scatter(const Tensor& output, const Tensor& input, Op op) const;
  Request reduce_scatter(const Tensor& output, Tensors inputs, Op op) const;
  Request all_gather(const Tensor& output, const Tensor& input) const;
  Request all_gather(Tensors outputs, const Tensor& input) const;
  Request all_reduce(const Tensor& tensor, Op op) const;
  Request reduce(const Tensor& tensor, int64_t root, Op op) const;
  Request broadcast(const Tensor& tensor, int64_t root) const;

  Request gather(Tensors outputs, const Tensor& input, int64_t root) const;
  Request gather_into(const Tensor& output, const Tensor& input, int64_t root) const;
  Request scatter(const Tensor& output, Tensors inputs, int64_t root) const;
  Request all_to_all(Tensors outputs, Tensors inputs) const;
  Request all_to_all(const Tensor& output, const Tensor& input, at::IntArrayRef output_splits,
                     at::IntArrayRef input_splits) const;

  Header sparse_all_reduce(const Tensor& tensor, Op op) const;

  // c10d passes a list with an entry per device of the rank. This backend takes exactly one.
  template <typename T>
  const T& only(const std::vector<T>& list) const {
    TORCH_CHECK_VALUE(list.size() == 1, name_, ": takes one tensor per rank, not ", list.size());
    return list[0];
  }

 private:
  template <typename Listed>
  Request with_root(const Tensor& single, bool written, int64_t root, Listed listed) const;
  Request start(Collective collective, const Tensor& model) const;
  void set_op(Request& request, Op op) const;
  void set_root(Request& request, int64_t root) const;
  Block block(const Request& request, const Tensor& tensor, bool written) const;
  std::vector<Block> blocks(const Request& request, Tensors tensors, bool written) const;
  std::vector<Block> even_blocks(const Request& request, const Tensor& tensor, bool written,
                                 int64_t count) const;
  std::vector<Block> split_blocks(const Request& request, const Tensor& tensor, bool written,
                                  at::IntArrayRef splits) const;
  // kNotShared unless the tensor is contiguous, and from this group's heap.
  int64_t heap_offset(const Tensor& tensor) const;
  void check_count(int rank, const Block& listed, const Block& single) const;

  const Kind kind_;
  const char* const name_;
  const int rank_, size_;
  const SharedHeap* const heap_;
};

// Checks one tensor, and returns all of it as a Block. If it is `written`, this also tells autograd
// that it changes.
Block block_of(const char* name, const at::Tensor& tensor, bool written);

// `header` is from Arguments::sparse_all_reduce.
void sparse_all_reduce(Communicator& communicator, const Header& header, const at::Tensor& tensor,
                       Timeout timeout);

}  // namespace torch_ext::comm
