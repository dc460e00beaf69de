#include "comm/c10d/arguments.h"

#include <c10/core/CPUAllocator.h>

#include "cpu/pages.h"
#include "ops/operands.h"
#include "ops/overlap.h"
#include "ops/reduce.h"

namespace torch_ext::comm {
namespace {

constexpr bool kRead = false, kWritten = true;

// In the order of c10d::ReduceOp::RedOpType.
const char* op_name(uint8_t code) {
  constexpr const char* kNames[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                    "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return code < std::size(kNames) ? kNames[code] : "UNUSED";
}

void free_allocation(void* allocation) { delete static_cast<SharedHeap::Allocation*>(allocation); }

// For a strided block, these are the bounds of its whole tensor.
std::pair<const char*, const char*> bounds_of(const Block& block, int element_bytes) {
  int64_t span = block.count;
  if (block.layout) {
    span = 1;
    for (int i = 0; i < block.layout->dims; ++i) {
      span += (block.layout->dim[i].size - 1) * block.layout->dim[i].stride[0];
    }
  }
  return {block.data, block.data + span * element_bytes};
}

// Schedules allow an output block to start where the input block of the same index does.
void find_overlap(Request& request) {
  const auto &inputs = request.inputs, &outputs = request.outputs;
  for (size_t out = 0; out < outputs.size(); ++out) {
    const Block& output = outputs[out];
    if (output.count == 0) continue;
    const auto [begin, end] = bounds_of(output, request.element_bytes);
    for (size_t in = 0; in < inputs.size(); ++in) {
      const Block& input = inputs[in];
      const auto [input_begin, input_end] = bounds_of(input, request.element_bytes);
      if (input.count == 0 || input_end <= begin || end <= input_begin) continue;
      request.overlapping |=
          in != out || input.data != output.data || input.layout || output.layout;
    }
  }
}

// Functional collectives and FSDP2 pass outputs whose pages have yet to be touched.
void expect_fresh(const at::Tensor& output) {
  if (output.is_contiguous()) cpu::prefer_huge_pages(output.mutable_data_ptr(), output.nbytes());
}

Request finish(Request request) {
  request.describe_blocks();
  find_overlap(request);
  return request;
}

}  // namespace

const CodeNames kCodeNames{
    [](uint8_t code) -> std::string { return op_name(code); },
    [](uint8_t code) { return dtype_name(static_cast<at::ScalarType>(code)); }};

at::Tensor shared_tensor(SharedHeap& heap, int64_t count, at::ScalarType type) {
  const int64_t element_bytes = c10::elementSize(type);
  TORCH_CHECK_VALUE(count >= 0 && count <= INT64_MAX / element_bytes, "empty: cannot have ", count,
                    " elements");
  auto allocation = heap.allocate(count * element_bytes);
  char* data = allocation->data();
  c10::Storage storage(c10::Storage::use_byte_size_t(), count * element_bytes,
                       at::DataPtr(data, allocation.release(), &free_allocation, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKey::CPU, c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return tensor;
}

Block block_of(const char* name, const at::Tensor& tensor, bool written) {
  TORCH_CHECK_VALUE(tensor.is_cpu(), name, ": the torch_ext backend takes CPU tensors, not ",
                    tensor.device(), "; for both, use \"cpu:torch_ext,cuda:nccl\"");
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), name,
      ": takes dense tensors, not sparse, nested or quantized ones");
  TORCH_CHECK_VALUE(
      !tensor.is_conj() && !tensor.is_neg(), name,
      ": the tensor is a lazily conjugated or negated view; call resolve_conj() and resolve_neg()");
  const void* data = written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  Block block{static_cast<char*>(const_cast<void*>(data)), tensor.numel(), nullptr, 0};
  if (block.count == 0) return block;
  if (!tensor.is_contiguous()) {
    TORCH_CHECK_VALUE(!written || !overlaps_itself(tensor), name,
                      ": the output holds one element at several indices; clone it");
    auto layout = std::make_shared<StridedLayout>();
    layout->copy_rows = TORCH_EXT_FOR_CURRENT_ISA(copy_rows);
    for (int64_t i = tensor.dim() - 1; i >= 0; --i) {
      auto* inner = layout->dims > 0 ? &layout->dim[layout->dims - 1] : nullptr;
      if (inner && tensor.stride(i) == inner->size * inner->stride[0]) {
        inner->size *= tensor.size(i);
      } else {
        TORCH_CHECK_VALUE(layout->dims < kMaxDims, name, ": the tensor has too many dimensions");
        layout->add({tensor.size(i), {tensor.stride(i)}});
      }
    }
    block.layout = std::move(layout);
  }
  // FSDP frees parameters by resizing their storage.
  const auto [begin, end] = bounds_of(block, tensor.itemsize());
  TORCH_CHECK_VALUE(
      tensor.storage_offset() * tensor.itemsize() + (end - begin) <= tensor.storage().nbytes(),
      name, ": the tensor's storage has been freed or shrunk");
  if (written && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  return block;
}

Request Arguments::reduce_scatter(const Tensor& output, const Tensor& input, Op op) const {
  Request request = start(Collective::ReduceScatter, input);
  request.outputs.resize(size_);
  request.outputs[rank_] = block(request, output, kWritten);
  request.inputs = even_blocks(request, input, kRead, output.numel());
  request.header.heap_offset = heap_offset(input);
  expect_fresh(output);
  set_op(request, op);
  return finish(std::move(request));
}

Request Arguments::reduce_scatter(const Tensor& output, Tensors inputs, Op op) const {
  Request request = start(Collective::ReduceScatter, output);
  request.outputs.resize(size_);
  request.outputs[rank_] = block(request, output, kWritten);
  request.inputs = blocks(request, inputs, kRead);
  check_count(rank_, request.inputs[rank_], request.outputs[rank_]);
  set_op(request, op);
  return finish(std::move(request));
}

Request Arguments::all_gather(const Tensor& output, const Tensor& input) const {
  Request request = start(Collective::AllGather, input);
  request.inputs.resize(size_);
  request.inputs[rank_] = block(request, input, kRead);
  request.outputs = even_blocks(request, output, kWritten, input.numel());
  request.header.heap_offset = heap_offset(input);
  expect_fresh(output);
  return finish(std::move(request));
}

Request Arguments::all_gather(Tensors outputs, const Tensor& input) const {
  Request request = start(Collective::AllGather, input);
  request.inputs.resize(size_);
  request.inputs[rank_] = block(request, input, kRead);
  request.outputs = blocks(request, outputs, kWritten);
  check_count(rank_, request.outputs[rank_], request.inputs[rank_]);
  request.header.heap_offset = heap_offset(input);
  return finish(std::move(request));
}

Request Arguments::all_reduce(const Tensor& tensor, Op op) const {
  Request request = start(Collective::AllReduce, tensor);
  const Block whole = block(request, tensor, kWritten);
  const int64_t share = (whole.count + size_ - 1) / size_;
  request.inputs.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    const int64_t first = std::min(rank * share, whole.count);
    request.inputs.push_back(
        whole.slice(first, std::min(share, whole.count - first), request.element_bytes));
  }
  request.outputs = request.inputs;
  request.header.heap_offset = heap_offset(tensor);
  set_op(request, op);
  request.describe_blocks();
  return request;
}

Request Arguments::reduce(const Tensor& tensor, int64_t root, Op op) const {
  Request request = start(Collective::ReduceScatter, tensor);
  set_root(request, root);
  request.inputs.resize(size_);
  request.inputs[root] = block(request, tensor, root == rank_);
  request.outputs = request.inputs;
  request.header.heap_offset = heap_offset(tensor);
  set_op(request, op);
  request.describe_blocks();
  return request;
}

Request Arguments::broadcast(const Tensor& tensor, int64_t root) const {
  Request request = start(Collective::AllGather, tensor);
  set_root(request, root);
  request.inputs.resize(size_);
  request.inputs[root] = block(request, tensor, root != rank_);
  request.outputs = request.inputs;
  request.header.heap_offset = heap_offset(tensor);
  request.describe_blocks();
  return request;
}

// Gather and scatter are all-to-alls in which only the blocks to or from the root are not empty.
// Each rank's `single` goes to or comes from its place among the root's listed(request).
template <typename Listed>
Request Arguments::with_root(const Tensor& single, bool written, int64_t root,
                             Listed listed) const {
  Request request = start(Collective::AllToAll, single);
  set_root(request, root);
  request.inputs.resize(size_);
  request.outputs.resize(size_);
  Block& own = (written ? request.outputs : request.inputs)[root];
  own = block(request, single, written);
  if (root == rank_) {
    std::vector<Block>& all = written ? request.inputs : request.outputs;
    all = listed(request);
    for (int rank = 0; rank < size_; ++rank) check_count(rank, all[rank], own);
  }
  request.header.count = request.longest_block = single.numel();
  find_overlap(request);
  return request;
}

Request Arguments::gather(Tensors outputs, const Tensor& input, int64_t root) const {
  return with_root(input, kRead, root,
                   [&](const Request& request) { return blocks(request, outputs, kWritten); });
}

Request Arguments::gather_into(const Tensor& output, const Tensor& input, int64_t root) const {
  return with_root(input, kRead, root, [&](const Request& request) {
    return even_blocks(request, output, kWritten, input.numel());
  });
}

Request Arguments::scatter(const Tensor& output, Tensors inputs, int64_t root) const {
  return with_root(output, kWritten, root,
                   [&](const Request& request) { return blocks(request, inputs, kRead); });
}

Request Arguments::all_to_all(Tensors outputs, Tensors inputs) const {
  TORCH_CHECK_VALUE(!inputs.empty(), name_, ": the list of inputs is empty");
  Request request = start(Collective::AllToAll, inputs[0]);
  request.inputs = blocks(request, inputs, kRead);
  request.outputs = blocks(request, outputs, kWritten);
  request.describe_all_to_all(rank_);
  find_overlap(request);
  return request;
}

Request Arguments::all_to_all(const Tensor& output, const Tensor& input,
                              at::IntArrayRef output_splits, at::IntArrayRef input_splits) const {
  Request request = start(Collective::AllToAll, input);
  request.inputs = split_blocks(request, input, kRead, input_splits);
  request.outputs = split_blocks(request, output, kWritten, output_splits);
  request.describe_all_to_all(rank_);
  find_overlap(request);
  expect_fresh(output);
  return request;
}

Header Arguments::sparse_all_reduce(const Tensor& tensor, Op op) const {
  TORCH_CHECK_VALUE(op.code == 0, name_, ": takes SUM, not ", op_name(op.code));
  Header header = start(Collective::AllReduce, tensor).header;
  header.count = tensor.numel();
  header.split = tensor.sparse_dim();
  for (int64_t size : tensor.sizes()) header.split = mix(header.split, size);
  return header;
}

Request Arguments::start(Collective collective, const Tensor& model) const {
  Request request;
  request.header.kind = kind_;
  request.header.dtype = static_cast<uint8_t>(model.scalar_type());
  request.collective = collective;
  request.element_bytes = model.itemsize();
  return request;
}

void Arguments::set_op(Request& request, Op op) const {
  const auto type = static_cast<at::ScalarType>(request.header.dtype);
  request.reduction = plan_reduction(name_, type, op_name(op.code), op.factor, size_);
  request.header.op = op.code;
  request.header.factor = op.factor;
}

void Arguments::set_root(Request& request, int64_t root) const {
  TORCH_CHECK_VALUE(root >= 0 && root < size_, name_, ": there is no rank ", root,
                    " in a group of ", size_);
  request.header.root = root;
}

Block Arguments::block(const Request& request, const Tensor& tensor, bool written) const {
  const auto type = static_cast<at::ScalarType>(request.header.dtype);
  TORCH_CHECK_TYPE(tensor.scalar_type() == type, name_, ": tensors must have one dtype, but got ",
                   dtype_name(type), " and ", dtype_name(tensor.scalar_type()));
  return block_of(name_, tensor, written);
}

std::vector<Block> Arguments::blocks(const Request& request, Tensors tensors, bool written) const {
  TORCH_CHECK_VALUE(std::ssize(tensors) == size_, name_, ": the list needs one tensor for each of ",
                    size_, " ranks, but has ", tensors.size());
  std::vector<Block> result;
  result.reserve(size_);
  for (const Tensor& tensor : tensors) result.push_back(block(request, tensor, written));
  return result;
}

std::vector<Block> Arguments::even_blocks(const Request& request, const Tensor& tensor,
                                          bool written, int64_t count) const {
  const Block whole = block(request, tensor, written);
  TORCH_CHECK_VALUE(whole.count == size_ * count, name_, ": with ", size_, " ranks and an ",
                    written ? "input" : "output", " of ", count, " elements, the ",
                    written ? "output" : "input", " needs ", size_ * count, ", but has ",
                    whole.count);
  std::vector<Block> result;
  result.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    result.push_back(whole.slice(rank * count, count, request.element_bytes));
  }
  return result;
}

std::vector<Block> Arguments::split_blocks(const Request& request, const Tensor& tensor,
                                           bool written, at::IntArrayRef splits) const {
  const Block whole = block(request, tensor, written);
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  const auto fault = [&] {
    return c10::str(name_, ": cannot split the ", rows, " rows of the ",
                    written ? "output" : "input", " among ", size_, " ranks ",
                    splits.empty() ? "evenly" : c10::str("as ", splits));
  };
  TORCH_CHECK_VALUE(splits.empty() || std::ssize(splits) == size_, fault());
  const int64_t row = rows > 0 ? whole.count / rows : 0;
  std::vector<Block> result;
  result.reserve(size_);
  int64_t first = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const int64_t taken = splits.empty() ? rows / size_ : splits[rank];
    TORCH_CHECK_VALUE(taken >= 0 && taken <= rows - first, fault());
    result.push_back(whole.slice(first * row, taken * row, request.element_bytes));
    first += taken;
  }
  TORCH_CHECK_VALUE(first == rows, fault());
  return result;
}

void Arguments::check_count(int rank, const Block& listed, const Block& single) const {
  TORCH_CHECK_VALUE(listed.count == single.count, name_, ": tensor ", rank, " of the list has ",
                    listed.count, " elements, but needs ", single.count);
}

int64_t Arguments::heap_offset(const Tensor& tensor) const {
  const auto* allocation =
      tensor.storage().data_ptr().cast_context<SharedHeap::Allocation>(&free_allocation);
  if (!allocation || allocation->heap() != heap_ || !tensor.is_contiguous()) return kNotShared;
  return allocation->offset() + tensor.storage_offset() * tensor.itemsize();
}

}  // namespace torch_ext::comm
