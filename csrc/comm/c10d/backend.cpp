// The c10d interface. Torch 2.14 renames some of these methods, and forwards to the old names.

#include "comm/c10d/backend.h"

#include "comm/c10d/arguments.h"

#include "comm/c10d/session.h"

namespace torch_ext::comm {
namespace {

using namespace c10d;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

Op op_of(const ReduceOp& op) {
  if (op.op_ != ReduceOp::PREMUL_SUM) return {op.op_, 1};
  const auto* given = static_cast<const NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(given, "PREMUL_SUM needs its factor");
  const Tensor& tensor = given->tensor_factor;
  return {op.op_, tensor.defined() ? tensor.item<double>() : given->double_factor};
}

Tensors flatten(const TensorLists& lists) {
  Tensors result;
  for (const Tensors& list : lists) result.insert(result.end(), list.begin(), list.end());
  return result;
}

template <typename Build>
std::vector<Request> coalesce(const Tensors& outputs, const Tensors& inputs, Build build) {
  TORCH_CHECK_VALUE(
      !inputs.empty() && inputs.size() == outputs.size(),
      "a coalesced collective needs as many outputs as inputs, and at least one; got ",
      outputs.size(), " and ", inputs.size());
  std::vector<Request> requests;
  for (size_t i = 0; i < inputs.size(); ++i) requests.push_back(build(outputs[i], inputs[i]));
  return requests;
}

struct SparseAllReduce {
  Header header;
  Tensor tensor;
};

// What a method of the backend can ask of the communicator.
void perform(Communicator& c, Request& request, Timeout timeout) { c.run({&request, 1}, timeout); }
void perform(Communicator& c, std::vector<Request>& all, Timeout timeout) { c.run(all, timeout); }
void perform(Communicator& c, Header& header, Timeout timeout) { c.run(header, timeout); }
void perform(Communicator& c, SparseAllReduce& task, Timeout timeout) {
  sparse_all_reduce(c, task.header, task.tensor, timeout);
}

class SharedMemoryBackend : public Backend {
 public:
  SharedMemoryBackend(int rank, int size, Communicator::Config config, BackendSettings settings)
      : Backend(rank, size),
        settings_(std::move(settings)),
        timeout_(settings_.timeout),
        global_ranks_(config.members.global_ranks()),
        session_(std::make_unique<Session>(std::move(config), settings_.recorded)) {
    init();
  }

  ~SharedMemoryBackend() override {
    // A forked child has neither the session's threads nor its memory.
    if (session_->forked()) std::ignore = session_.release();
  }

  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input,
                                   const ReduceScatterOptions& opts) override {
    return run(
        Kind::ReduceScatter, OpType::_REDUCE_SCATTER_BASE, opts, output, input,
        [&](auto& args) { return args.reduce_scatter(output, input, op_of(opts.reduceOp)); });
  }

  WorkPointer reduce_scatter(Tensors& outputs, TensorLists& inputs,
                             const ReduceScatterOptions& opts) override {
    return run(Kind::ReduceScatter, OpType::REDUCE_SCATTER, opts, outputs, flatten(inputs),
               [&](auto& args) {
                 return args.reduce_scatter(args.only(outputs), args.only(inputs),
                                            op_of(opts.reduceOp));
               });
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const ReduceScatterOptions& opts) override {
    return run(Kind::ReduceScatter, OpType::COALESCED, opts, outputs, inputs, [&](auto& args) {
      return coalesce(outputs, inputs, [&](const Tensor& output, const Tensor& input) {
        return args.reduce_scatter(output, input, op_of(opts.reduceOp));
      });
    });
  }

  WorkPointer _allgather_base(Tensor& output, Tensor& input,
                              const AllgatherOptions& opts) override {
    return run(Kind::AllGather, OpType::_ALLGATHER_BASE, opts, output, input,
               [&](auto& args) { return args.all_gather(output, input); });
  }

  WorkPointer allgather(TensorLists& outputs, Tensors& inputs,
                        const AllgatherOptions& opts) override {
    return run(Kind::AllGather, OpType::ALLGATHER, opts, flatten(outputs), inputs,
               [&](auto& args) { return args.all_gather(args.only(outputs), args.only(inputs)); });
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const AllgatherOptions& opts) override {
    return run(Kind::AllGather, OpType::COALESCED, opts, outputs, inputs, [&](auto& args) {
      return coalesce(outputs, inputs, [&](const Tensor& output, const Tensor& input) {
        return args.all_gather(output, input);
      });
    });
  }

