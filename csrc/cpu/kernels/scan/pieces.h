// Cuts a line into the pieces that block.h describes. Places count in scan order, so that a
// reverse scan is a forward one over the mirrored line.
#pragma once

#include <algorithm>

#include "cpu/kernels/scan/block.h"
#include "ops/scan_plan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class PieceCursor {
 public:
  // Blocks end on a multiple of `grid`, a group or a tile, from the start of their segment.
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

  // Writes the pieces from here to at most `limit`, and returns their end.
  Piece* cut(int64_t limit, Piece* piece) {
    const int64_t origin = place_, last = plan_.length - 1, last_segment = plan_.segments - 1;
    const bool reverse = plan_.reverse;
    int64_t place = place_, segment = segment_;
    int64_t begin = boundary(segment), end = boundary(segment + 1);
    while (place < limit) {
      while (end <= place) {
        begin = end;
        end = boundary(++segment + 1);
      }
      const int64_t in_tile = (place - begin) & (kTile - 1);
      const int64_t tile_end = std::min(end, place - in_tile + kTile);
      const int64_t count = tile_end <= limit ? tile_end - place : (limit - place) & -grid_;
      if (count == 0) break;
      *piece++ = {static_cast<int32_t>(place - origin),
                  static_cast<int32_t>(count),
                  reverse ? last - place : place,
                  reverse ? last_segment - segment : segment,
                  place == begin,
                  in_tile == 0,
                  place + count == tile_end && tile_end != end};
      place += count;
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
