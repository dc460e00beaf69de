// Cuts a line into the pieces that block.h describes. Places count in scan order, so that a
// reverse scan is a forward one over the mirrored line.
#pragma once

#include <algorithm>

#include "cpu/kernels/scan/block.h"
#include "plan/scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class PieceCursor {
 public:
  // Blocks end on a multiple of `grid`, kStride or kTile, from the start of their segment.
  PieceCursor(const ScanPlan& plan, int64_t grid) : plan_(plan), grid_(grid) {}

  int64_t place() const { return place_; }

  // Goes to where a block with this limit ends.
  void seek(int64_t limit) {
    segment_ = 0;
    for (int64_t after = limit == 0 ? 0 : plan_.segments; after - segment_ > 1;) {
      const int64_t middle = (segment_ + after) / 2;
      (boundary(middle) <= limit ? segment_ : after) = middle;
    }
    place_ = limit - ((limit - boundary(segment_)) & (grid_ - 1));
  }

  void rewind_segment() { place_ = boundary(segment_); }
  void skip(int64_t count) { place_ += count; }

  // Writes pieces from here to at most `limit`, and returns their end. They break at multiples of
  // `depth` from the start of their segment.
  Piece* cut(int64_t limit, int64_t depth, Piece* piece) {
    const int64_t origin = place_, last_segment = plan_.segments - 1;
    int64_t place = place_, segment = segment_;
    int64_t begin = boundary(segment), end = boundary(segment + 1);
    while (place < limit) {
      while (end <= place) {
        begin = end;
        end = boundary(++segment + 1);
      }
      const int64_t stop = end <= limit ? end : place + ((limit - place) & -grid_);
      if (stop == place) break;
      const int64_t number = plan_.reverse ? last_segment - segment : segment;
      // Only the first piece can start a segment or be out of step, and only the last be short.
      bool starts = place == begin;
      int64_t next = place + depth - ((place - begin) & (depth - 1));
      for (; next < stop; place = next, next += depth, starts = false) {
        *piece++ = {number,
                    static_cast<int32_t>(place - origin),
                    static_cast<int32_t>(next - place),
                    static_cast<uint8_t>((place - begin) & (kTile - 1)),
                    starts,
                    false};
      }
      *piece++ = {number,
                  static_cast<int32_t>(place - origin),
                  static_cast<int32_t>(stop - place),
                  static_cast<uint8_t>((place - begin) & (kTile - 1)),
                  starts,
                  stop == end};
      place = stop;
    }
    place_ = place;
    segment_ = segment;
    return piece;
  }

 private:
  int64_t boundary(int64_t index) const {
    if (plan_.offsets == nullptr) return index * plan_.length;
    if (plan_.reverse) index = plan_.segments - index;
    const int64_t offset = plan_.offsets_dtype == DType::Int32
                               ? static_cast<const int32_t*>(plan_.offsets)[index]
                               : static_cast<const int64_t*>(plan_.offsets)[index];
    return plan_.reverse ? plan_.length - offset : offset;
  }

  const ScanPlan& plan_;
  int64_t grid_;
  int64_t place_ = 0, segment_ = 0;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