  // outputs[rank][i] gets that rank's inputs[i].
  WorkPointer allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                  const AllgatherOptions& opts) override {
    return run(Kind::AllGather, OpType::ALLGATHER_COALESCED, opts, flatten(outputs), inputs,
               [&](auto& args) {
                 return coalesce(inputs, inputs, [&](const Tensor&, const Tensor& input) {
                   Tensors gathered;
                   for (const Tensors& list : outputs) {
                     TORCH_CHECK_VALUE(list.size() == inputs.size(),
                                       "all_gather: each output list needs one tensor per input");
                     gathered.push_back(list[&input - inputs.data()]);
                   }
                   return args.all_gather(gathered, input);
                 });
               });
  }

  WorkPointer allreduce(Tensors& tensors, const AllreduceOptions& opts) override {
    if (!tensors.empty() && tensors[0].is_sparse()) return allreduce_sparse(tensors, opts);
    return run(Kind::AllReduce, OpType::ALLREDUCE, opts, tensors, tensors, [&](auto& args) {
      return args.all_reduce(args.only(tensors), op_of(opts.reduceOp));
    });
  }

  WorkPointer allreduce_sparse(Tensors& tensors, const AllreduceOptions& opts) override {
    return run(
        Kind::SparseAllReduce, OpType::_ALLREDUCE_SPARSE, opts, tensors, tensors, [&](auto& args) {
          const Tensor& tensor = args.only(tensors);
          return SparseAllReduce{args.sparse_all_reduce(tensor, op_of(opts.reduceOp)), tensor};
        });
  }

  WorkPointer allreduce_coalesced(Tensors& tensors,
                                  const AllreduceCoalescedOptions& opts) override {
    return run(Kind::AllReduce, OpType::ALLREDUCE_COALESCED, opts, tensors, tensors,
               [&](auto& args) {
                 return coalesce(tensors, tensors, [&](const Tensor& tensor, const Tensor&) {
                   return args.all_reduce(tensor, op_of(opts.reduceOp));
                 });
               });
  }

  WorkPointer reduce(Tensors& tensors, const ReduceOptions& opts) override {
    return run(Kind::Reduce, OpType::REDUCE, opts, tensors, tensors, [&](auto& args) {
      return args.reduce(args.only(tensors), opts.rootRank, op_of(opts.reduceOp));
    });
  }

  WorkPointer broadcast(Tensors& tensors, const BroadcastOptions& opts) override {
    return run(Kind::Broadcast, OpType::BROADCAST, opts, tensors, tensors,
               [&](auto& args) { return args.broadcast(args.only(tensors), opts.rootRank); });
  }

  WorkPointer barrier(const BarrierOptions& opts) override {
    return run(Kind::Barrier, OpType::BARRIER, opts, {}, {},
               [](auto&) { return Header{.kind = Kind::Barrier}; });
  }

  // Every barrier of this backend names the ranks that are missing.
  void monitoredBarrier(const BarrierOptions& opts, bool) override {
    BarrierOptions blocking = opts;
    blocking.asyncOp = false;
    barrier(blocking);
  }

  WorkPointer gather(TensorLists& outputs, Tensors& inputs, const GatherOptions& opts) override {
    const Tensors listed = flatten(outputs);
    return run(Kind::Gather, OpType::GATHER, opts, listed, inputs,
               [&](auto& args) { return args.gather(listed, args.only(inputs), opts.rootRank); });
  }

  // This overrides a method that only recent releases of torch have.
  virtual WorkPointer gather_into_tensor(Tensor& output, Tensor& input, const GatherOptions& opts) {
    return run(Kind::Gather, OpType::GATHER, opts, output, input,
               [&](auto& args) { return args.gather_into(output, input, opts.rootRank); });
  }

