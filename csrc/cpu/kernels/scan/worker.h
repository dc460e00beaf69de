// Turns a strip into blocks for a scanner. The same code serves every operator.
#pragma once

#include <cstring>
#include <memory>
#include <tuple>

#include "cpu/kernels/scan/operands.h"
#include "cpu/kernels/scan/pieces.h"
#include "cpu/kernels/scan/tuning.h"
#include "cpu/kernels/vector.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

struct alignas(64) CacheLine {
  char bytes[64];
};

// The calling thread's scratch memory. It is kept between calls, since fresh pages would cost more
// than a small scan does.
inline char* thread_scratch(size_t bytes) {
  thread_local std::unique_ptr<CacheLine[]> scratch;
  thread_local size_t capacity = 0;
  if (capacity < bytes) {
    // Not zeroed: most of it is room for a worst case, and its pages are never touched.
    scratch.reset(new CacheLine[bytes / sizeof(CacheLine)]);
    capacity = bytes;
  }
  return scratch[0].bytes;
}

// Copies between a line whose tiles differ in length and a matrix with a row for each tile. Copying
// whole rows has no branch to mispredict. What spills into the next tile is overwritten when that
// tile is copied.
template <int kBytes, bool kIntoRows>
void move_tiles(char* line, int64_t length, char* rows, const Piece* tiles, int64_t count,
                bool reverse) {
  const auto move = [&](int64_t i, int64_t steps, auto copy) TORCH_EXT_INLINE_LAMBDA {
    char* in_line = line + (reverse ? 1 - steps - tiles[i].begin : tiles[i].begin) * kBytes;
    char* in_rows = rows + (i * kTile + (reverse ? kTile - steps : 0)) * kBytes;
    kIntoRows ? copy(in_rows, in_line, steps * kBytes) : copy(in_line, in_rows, steps * kBytes);
  };
  // memcpy would move half a register at a time.
  const auto copy_row = [](char* to, const char* from, int64_t bytes) TORCH_EXT_INLINE_LAMBDA {
    TORCH_EXT_UNROLL
    for (int at = 0; at < bytes; at += kVectorBytes) store(to + at, load<Vector<float>>(from + at));
  };
  int64_t i = 0;
  for (; i < count && tiles[i].begin + kTile <= length; ++i) move(i, kTile, copy_row);
  for (; i < count; ++i) {
    if (kIntoRows) std::memset(rows + i * kTile * kBytes, 0, kTile * kBytes);
    move(i, tiles[i].count,
         [](char* to, const char* from, size_t bytes) { std::memcpy(to, from, bytes); });
  }
}

// Without segments, tiles are scanned without move_tiles, so a short last tile needs its own block.
inline bool has_tail_block(const ScanPlan& plan, const Division& division) {
  return division.lanes_are_tiles() && !is_segmented(plan) &&
         plan.length % division.block_length > kTile && plan.length % kTile != 0;
}

inline int64_t blocks_per_strip(const ScanPlan& plan, const Division& division) {
  return (plan.length + division.block_length - 1) / division.block_length +
         has_tail_block(plan, division);
}

// One thread's current block, and the scratch memory that it uses.
class Worker {
  using Role = ScanPlan::Role;

 public:
  Worker(const ScanPlan& plan, const BlockScanner& scanner, const Division& division,
         RowsOfLine rows = {})
      : plan_(plan),
        scanner_(scanner),
        division_(division),
        operands_(plan, division),
        cursor_(plan, division.grid),
        blocks_(blocks_per_strip(plan, division)) {
    block_.lanes_are = division.lanes_are;
    block_.in_place = is_in_place(plan);
    block_.rows = rows;
    block_.gathers = division.gathers;
    block_.layer_steps = plan.length;
    block_.reverse = plan.reverse;
    block_.exclusive = plan.exclusive;
    lay_out(thread_scratch(lay_out(nullptr)));
  }

  void* prefix() const { return prefix_; }

  void enter_strip(int64_t strip) {
    operands_.enter_strip(strip);
    if (cuts_at_resets()) cursor_.follow(operands_.mask());
  }

