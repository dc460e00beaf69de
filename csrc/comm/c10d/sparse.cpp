// All-reduce of a sparse COO tensor: every rank gathers all the indices and values, and adds them.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include "comm/c10d/arguments.h"

namespace torch_ext::comm {
namespace {

using at::Tensor;

// In the tree of the dense reductions.
Tensor sum_of(at::ArrayRef<Tensor> terms) {
  if (terms.size() == 1) return terms[0];
  const size_t left = reduce::left_leaves(terms.size());
  return sum_of(terms.slice(0, left)).add(sum_of(terms.slice(left)));
}

void sum_into(const Tensor& tensor, Communicator& communicator, Timeout timeout) {
  const Members& members = communicator.peers().members();
  const Arguments arguments(Kind::SparseAllReduce, members.rank(), members.size(), nullptr);
  // Rank r has rows[r] rows.
  const auto all_gather = [&](const Tensor& own, const std::vector<int64_t>& rows) {
    std::vector<int64_t> shape = own.sizes().vec();
    std::vector<Tensor> all;
    for (int64_t count : rows) {
      shape[0] = count;
      all.push_back(at::empty(shape, own.options()));
    }
    Request request = arguments.all_gather(all, own);
    communicator.run({&request, 1}, timeout);
    return all;
  };

  const Tensor own = tensor.detach().coalesce();
  std::vector<int64_t> counts;
  for (const Tensor& count :
       all_gather(at::full({1}, own._nnz(), at::kLong), std::vector<int64_t>(members.size(), 1))) {
    counts.push_back(count.item<int64_t>());
  }
  const std::vector<Tensor> indices = all_gather(own._indices().t(), counts);
  const std::vector<Tensor> values = all_gather(own._values(), counts);

  const at::ScalarType type = tensor.scalar_type();
  const at::ScalarType wide =
      tensor.is_floating_point() && tensor.itemsize() < 4 ? at::kFloat : type;
  std::vector<Tensor> terms;
  for (int rank = 0; rank < members.size(); ++rank) {
    terms.push_back(at::_sparse_coo_tensor_unsafe(indices[rank].t(), values[rank].to(wide),
                                                  tensor.sizes(), tensor.options().dtype(wide),
                                                  /*is_coalesced=*/true));
  }
  tensor.copy_(sum_of(terms).coalesce().to(type));
}

}  // namespace

void sparse_all_reduce(Communicator& communicator, const Header& header, const Tensor& tensor,
                       Timeout timeout) {
  communicator.run(header, timeout);
  // This may be a background thread, which has none of the caller's modes.
  const c10::InferenceMode inference(tensor.is_inference());
  const at::NoGradGuard untracked;
  try {
    sum_into(tensor, communicator, timeout);
  } catch (const c10::Error& error) {
    Peers& peers = communicator.peers();
    peers.fail(peers.own_name() + " failed: " + error.what_without_backtrace());
  }
}

}  // namespace torch_ext::comm