  WorkPointer scatter(Tensors& outputs, TensorLists& inputs, const ScatterOptions& opts) override {
    const Tensors listed = flatten(inputs);
    return run(Kind::Scatter, OpType::SCATTER, opts, outputs, listed,
               [&](auto& args) { return args.scatter(args.only(outputs), listed, opts.rootRank); });
  }

  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& opts) override {
    return run(Kind::AllToAll, OpType::ALLTOALL, opts, outputs, inputs,
               [&](auto& args) { return args.all_to_all(outputs, inputs); });
  }

  WorkPointer alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                            std::vector<int64_t>& input_splits,
                            const AllToAllOptions& opts) override {
    return run(Kind::AllToAll, OpType::ALLTOALL_BASE, opts, output, input, [&](auto& args) {
      return args.all_to_all(output, input, output_splits, input_splits);
    });
  }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return point_to_point("send", OpType::SEND, tensors, peer, tag);
  }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return point_to_point("recv", OpType::RECV, tensors, peer, tag);
  }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override {
    return point_to_point("recv", OpType::RECVANYSOURCE, tensors, kAnyPeer, tag);
  }

  bool supportsTensorAlloc(c10::DeviceIndex) override { return true; }

  Tensor allocateTensor(long count, at::TensorOptions options) override {
    TORCH_CHECK_VALUE(options.device().is_cpu(), "empty: shared tensors are on the CPU");
    const auto communicator = session_->communicator("empty");
    try {
      return shared_tensor(communicator->heap(), count, options.dtype().toScalarType());
    } catch (const OutOfMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, std::string("empty: ") + error.what());
    }
  }

  bool supportsSplitting() const override { return true; }

  BackendPointer split(const c10::intrusive_ptr<Store>& store, const std::vector<int>& ranks,
                       const c10::intrusive_ptr<Options>& opts) override {
    std::vector<int> global_ranks;
    for (int rank : ranks) {
      TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "split_group: there is no rank ", rank,
                        " in a group of ", size_);
      global_ranks.push_back(global_ranks_[rank]);
    }
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return settings_.create_subgroup(store, own - ranks.begin(), global_ranks, opts->timeout);
  }

  // A copy, because split_group writes the new group's name and timeout into it.
  c10::intrusive_ptr<Options> getBackendOptions() override {
    auto options = c10::make_intrusive<Options>(kBackendName, timeout_.load());
    options->group_name = getGroupUid();
    options->global_ranks_in_group.assign(global_ranks_.begin(), global_ranks_.end());
    return options;
  }

  const std::string getBackendName() const override { return kBackendName; }
  void setTimeout(Timeout timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_.load(); }
  void shutdown() override { session_->close(); }
  void abort() override { session_->abort(); }

 private:
  template <typename CallOptions, typename Build>
  WorkPointer run(Kind kind, OpType type, const CallOptions& opts, at::ArrayRef<Tensor> outputs,
                  at::ArrayRef<Tensor> inputs, Build build) {
    const Timeout timeout = opts.timeout == kUnsetTimeout ? timeout_.load() : opts.timeout;
    const auto communicator = session_->communicator(name_of(kind));
    const CallInfo call{name_of(kind), type, ++calls_, timeout, outputs, inputs};
    const auto checked = [&] {
      const Arguments arguments(kind, rank_, size_, &communicator->heap());
      try {
        return build(arguments);
      } catch (...) {
        session_->skip_collective(communicator, timeout);
        throw;
      }
    };
    return session_->submit(call, opts.asyncOp, communicator,
                            [communicator, task = checked(), timeout]() mutable {
                              perform(*communicator, task, timeout);
                            });
  }

  WorkPointer point_to_point(const char* name, OpType type, Tensors& tensors, int peer, int tag) {
    TORCH_CHECK_VALUE(tensors.size() == 1, name, ": takes one tensor, not ", tensors.size());
    TORCH_CHECK_VALUE(type == OpType::RECVANYSOURCE || (peer >= 0 && peer < size_ && peer != rank_),
                      name, ": rank ", peer, " is not another rank of this group");
    TORCH_CHECK_VALUE(size_ > 1, name, ": the group has no other rank");
    TORCH_CHECK_VALUE(tag >= 0, name, ": tag ", tag, " is negative");
    return post_message({name, type, ++calls_, timeout_.load(), tensors, tensors},
                        session_->communicator(name), peer, tag);
  }

  const BackendSettings settings_;
  std::atomic<Timeout> timeout_;
  const std::vector<int> global_ranks_;
  std::unique_ptr<Session> session_;
  // Sends and receives count too, as on Gloo. The barrier that ends the group's creation is call 0.
  std::atomic<uint64_t> calls_{UINT64_MAX};
};

}  // namespace

BackendPointer make_backend(Communicator::Config config, BackendSettings settings) {
  guard_lazy_outputs();
  config.kernel = &IntraOpScope::run_batch;
  config.names = kCodeNames;
  config.interrupted = &interrupted;
  const int rank = config.members.rank(), size = config.members.size();
  return c10::make_intrusive<SharedMemoryBackend>(rank, size, std::move(config),
                                                  std::move(settings));
}

}  // namespace torch_ext::comm