  void seek(int64_t block) { cursor_.seek(start_of(block)); }

  // Moves to the start of the segment that `block` starts in, and returns the block to enter next.
  int64_t seek_segment_of(int64_t block) {
    seek(block);
    if (block == 0) return 0;
    cursor_.rewind_segment();
    return (cursor_.place() + division_.grid - 1) / division_.block_length;
  }

  // Blocks must be entered in order, starting from the last seek.
  void enter_block(int64_t index) {
    cut(index);
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (!is_streamed(role) || !operands_.has(role)) continue;
      stream(role) = line_[role] = operands_.open(role);
      if (division_.lanes_are_tiles()) fold_into_rows(role);
    }
    if (operands_.has(Role::kInitial))
      block_.initials = operands_.open_initials(pieces_, piece_count_);
    if (operands_.has(Role::kFinal)) block_.finals = operands_.open_finals();
    if (operands_.has(Role::kReset)) open_resets();
  }

  void skip_outputs() const { scanner_.skip_outputs(block_); }
  void fold_tiles(void* prefix) const { scanner_.fold_tiles(block_, pieces_, prefix); }

  void write_outputs() const {
    scanner_.write_outputs(block_);
    for (int role : {Role::kOutput, Role::kPositions}) {
      if (!operands_.has(role)) continue;
      if (is_ragged_) move_ragged<false>(role);
      operands_.close(role);
    }
    if (operands_.has(Role::kFinal)) operands_.close_finals(pieces_, piece_count_);
  }

 private:
  bool cuts_at_resets() const { return division_.lanes_are_tiles() && operands_.has(Role::kReset); }

  void open_resets() {
    block_.resets = resets_;
    if (division_.lanes_are_tiles()) {
      for (int64_t p = 0; p < piece_count_; ++p) resets_[p] = pieces_[p].is_reset;
      return;
    }
    const Stream mask = operands_.mask();
    uint32_t* words = resets_;
    for (int64_t layer = 0; layer < block_.layers; ++layer) {
      // A reverse scan also takes the layers from the last to the first.
      const int64_t first = cursor_.place() - length_ +
                            (plan_.reverse ? layer + 1 - block_.layers : layer) * plan_.length;
      for (int64_t p = 0; p < piece_count_; ++p, words += block_.width) {
        pack_resets(words, mask, block_.width, first + pieces_[p].begin, pieces_[p].count);
      }
    }
  }

  // Divides `memory` among the buffers, and returns the bytes used. Given null, it only measures.
  size_t lay_out(char* memory) {
    size_t used = 0;
    const auto take = [&](size_t bytes) {
      char* start = memory == nullptr ? nullptr : memory + used;
      used += (bytes + 2 * sizeof(CacheLine) - 1) & -sizeof(CacheLine);
      return start;
    };
    const int64_t length = std::min(plan_.length, division_.block_length + division_.grid);
    const int64_t pieces =
        cuts_at_resets() ? length : std::min(length, length / division_.depth + 2 + plan_.segments);
    const bool tiles = division_.lanes_are_tiles();
    const int64_t lanes = division_.lanes_are == LanesAre::Steps ? 1 : scanner_.lanes;
    const int64_t vectors = (tiles ? pieces : division_.strip_lines) / lanes + 1;
    pieces_ = reinterpret_cast<Piece*>(take(pieces * sizeof(Piece)));
    block_.vector_capacity = vectors;
    block_.progress = take(vectors * scanner_.progress_bytes);
    operands_.take_buffers(
        take, length * division_.strip_lines * division_.strip_layers + scanner_.lanes);
    if (operands_.has(Role::kReset)) {
      const int64_t words =
          pieces * division_.strip_lines * division_.strip_layers + scanner_.lanes;
      resets_ = reinterpret_cast<uint32_t*>(take(words * sizeof(uint32_t)));
    }
    if (!tiles) return used;
    block_.states = take(vectors * scanner_.tile_bytes);
    prefix_ = take(scanner_.state_bytes);
    leads_ = reinterpret_cast<int64_t*>(take((pieces + scanner_.lanes) * sizeof(int64_t)));
    for (int role = 0; role < ScanPlan::kRoles && is_segmented(plan_); ++role) {
      if (is_streamed(role) && operands_.has(role))
        rows_[role] = take(pieces * kTile * size_of(operands_.scanned_dtype(role)));
    }
    return used;
  }

  Stream& stream(int role) {
    return role == Role::kOutput      ? block_.output
           : role == Role::kPositions ? block_.positions
                                      : block_.input[role - Role::kInput];
  }

  // A block's first step, before the cursor rounds it down to Division::grid.
  int64_t start_of(int64_t block) const {
    const int64_t nominal = block * division_.block_length;
    if (nominal < plan_.length) return nominal;
    return block < blocks_ ? plan_.length & -kTile : plan_.length;
  }

  void cut(int64_t index) {
    const int64_t limit = start_of(index + 1);
    const int64_t begin = cursor_.place();
    // Reuses the previous block's pieces where they would be the same, as they mostly are without
    // segments or when a block holds whole lines.
    const Shape shape{limit - begin, begin == 0, limit == plan_.length, begin % kTile};
    if (shape == shape_ && !cuts_at_resets() &&
        (plan_.offsets == nullptr || plan_.length <= division_.block_length)) {
      cursor_.skip(length_);
    } else {
      shape_ = shape;
      piece_count_ = cursor_.cut(limit, division_.depth, pieces_) - pieces_;
      length_ = cursor_.place() - begin;
      block_.pieces = pieces_;
      block_.piece_count = piece_count_;
      if (division_.lanes_are_tiles()) give_each_lane_a_tile();
    }
    if (!division_.lanes_are_tiles()) block_.width = operands_.lines();
    block_.layers = operands_.layers();
    block_.origin = plan_.reverse ? plan_.length - 1 - begin : begin;
    operands_.enter_block(begin, length_);
  }

  void give_each_lane_a_tile() {
    int32_t longest = 0;
    for (int64_t i = 0; i < piece_count_; ++i) {
      leads_[i] = plan_.reverse ? -pieces_[i].begin : pieces_[i].begin;
      longest = std::max(longest, pieces_[i].count);
    }
    is_ragged_ = length_ != piece_count_ * longest;
    one_tile_ = {0, 0, longest, 0, false, true, false};
    block_.pieces = &one_tile_;
    block_.piece_count = 1;
    block_.width = piece_count_;
    block_.leads = leads_;
  }

  void fold_into_rows(int role) {
    Stream& tiles = stream(role);
    if (is_ragged_) {
      const int64_t bytes = size_of(operands_.scanned_dtype(role));
      tiles.data = rows_[role] + (plan_.reverse ? (kTile - 1) * bytes : 0);
      tiles.lane_bytes = kTile * bytes;
      if (role >= Role::kInput) move_ragged<true>(role);
    } else {
      tiles.lane_bytes = tiles.step_bytes * one_tile_.count;
    }
  }

  template <bool kIntoRows>
  void move_ragged(int role) const {
    const int bytes = size_of(operands_.scanned_dtype(role));
    const auto move = bytes == 4   ? move_tiles<4, kIntoRows>
                      : bytes == 8 ? move_tiles<8, kIntoRows>
                                   : move_tiles<16, kIntoRows>;
    move(line_[role].data, length_, rows_[role], pieces_, piece_count_, plan_.reverse);
  }

  const ScanPlan& plan_;
  const BlockScanner& scanner_;
  const Division& division_;
  Operands operands_;
  PieceCursor cursor_;
  int64_t blocks_;
  Block block_{};
  void* prefix_ = nullptr;

  using Shape = std::tuple<int64_t, bool, bool, int64_t>;
  Shape shape_;
  Piece* pieces_;
  uint32_t* resets_ = nullptr;
  int64_t piece_count_ = 0, length_ = 0;

  // For when lanes are tiles.
  Piece one_tile_;
  int64_t* leads_;
  bool is_ragged_ = false;
  Stream line_[ScanPlan::kRoles];
  char* rows_[ScanPlan::kRoles];
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
