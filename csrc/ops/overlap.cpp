#include "ops/overlap.h"

#include <algorithm>

namespace torch_ext {
namespace {

// A tensor's bytes: `start`, plus a multiple of each stride below its count.
struct Footprint {
  struct Axis {
    int64_t stride, count;
  };

  explicit Footprint(const at::Tensor& tensor)
      : start(reinterpret_cast<intptr_t>(tensor.const_data_ptr())), width(tensor.element_size()) {
    for (int64_t i = 0; i < tensor.dim(); ++i) {
      if (tensor.size(i) > 1) axes.push_back({tensor.stride(i) * width, tensor.size(i)});
    }
  }

  intptr_t start;
  int64_t width;
  c10::SmallVector<Axis, 8> axes;
};

// Looks for whole numbers n[i], each in its own range, that put the sum of n[i] * stride[i] in
// [low, high]. That is hard in general, but largest stride first, views leave few candidates.
class StrideSearch {
 public:
  void add(int64_t stride, int64_t least, int64_t most) {
    for (Term& term : terms_) {
      if (term.stride != stride) continue;
      term.least += least;
      term.most += most;
      return;
    }
    if (stride != 0) terms_.push_back({stride, least, most});
  }

  // Also true when the search grows too long to tell.
  bool may_reach(int64_t low, int64_t high) {
    std::sort(terms_.begin(), terms_.end(), [](Term a, Term b) { return a.stride > b.stride; });
    return search(0, low, high);
  }

 private:
  struct Term {
    int64_t stride, least, most;
  };

  static int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }

  bool search(size_t index, int64_t low, int64_t high) {
    if (index == terms_.size()) return low <= 0 && 0 <= high;
    int64_t rest_least = 0, rest_most = 0;
    for (size_t i = index + 1; i < terms_.size(); ++i) {
      rest_least += terms_[i].least * terms_[i].stride;
      rest_most += terms_[i].most * terms_[i].stride;
    }
    const auto [stride, least, most] = terms_[index];
    const int64_t last = std::min(most, floor_divide(high - rest_least, stride));
    for (int64_t n = std::max(least, -floor_divide(rest_most - low, stride)); n <= last; ++n) {
      if (--budget_ < 0 || search(index + 1, low - n * stride, high - n * stride)) return true;
    }
    return false;
  }

  c10::SmallVector<Term, 8> terms_;
  int64_t budget_ = 1 << 24;
};

}  // namespace

bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;
  const auto axes = Footprint(tensor).axes;
  // Two indices of one element first differ, upwards, along some axis.
  for (size_t first = 0; first < axes.size(); ++first) {
    StrideSearch search;
    search.add(axes[first].stride, 1, axes[first].count - 1);
    for (size_t i = first + 1; i < axes.size(); ++i) {
      search.add(axes[i].stride, 1 - axes[i].count, axes[i].count - 1);
    }
    if (search.may_reach(0, 0)) return true;
  }
  return false;
}

Overlap overlap_of(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device()) return Overlap::None;
  const Footprint first(a), second(b);
  const auto same_axis = [](auto x, auto y) { return x.stride == y.stride && x.count == y.count; };
  if (first.start == second.start && first.width == second.width && a.numel() == b.numel() &&
      std::equal(first.axes.begin(), first.axes.end(), second.axes.begin(), second.axes.end(),
                 same_axis)) {
    return Overlap::Same;
  }
  StrideSearch search;
  for (const auto& axis : first.axes) search.add(axis.stride, 0, axis.count - 1);
  for (const auto& axis : second.axes) search.add(axis.stride, 1 - axis.count, 0);
  const int64_t gap = second.start - first.start;
  return search.may_reach(gap - first.width + 1, gap + second.width - 1) ? Overlap::Partial
                                                                         : Overlap::None;
}

}  // namespace torch_ext
