#include "comm/core/batch.h"

#include <algorithm>

#include "cpu/reduce_subnormals.h"

namespace torch_ext::comm {
namespace {

// More streams than this outrun the processor's prefetchers and write buffers.
constexpr size_t kMostMoves = 3;

}  // namespace

void Batch::add(const cpu::Move& move) {
  if (!can_join(move)) flush();
  moves_.push_back(move);
}

void Batch::add(const cpu::Merge& merge) {
  flush();
  sources_.assign(merge.sources, merge.sources + merge.source_count);
  merge_ = merge;
  merge_->sources = sources_.data();
}

void Batch::flush() {
  if (!merge_ && moves_.empty()) return;
  const cpu::KeepingSubnormals exact;
  kernel_(merge_ ? &*merge_ : nullptr, moves_.data(), moves_.size());
  merge_.reset();
  moves_.clear();
}

Batch::Range Batch::range_of(cpu::ReduceOperand operand) const {
  const DType element = merge_->reduction->element;
  const size_t bytes = operand.partial ? reduce::accumulator_size_of(element) : size_of(element);
  return {operand.data, merge_->count * bytes};
}

bool Batch::can_join(const cpu::Move& move) const {
  const Range read{move.source, move.bytes}, written{move.target, move.bytes};
  const auto conflicts = [&](const cpu::Move& earlier) {
    const Range target{earlier.target, earlier.bytes};
    return target.overlaps(read) || target.overlaps(written) ||
           written.overlaps({earlier.source, earlier.bytes});
  };
  if (moves_.size() == kMostMoves || std::ranges::any_of(moves_, conflicts)) return false;
  if (!merge_) return true;
  const Range result = range_of(merge_->target);
  const auto overwritten = [&](cpu::ReduceOperand source) {
    return written.overlaps(range_of(source));
  };
  return (read.begin == result.begin || !read.overlaps(result)) && !written.overlaps(result) &&
         std::ranges::none_of(sources_, overwritten);
}

}  // namespace torch_ext::comm
